"""The 3DIEBench scene: an object above a coloured floor, under a white sun and a coloured spot light."""

import colorsys
import math

import numpy as np
from scipy.spatial.transform import Rotation

from capsie_hub.mesh.drawing.vectors import vector
from capsie_train.data.views.latents import WORLD_TO_CAMERA, rotations_from_latents
from capsie_train.data.views.view_set import EULER_ANGLES, FLOOR_HUE, LIGHT_HUE, TRANSLATION, Views
from capsie_train.render.drawing.draw import Shot, direction, draw, to_bytes
from capsie_train.render.drawing.shading import Floor, Lights
from capsie_train.render.geometry import surface_geometry
from capsie_train.render.mesh import Mesh

CAMERA_DISTANCE = math.hypot(1.77, 1.77)
FOCAL = 50 / 18  # a 50 mm lens on 36 mm film
RADIUS = 0.85  # the object's bounding sphere just fills the frame
MOVING_RADIUS = 0.5  # leaves room for a translation
SPOT_DISTANCE = 4.0
SPOT_CONE = math.pi / 8

LOWEST = np.array([-math.pi / 2] * 3 + [0, 0, 0, 0] + [-0.5] * 3)
HIGHEST = np.array([math.pi / 2] * 3 + [1, math.pi / 4, 2 * math.pi, 1] + [0.5] * 3)

_TO_CAMERA = WORLD_TO_CAMERA.as_matrix()
_ORIGIN = np.array([0, 0, CAMERA_DISTANCE])
_FLOOR = Floor(vector(_TO_CAMERA[:, 2]), float(_ORIGIN @ _TO_CAMERA[:, 2]) - 1, is_lit=True, shadow=1.0)
_TOWARDS_SUN = vector(_TO_CAMERA @ direction(math.pi / 6, math.pi / 3))


def random_latents(rngs: list[np.random.Generator], rotation_range: float, *, translation: bool = False) -> np.ndarray:
    """One from each generator. Each Euler angle lies within `rotation_range` degrees of zero."""
    latents = np.stack([rng.uniform(LOWEST, HIGHEST)[: 10 if translation else 7] for rng in rngs])
    latents[:, EULER_ANGLES] *= rotation_range / 90
    return latents.astype(np.float32)


def views(mesh: Mesh, latents: np.ndarray, size: int, *, geometry: bool = False) -> Views:
    """The pictures that (V, 7) or (V, 10) latents describe. 3DIEBench-T translates along the object's own axes."""
    rotations = rotations_from_latents(latents)
    images = []
    surfaces = []
    for latent, matrix in zip(latents, Rotation.from_quat(rotations).as_matrix(), strict=True):
        shot = _shot(latent, matrix, size)
        drawn = draw(mesh, shot)
        images.append(to_bytes(drawn.image))
        if geometry:
            surfaces.append(surface_geometry(mesh, shot, drawn))
    return Views(np.stack(images), rotations, latents, np.stack(surfaces) if geometry else None)


def _shot(latent: np.ndarray, rotation: np.ndarray, size: int) -> Shot:
    floor_hue, light_theta, light_phi, light_hue = latent[FLOOR_HUE : LIGHT_HUE + 1].tolist()
    towards_spot = _TO_CAMERA @ direction(light_theta, light_phi)
    moves = len(latent) > 7
    return Shot(
        rotation=rotation,
        scale=np.full(3, MOVING_RADIUS if moves else RADIUS),
        position=_ORIGIN + rotation @ latent[TRANSLATION] if moves else _ORIGIN,
        focal=FOCAL,
        background=np.broadcast_to(colorsys.hsv_to_rgb(floor_hue, 0.6, 0.6), (size, size, 3)),
        floor=_FLOOR,
        lights=Lights(
            ambient=vector(0.17),
            sun=vector(0.6),
            towards_sun=_TOWARDS_SUN,
            spot=vector(np.array(colorsys.hsv_to_rgb(light_hue, 1.0, 0.8))),
            spot_position=vector(_ORIGIN + SPOT_DISTANCE * towards_spot),
            spot_axis=vector(-towards_spot),
            cone=(math.cos(SPOT_CONE), math.cos(0.7 * SPOT_CONE)),
        ),
    )
