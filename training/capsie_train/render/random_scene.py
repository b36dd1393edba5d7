"""A scene in which all but the object's shape is random, so that what is learnt in it carries over to photographs."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

from capsie_hub.mesh.drawing.vectors import rows, vector
from capsie_train.data.views.latents import WORLD_TO_CAMERA
from capsie_train.data.views.view_set import Views
from capsie_train.render.backgrounds import random_background, random_colour
from capsie_train.render.drawing.draw import Shot, direction, draw, to_bytes
from capsie_train.render.drawing.shading import Finish, Floor, Lights
from capsie_train.render.mesh import Mesh

MAX_TURN = math.radians(60)  # between a nearby view and its base view
ALL_ROUND_SHARE = 1 / 4  # of the samples; the views of the others lie near each other
OUTLINE_POINTS = 4000  # enough of a mesh's vertices to find its outline


class RandomScene:
    """One object, with what stays the same between its views. The order of the random draws decides the pictures."""

    def __init__(self, mesh: Mesh, rng: np.random.Generator) -> None:
        self.mesh = mesh
        self.stretch, self.rest = random_stretch_and_rest(rng, tumbled=0.1)
        # With a margin, each view is cropped to the outline, with that share of room round it, and the fill is unused.
        self.margin = rng.uniform(0, 0.25) if rng.random() < 0.35 else None
        self.finish = random_finish(rng)
        self.fill = rng.uniform(0.65, 1.2)  # the bounding sphere's share of the picture's width

    def any_rotation(self, rng: np.random.Generator) -> Rotation:
        """Object to camera: from any azimuth, mostly from above, with some roll."""
        return world_to_camera(_random_angles(rng)) * self.rest

    def nearby_rotations(self, count: int, rng: np.random.Generator) -> Rotation:
        """What a photographer gets by walking some way round the object."""
        base = _random_angles(rng)
        roll = 40 if rng.random() < 0.25 else 10
        angles = base + rng.uniform(-1, 1, (count, 3)) * (55, 30, roll)
        angles[:, 1] = angles[:, 1].clip(-30, 90)
        steps = (world_to_camera(angles) * world_to_camera(base).inv()).as_rotvec()
        steps *= MAX_TURN / np.maximum(np.linalg.norm(steps, axis=1, keepdims=True), MAX_TURN)
        return Rotation.from_rotvec(steps) * world_to_camera(base) * self.rest

    def sample(self, count: int, size: int, rng: np.random.Generator, *, same_rotation: bool) -> Views:
        if rng.random() < ALL_ROUND_SHARE:
            rotations = [self.any_rotation(rng) for _ in range(count)]
        else:
            rotations = list(self.nearby_rotations(count, rng))
        return self.views(rotations[:1] * count if same_rotation else rotations, size, [rng] * count)

    def views(self, rotations: Sequence[Rotation], size: int, rngs: Sequence[np.random.Generator]) -> Views:
        images = [self._picture(rotation, size, rng) for rotation, rng in zip(rotations, rngs, strict=True)]
        return Views(np.stack(images), np.array([rotation.as_quat() for rotation in rotations], dtype=np.float32))

    def _picture(self, rotation: Rotation, size: int, rng: np.random.Generator) -> np.ndarray:
        matrix = rotation.as_matrix()
        to_camera = matrix @ self.rest.as_matrix().T
        up = to_camera[:, 2]
        distance = math.exp(rng.uniform(math.log(2.8), math.log(9)))
        focal = self.fill * rng.uniform(0.87, 1.15) * math.sqrt(distance**2 - 1) / float(self.stretch.mean())
        position = np.array([*rng.normal(0, 0.07, 2).clip(-0.2, 0.2) * distance / focal, distance])
        if self.margin is not None:
            centre, half_width = outline(self.mesh, matrix * self.stretch, distance, min_radius=0.3)
            position = np.array([*(-centre * distance), distance])
            focal = 1 / half_width / (1 + self.margin + rng.uniform(-0.04, 0.04))
        lowest = float((self.mesh.vertices @ (up @ matrix * self.stretch).astype(np.float32)).min())
        shadow = rng.uniform(0.2, 0.75) if rng.random() < 0.65 else 0.0
        floor = Floor(vector(up), float(position @ up) + lowest, is_lit=False, shadow=shadow)
        background = random_background(rng, size)
        lights = random_lights(rng, to_camera, position)
        shot = Shot(matrix, self.stretch, position, focal, background, floor, lights, self.finish)
        return to_bytes(_camera_effects(draw(self.mesh, shot).image, rng))


def random_stretch_and_rest(rng: np.random.Generator, *, tumbled: float) -> tuple[np.ndarray, Rotation]:
    """Scales of at most 1 along the object's axes, and its rotation to the world, which is random for that share."""
    stretch = np.exp(rng.uniform(-0.2, 0.2, 3))
    rest = Rotation.from_quat(rng.standard_normal(4)) if rng.random() < tumbled else Rotation.identity()
    return stretch / stretch.max(), rest


def outline(mesh: Mesh, matrix: np.ndarray, distance: float, *, min_radius: float) -> tuple[np.ndarray, float]:
    """The centre and half width of the projection at a focal length of 1. `min_radius` is for a rod seen end on."""
    points = matrix.astype(np.float32) @ mesh.vertices[:: 1 + len(mesh.vertices) // OUTLINE_POINTS].T
    projected = points[:2] / (points[2] + distance)
    low, high = projected.min(1), projected.max(1)
    return (low + high) / 2, max(float((high - low).max()) / 2, min_radius / distance)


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


def _camera_effects(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Blur, exposure, white balance, contrast and noise."""
    if rng.random() < 0.5:
        blur = rng.uniform(0.3, 0.8) * len(image) / 64
        image = gaussian_filter(image, (blur, blur, 0), truncate=2.5)
    gain = np.exp(rng.normal(0, 0.08) + rng.normal(0, 0.025, 3))
    image = (image - 0.5) * (gain * rng.uniform(0.85, 1.15)) + 0.5 * gain
    if rng.random() < 0.6:
        image += rng.uniform(0, 0.03) * rng.standard_normal(image.shape, dtype=np.float32)
    return image
