"""An object that turns about its upright axis before a fixed camera, lamp and backdrop."""

import math

import numpy as np

from capsie_train.data.views.view_set import Views
from capsie_train.render.backgrounds import random_background
from capsie_train.render.cluttered.scene import NO_FLOOR
from capsie_train.render.drawing.draw import Shot, draw, to_bytes
from capsie_train.render.drawing.shading import Finish
from capsie_train.render.mesh import Mesh
from capsie_train.render.random_scene import random_lights, world_to_camera


def turntable_views(mesh: Mesh, turns: np.ndarray, size: int, rng: np.random.Generator) -> Views:
    """A view for each of the `turns`, in degrees from a random start."""
    start = np.array([rng.uniform(0, 360), rng.uniform(0, 40), 0])
    rotations = world_to_camera(start + np.outer(turns, (1, 0, 0)))
    matrices = rotations.as_matrix()
    position = np.array([0, 0, rng.uniform(4, 8)])
    focal = rng.uniform(0.85, 1.05) * math.sqrt(position[2] ** 2 - 1)
    background = random_background(rng, size)
    lights = random_lights(rng, matrices[0], position)
    shots = (Shot(matrix, np.ones(3), position, focal, background, NO_FLOOR, lights, Finish()) for matrix in matrices)
    return Views(np.stack([to_bytes(draw(mesh, shot).image) for shot in shots]), rotations.as_quat().astype(np.float32))
