"""Drawing an object's views in the cluttered scene.

A view's rotation is that of a camera turned to look straight at the object, since the picture of an object off to one
side does not show how wide the lens was.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image, ImageFilter
from scipy.spatial.transform import Rotation

from capsie_hub.mesh.drawing.vectors import vector
from capsie_train.data.views.view_set import MASK, Views
from capsie_train.render.backgrounds import random_background
from capsie_train.render.cluttered.camera import Framing, frame, photographed, random_viewpoints
from capsie_train.render.cluttered.photographs import PhotographPool
from capsie_train.render.cluttered.printing import printed, weathered
from capsie_train.render.cluttered.styles import Style
from capsie_train.render.drawing.draw import Shot, draw
from capsie_train.render.drawing.shading import Finish, Floor
from capsie_train.render.geometry import surface_geometry
from capsie_train.render.mesh import Mesh
from capsie_train.render.random_scene import random_finish, random_lights, random_stretch_and_rest

NEIGHBOURS = 3
NO_FLOOR = Floor((0.0, 0.0, 1.0), 1.0, is_lit=False, shadow=0.0)
MAX_OCCLUSION = 0.45  # of the object, by one in front of it
MAX_THICKENING = 8


class ClutteredScene:
    """One object, with what stays the same between its views. The order of the random draws decides the pictures."""

    def __init__(
        self, mesh: Mesh, others: Sequence[Mesh], photographs: PhotographPool, style: Style, rng: np.random.Generator
    ) -> None:
        self.neighbours = others
        self.photographs = photographs
        self.style = style
        self.finish = random_finish(rng)
        if style.thickened and rng.random() < style.thickened:
            mesh = thickened(mesh, rng.uniform(0.3, 0.7))
        if rng.random() < style.printed:
            mesh = printed(mesh, photographs, rng)
            self.finish = Finish(gloss=self.finish.gloss)
        elif rng.random() < style.weathered:
            mesh = weathered(mesh, photographs, rng)
        self.mesh = mesh
        self.stretch, self.rest = random_stretch_and_rest(rng, tumbled=0.15)
        self.distance = math.exp(rng.uniform(math.log(2.6), math.log(12)))  # of the camera, in radii of the object

    def rotations(self, count: int, rng: np.random.Generator) -> list[Rotation]:
        return list(random_viewpoints(count, self.style, rng) * self.rest)

    def sample(self, count: int, size: int, rng: np.random.Generator, *, same_rotation: bool) -> Views:
        rotations = self.rotations(count, rng)
        rngs = [rng] * count
        if same_rotation:
            return self.views(rotations[:1] * count, size, rngs)
        # Views that share their surroundings teach that looking alike does not mean being turned alike.
        if self.style.shared_surroundings and rng.random() < self.style.shared_surroundings:
            seed = rng.integers(2**63)
            rngs = [np.random.default_rng(seed) for _ in range(count)]
        views = self.views(rotations, size, rngs)
        if self.style.empty_views and rng.random() < self.style.empty_views:
            _erase_last_views(views, rng)
        return views

    def views(self, rotations: Sequence[Rotation], size: int, rngs: Sequence[np.random.Generator]) -> Views:
        drawn = [self._picture(rotation, size, rng) for rotation, rng in zip(rotations, rngs, strict=True)]
        images, geometry = map(np.stack, zip(*drawn, strict=True))
        return Views(images, np.array([rotation.as_quat() for rotation in rotations], dtype=np.float32), None, geometry)

    def _picture(self, rotation: Rotation, size: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        matrix = rotation.as_matrix()
        framing = frame(self.mesh, matrix * self.stretch, self.distance * rng.uniform(1, 1.2), self.style, rng)
        position = framing.distance * framing.aim[:, 2]
        to_camera = framing.aim @ matrix @ self.rest.as_matrix().T
        up = to_camera[:, 2]
        lowest = float((self.mesh.vertices @ (up @ framing.aim @ matrix * self.stretch).astype(np.float32)).min())
        floor = Floor(vector(up), float(position @ up) + lowest, is_lit=False, shadow=rng.uniform(0.2, 0.75))
        background = _background(self.photographs, size, rng)
        floor = floor if rng.random() < 0.55 else NO_FLOOR
        lights = random_lights(rng, to_camera, position)
        finish = self.finish if rng.random() < 0.97 else random_finish(rng)  # a CAD file lacks the part's colours
        shot = Shot(framing.aim @ matrix, self.stretch, position, framing.focal, background, floor, lights, finish)
        # A small object among others could not be told from them.
        is_crowded = framing.span > 0.55 and len(self.neighbours) > 0 and rng.random() < 0.3
        for neighbour in self.neighbours[: int(rng.integers(1, NEIGHBOURS)) if is_crowded else 0]:
            behind = _neighbour_shot(shot, framing, to_camera, rng, nearer=False)
            shot = replace(shot, background=draw(neighbour, behind).image)
        drawn = draw(self.mesh, shot)
        image = drawn.image
        geometry = surface_geometry(self.mesh, shot, drawn, framing.aim)
        if is_crowded and rng.random() < 0.65:
            in_front = replace(_neighbour_shot(shot, framing, to_camera, rng, nearer=True), background=image)
            covered = draw(self.neighbours[-1], in_front)
            hidden = covered.faces[::2, ::2] >= 0
            if geometry[hidden, MASK].sum() < MAX_OCCLUSION * geometry[..., MASK].sum():
                image = covered.image
                geometry[hidden] = 0
        return photographed(image, geometry[..., MASK] > 0, rng), geometry


def thickened(mesh: Mesh, least: float) -> Mesh:
    """Stretched until each of its sides is that share of the longest."""
    extents = np.ptp(mesh.vertices, axis=0) + 1e-6
    stretch = (least * extents.max() / extents).clip(1, MAX_THICKENING).astype(np.float32)
    vertices = mesh.vertices * stretch
    vertices *= np.linalg.norm(mesh.vertices, axis=1).max() / np.linalg.norm(vertices, axis=1).max()
    normals = mesh.normals / stretch
    return replace(mesh, vertices=vertices, normals=normals / (np.linalg.norm(normals, axis=1, keepdims=True) + 1e-9))


def _erase_last_views(views: Views, rng: np.random.Generator) -> None:
    """A model that never sees a picture without an object finds one in noise, and is certain of its rotation."""
    assert views.geometry is not None
    for image, geometry in zip(views.images[1:][-2:], views.geometry[1:][-2:], strict=True):
        cells = int(len(image) * rng.choice([1, rng.uniform(0.25, 1)]))
        noise = rng.uniform(-1, 1, (cells, cells, rng.choice([1, 3]))) * min(rng.uniform(0, 1), 0.5)
        ground = 0.5 if rng.random() < 0.5 else random_background(rng, cells)
        pixels = np.broadcast_to(255 * (ground + noise * (rng.random() < 0.8)).clip(0, 1), (cells, cells, 3))
        image[:] = Image.fromarray(pixels.astype(np.uint8)).resize(image.shape[:2])
        geometry[:] = 0


def _background(photographs: PhotographPool, size: int, rng: np.random.Generator) -> np.ndarray:
    if rng.random() < 0.4:
        return random_background(rng, size)
    picture = photographs.crop(size, rng)
    if rng.random() < 0.3:
        picture = picture.filter(ImageFilter.GaussianBlur(size * rng.uniform(0.005, 0.03)))
    return np.asarray(picture) * (rng.uniform(0.6, 1.1) / 255)


def _neighbour_shot(
    shot: Shot, framing: Framing, to_camera: np.ndarray, rng: np.random.Generator, *, nearer: bool
) -> Shot:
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
