"""One picture of one mesh."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from capsie_hub.mesh.drawing.vectors import rows
from capsie_train.render.drawing.raster import project, rasterise
from capsie_train.render.drawing.shading import Finish, Floor, Lights, ShadowView, shade
from capsie_train.render.mesh import Mesh


@dataclass(frozen=True)
class Shot:
    """A scene in the camera's frame. A vertex v lands at `rotation @ (scale * v) + position`."""

    rotation: np.ndarray  # (3, 3)
    scale: np.ndarray  # (3,)
    position: np.ndarray  # (3,)
    focal: float  # in half widths of the picture
    background: np.ndarray  # (S, S, 3) in 0..1
    floor: Floor
    lights: Lights
    finish: Finish = field(default_factory=Finish)


class Drawn(NamedTuple):
    """A picture, and what is seen at each of its 2 x 2 samples a pixel."""

    image: np.ndarray  # (S, S, 3) in 0..1
    inverse_depth: np.ndarray  # (2S, 2S): 1 / depth, or 0 off the mesh
    faces: np.ndarray  # (2S, 2S): the face's number, or -1 off the mesh


def draw(mesh: Mesh, shot: Shot) -> Drawn:
    count = len(mesh.faces)
    uv = np.zeros((1, 2), np.float32) if mesh.uv is None else mesh.uv
    textures = np.zeros((1, 1, 4), np.uint8) if mesh.textures is None else mesh.textures
    winding = float(np.sign(np.linalg.det(shot.rotation * shot.scale))) if mesh.is_wound else 0.0
    face_textures = np.full(count, -1, np.int32) if mesh.face_textures is None else mesh.face_textures
    opacity = np.ones(count, np.float32) if mesh.opacity is None else mesh.opacity

    def depth_pass(matrix: np.ndarray, position: np.ndarray, focal: float, side: int) -> tuple[np.ndarray, ...]:
        screen = project(mesh.vertices, np.ascontiguousarray(matrix), position, focal, side)
        return screen, *rasterise(screen, (mesh.faces, uv, textures, face_textures, opacity), winding, side)

    image = np.array(shot.background, dtype=np.float64, order="C")
    matrix, side = shot.rotation * shot.scale, max(len(image) * 3 // 2, 48)
    from_spot = shot.position - shot.lights.spot_position
    axes, distance, radius = _looking_along(from_spot), math.hypot(*from_spot), 1.05 * float(shot.scale.max())
    view = ShadowView(rows(axes), math.sqrt(distance**2 - radius**2) / radius, 2 * radius / side)
    _, shadow_map, _ = depth_pass(axes @ matrix, axes @ from_spot, view.focal, side)
    screen, inverse_depth, face_ids = depth_pass(matrix, shot.position, shot.focal, 2 * len(image))
    surface = mesh.vertices, mesh.faces, mesh.normals, mesh.colours, uv, textures, face_textures
    normal_matrix = rows(shot.rotation / shot.scale)
    lighting = shot.floor, shot.lights, view, shadow_map
    shade(image, face_ids, screen, surface, normal_matrix, shot.focal, shot.finish, *lighting)
    return Drawn(image, inverse_depth, face_ids)


def to_bytes(image: np.ndarray) -> np.ndarray:
    return (np.clip(image, 0, 1) * 255 + 0.5).astype(np.uint8)


def direction(theta: float, phi: float) -> np.ndarray:
    """The unit vector `theta` away from +Z, and `phi` round from +X."""
    return np.array([math.sin(theta) * math.cos(phi), math.sin(theta) * math.sin(phi), math.cos(theta)])


def _looking_along(forward: np.ndarray) -> np.ndarray:
    theta, phi = math.atan2(math.hypot(forward[0], forward[1]), forward[2]), math.atan2(forward[1], forward[0])
    right_angle = math.pi / 2
    return np.array(
        [direction(theta + right_angle, phi), direction(right_angle, phi + right_angle), direction(theta, phi)]
    )
