"""Drawing an object's views in the cluttered scene.

A view's rotation is that of a camera turned to look straight at the object, since the picture of an object off to one
side does not show how wide the lens was.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image, ImageFilter
from scipy.spatial.transform import Rotation

from capsie_train.data.views.view_set import MASK, Views
from capsie_train.render.backgrounds import random_background
from capsie_train.render.cluttered.camera import Framing, frame, photographed, walk_round
from capsie_train.render.cluttered.photographs import PhotographPool
from capsie_train.render.cluttered.printing import printed, weathered
from capsie_train.render.cluttered.styles import Style
from capsie_train.render.drawing.draw import Shot, draw
from capsie_train.render.drawing.shading import Finish, Floor, vector
from capsie_train.render.geometry import surface_geometry
from capsie_train.render.mesh import Mesh
from capsie_train.render.random_scene import random_finish, random_lights

NEIGHBOURS = 3
NO_FLOOR = Floor((0.0, 0.0, 1.0), 1.0, is_lit=False, shadow=0.0)
MOST_HIDDEN = 0.45  # of the object, by one in front of it
MOST_THICKENING = 8


@dataclass(frozen=True)
class Subject:
    """What stays the same between the views of one object."""

    mesh: Mesh
    stretch: np.ndarray  # (3,) along the object's axes, at most 1
    finish: Finish
    rest: Rotation  # object to world: how it lies
    distance: float  # of the camera, in radii of the object
    neighbours: Sequence[Mesh]
    photographs: PhotographPool
    style: Style


def random_subject(
    mesh: Mesh, neighbours: Sequence[Mesh], photographs: PhotographPool, style: Style, rng: np.random.Generator
) -> Subject:
    finish = random_finish(rng)
    if style.thickened and rng.random() < style.thickened:
        mesh = thickened(mesh, rng.uniform(0.3, 0.7))
    if rng.random() < style.printed:
        mesh = printed(mesh, photographs, rng)
        finish = Finish(gloss=finish.gloss)
    elif rng.random() < style.weathered:
        mesh = weathered(mesh, photographs, rng)
    stretch = np.exp(rng.uniform(-0.2, 0.2, 3))
    rest = Rotation.from_quat(rng.standard_normal(4)) if rng.random() < 0.15 else Rotation.identity()
    distance = math.exp(rng.uniform(math.log(2.6), math.log(12)))
    return Subject(mesh, stretch / stretch.max(), finish, rest, distance, neighbours, photographs, style)


def thickened(mesh: Mesh, least: float) -> Mesh:
    """Stretched until each of its sides is that share of the longest."""
    extents = np.ptp(mesh.vertices, axis=0) + 1e-6
    stretch = (least * extents.max() / extents).clip(1, MOST_THICKENING).astype(np.float32)
    vertices = mesh.vertices * stretch
    vertices *= np.linalg.norm(mesh.vertices, axis=1).max() / np.linalg.norm(vertices, axis=1).max()
    normals = mesh.normals / stretch
    return replace(mesh, vertices=vertices, normals=normals / (np.linalg.norm(normals, axis=1, keepdims=True) + 1e-9))


def random_rotations(subject: Subject, count: int, rng: np.random.Generator) -> list[Rotation]:
    return list(walk_round(count, subject.style, rng) * subject.rest)


def view_generators(subject: Subject, count: int, rng: np.random.Generator) -> list[np.random.Generator]:
    """Views that share their surroundings teach that looking alike does not mean being turned alike."""
    if subject.style.steady and rng.random() < subject.style.steady:
        seed = rng.integers(2**63)
        return [np.random.default_rng(seed) for _ in range(count)]
    return [rng] * count


def views(subject: Subject, rotations: Sequence[Rotation], size: int, rngs: Sequence[np.random.Generator]) -> Views:
    drawn = [_picture(subject, rotation, size, rng) for rotation, rng in zip(rotations, rngs, strict=True)]
    images, geometry = map(np.stack, zip(*drawn, strict=True))
    return Views(images, np.array([rotation.as_quat() for rotation in rotations], dtype=np.float32), None, geometry)


def sometimes_missed(drawn: Views, style: Style, rng: np.random.Generator) -> Views:
    """A model that never sees a picture without an object finds one in noise, and is certain of its rotation."""
    if style.missed and rng.random() < style.missed:
        assert drawn.geometry is not None
        for image, geometry in zip(drawn.images[1:][-2:], drawn.geometry[1:][-2:], strict=True):
            cells = int(len(image) * rng.choice([1, rng.uniform(0.25, 1)]))
            noise = rng.uniform(-1, 1, (cells, cells, rng.choice([1, 3]))) * min(rng.uniform(0, 1), 0.5)
            ground = 0.5 if rng.random() < 0.5 else random_background(rng, cells)
            pixels = np.broadcast_to(255 * (ground + noise * (rng.random() < 0.8)).clip(0, 1), (cells, cells, 3))
            image[:] = Image.fromarray(pixels.astype(np.uint8)).resize(image.shape[:2])
            geometry[:] = 0
    return drawn


def _picture(subject: Subject, rotation: Rotation, size: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    mesh = subject.mesh
    matrix = rotation.as_matrix()
    framing = frame(mesh, matrix * subject.stretch, subject.distance * rng.uniform(1, 1.2), subject.style, rng)
    position = framing.distance * framing.aim[:, 2]
    to_camera = framing.aim @ matrix @ subject.rest.as_matrix().T
    up = to_camera[:, 2]
    lowest = float((mesh.vertices @ (up @ framing.aim @ matrix * subject.stretch).astype(np.float32)).min())
    floor = Floor(vector(up), float(position @ up) + lowest, is_lit=False, shadow=rng.uniform(0.2, 0.75))
    shot = Shot(
        rotation=framing.aim @ matrix,
        scale=subject.stretch,
        position=position,
        focal=framing.focal,
        background=_background(subject.photographs, size, rng),
        floor=floor if rng.random() < 0.55 else NO_FLOOR,
        lights=random_lights(rng, to_camera, position),
        finish=subject.finish if rng.random() < 0.97 else random_finish(rng),  # a CAD file lacks the part's colours
    )
    # A small object among others could not be told from them.
    is_crowded = framing.span > 0.55 and len(subject.neighbours) > 0 and rng.random() < 0.3
    for neighbour in subject.neighbours[: int(rng.integers(1, NEIGHBOURS)) if is_crowded else 0]:
        behind = _beside(shot, framing, to_camera, rng, nearer=False)
        shot = replace(shot, background=draw(neighbour, behind).image)
    drawn = draw(mesh, shot)
    image = drawn.image
    geometry = surface_geometry(mesh, shot, drawn, framing.aim)
    if is_crowded and rng.random() < 0.65:
        in_front = replace(_beside(shot, framing, to_camera, rng, nearer=True), background=image)
        covered = draw(subject.neighbours[-1], in_front)
        hidden = covered.faces[::2, ::2] >= 0
        if geometry[hidden, MASK].sum() < MOST_HIDDEN * geometry[..., MASK].sum():
            image = covered.image
            geometry[hidden] = 0
    return photographed(image, geometry[..., MASK] > 0, rng), geometry


def _background(photographs: PhotographPool, size: int, rng: np.random.Generator) -> np.ndarray:
    if rng.random() < 0.4:
        return random_background(rng, size)
    picture = photographs.crop(size, rng)
    if rng.random() < 0.3:
        picture = picture.filter(ImageFilter.GaussianBlur(size * rng.uniform(0.005, 0.03)))
    return np.asarray(picture) * (rng.uniform(0.6, 1.1) / 255)


def _beside(shot: Shot, framing: Framing, to_camera: np.ndarray, rng: np.random.Generator, *, nearer: bool) -> Shot:
    """The same camera and lights, for another object towards the edge of the picture."""
    distance = framing.distance * (0.85 if nearer else rng.uniform(1.1, 1.4))
    bearing = rng.uniform(0, 2 * math.pi)
    offset = rng.uniform(0.85, 1.35) / framing.focal
    position = distance * np.array([offset * math.cos(bearing), offset * math.sin(bearing), 1])
    radius = min(rng.uniform(0.55, 1.1) * distance / framing.focal, 0.5 * distance)
    is_upright = rng.random() < 0.6
    turn = Rotation.from_quat(rng.standard_normal(4) * ((0, 0, 1, 1) if is_upright else 1))
    return replace(
        shot,
        rotation=to_camera @ turn.as_matrix(),
        scale=np.full(3, radius),
        position=position,
        floor=NO_FLOOR,
        lights=shot.lights._replace(spot_position=vector(shot.lights.spot_position + position - shot.position)),
        finish=random_finish(rng),
    )
