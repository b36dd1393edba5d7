"""A scene in which all but the object's shape is random, so that what is learnt in it carries over to photographs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

from capsie_train.data.views.latents import WORLD_TO_CAMERA
from capsie_train.data.views.view_set import Views
from capsie_train.render.backgrounds import as_row, random_background, random_colour
from capsie_train.render.drawing.draw import Shot, direction, draw, rows, to_bytes
from capsie_train.render.drawing.shading import Finish, Floor, Lights, vector
from capsie_train.render.mesh import Mesh

REACH = math.radians(60)  # how far nearby views are from their base view, at most
OUTLINE_POINTS = 4000  # enough of a mesh's vertices to find its outline


@dataclass(frozen=True)
class Subject:
    """What stays the same between the views of one object."""

    stretch: np.ndarray  # (3,) along the object's axes, at most 1
    finish: Finish
    rest: Rotation  # object to world: how it lies
    fill: float  # its bounding sphere's share of the picture's width
    margin: float | None  # in place of the fill, each view is cropped to the outline, with this share of room round it


def random_subject(rng: np.random.Generator) -> Subject:
    stretch = np.exp(rng.uniform(-0.2, 0.2, 3))
    rest = Rotation.from_quat(rng.standard_normal(4)) if rng.random() < 0.1 else Rotation.identity()
    margin = rng.uniform(0, 0.25) if rng.random() < 0.35 else None
    return Subject(stretch / stretch.max(), random_finish(rng), rest, rng.uniform(0.65, 1.2), margin)


def any_rotation(subject: Subject, rng: np.random.Generator) -> Rotation:
    """Object to camera: from any azimuth, mostly from above, with some roll."""
    return world_to_camera(_random_angles(rng)) * subject.rest


def nearby_rotations(subject: Subject, count: int, rng: np.random.Generator) -> Rotation:
    """What a photographer gets by walking some way round the object."""
    base = _random_angles(rng)
    roll = 40 if rng.random() < 0.25 else 10
    angles = base + rng.uniform(-1, 1, (count, 3)) * (55, 30, roll)
    angles[:, 1] = angles[:, 1].clip(-30, 90)
    steps = (world_to_camera(angles) * world_to_camera(base).inv()).as_rotvec()
    steps *= REACH / np.maximum(np.linalg.norm(steps, axis=1, keepdims=True), REACH)
    return Rotation.from_rotvec(steps) * world_to_camera(base) * subject.rest


def views(
    mesh: Mesh, subject: Subject, rotations: Sequence[Rotation], size: int, rngs: Sequence[np.random.Generator]
) -> Views:
    images = [_picture(mesh, subject, rotation, size, rng) for rotation, rng in zip(rotations, rngs, strict=True)]
    return Views(np.stack(images), np.array([rotation.as_quat() for rotation in rotations], dtype=np.float32))


def _picture(mesh: Mesh, subject: Subject, rotation: Rotation, size: int, rng: np.random.Generator) -> np.ndarray:
    matrix = rotation.as_matrix()
    to_camera = matrix @ subject.rest.as_matrix().T
    up = to_camera[:, 2]
    distance = math.exp(rng.uniform(math.log(2.8), math.log(9)))
    focal = subject.fill * rng.uniform(0.87, 1.15) * math.sqrt(distance**2 - 1) / float(subject.stretch.mean())
    position = np.array([*rng.normal(0, 0.07, 2).clip(-0.2, 0.2) * distance / focal, distance])
    if subject.margin is not None:
        position, focal = _cropped(mesh, matrix * subject.stretch, distance)
        focal /= 1 + subject.margin + rng.uniform(-0.04, 0.04)
    lowest = float((mesh.vertices @ (up @ matrix * subject.stretch).astype(np.float32)).min())
    shadow = rng.uniform(0.2, 0.75) if rng.random() < 0.65 else 0.0
    shot = Shot(
        rotation=matrix,
        scale=subject.stretch,
        position=position,
        focal=focal,
        background=random_background(rng, size),
        floor=Floor(vector(up), float(position @ up) + lowest, is_lit=False, shadow=shadow),
        lights=random_lights(rng, to_camera, position),
        finish=subject.finish,
    )
    return to_bytes(_photographed(draw(mesh, shot).image, rng))


def _cropped(mesh: Mesh, matrix: np.ndarray, distance: float) -> tuple[np.ndarray, float]:
    """The position and focal length with which the outline is about centred, and just fits."""
    points = matrix.astype(np.float32) @ mesh.vertices[:: 1 + len(mesh.vertices) // OUTLINE_POINTS].T
    seen = points[:2] / (points[2] + distance)
    low, high = seen.min(1), seen.max(1)
    half_width = max(float((high - low).max()) / 2, 0.3 / distance)  # a rod seen end on stays small
    return np.array([*(-(low + high) / 2 * distance), distance]), 1 / half_width


def _random_angles(rng: np.random.Generator) -> np.ndarray:
    """Azimuth, elevation and roll in degrees."""
    return np.array([rng.uniform(0, 360), rng.triangular(-15, 20, 85), rng.normal(0, 5)])


def world_to_camera(angles: np.ndarray) -> Rotation:
    """From azimuth, elevation and roll in degrees. The 3DIEBench camera has an elevation of 45 degrees."""
    azimuth, elevation, roll = np.radians(angles).T[..., None]
    turn = Rotation.from_rotvec(elevation * (1, 0, 0) - (math.pi / 4, 0, 0))
    return Rotation.from_rotvec(roll * (0, 0, 1)) * turn * WORLD_TO_CAMERA * Rotation.from_rotvec(azimuth * (0, 0, 1))


def random_finish(rng: np.random.Generator) -> Finish:
    kind = rng.random()
    grey = np.full((3, 3), 1 / 3)
    mixing = np.eye(3)
    lift = np.zeros(3)
    if kind < 0.3:  # other hues
        hue_shift = Rotation.from_rotvec(np.full(3, rng.uniform(0, 2 * math.pi) / math.sqrt(3))).as_matrix()
        mixing = grey + rng.uniform(0.5, 1.6) * (hue_shift - grey)
    elif kind < 0.55:  # tinted
        mixing = np.diag(0.15 + random_colour(rng))
    elif kind < 0.7:  # one colour for what was dark, another for what was light
        lift = random_colour(rng)
        mixing = (random_colour(rng) - lift)[:, None] * grey
    return Finish(
        mixing=rows(mixing),
        lift=vector(lift),
        gloss=0.8 * rng.random() ** 2,
        patch_waves=rows(rng.normal(0, rng.uniform(3, 9), (3, 3))),
        patch_colour=vector(random_colour(rng)),
        patch_strength=rng.uniform(0.4, 1) if rng.random() < 0.3 else 0.0,
    )


def random_lights(rng: np.random.Generator, to_camera: np.ndarray, position: np.ndarray) -> Lights:
    towards_spot = to_camera @ direction(rng.uniform(0, 1.1), rng.uniform(0, 2 * math.pi))
    towards_sun = direction(math.pi - rng.uniform(0, 1.2), rng.uniform(0, 2 * math.pi))  # on the camera's side
    ambient, sun, spot = rng.uniform((0.06, 0.25, 0.1), (0.4, 0.85, 1.0))[:, None] * np.exp(rng.normal(0, 0.08, (3, 3)))
    return Lights(
        ambient=vector(ambient),
        sun=vector(sun),
        towards_sun=vector(towards_sun),
        spot=vector(spot),
        spot_position=vector(position + 8 * towards_spot),
        spot_axis=vector(-towards_spot),
        cone=(0.0, 0.5),
    )


def _photographed(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Blur, exposure, white balance, contrast and noise."""
    if rng.random() < 0.5:
        blur = rng.uniform(0.3, 0.8) * len(image) / 64
        image = gaussian_filter(image, (blur, blur, 0), truncate=2.5)
    gain = np.exp(rng.normal(0, 0.08) + rng.normal(0, 0.025, 3))
    image = (image - 0.5) * as_row(gain * rng.uniform(0.85, 1.15), len(image)) + as_row(0.5 * gain, len(image))
    if rng.random() < 0.6:
        image += rng.uniform(0, 0.03) * rng.standard_normal(image.shape, dtype=np.float32)
    return image
