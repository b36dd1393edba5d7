"""What the renderer knows about each pixel: the mask, and the surface's position and normal."""

import numpy as np

from capsie_train.data.views.view_set import GEOMETRY_CHANNELS, MASK, NORMAL, POINT, POSITION
from capsie_train.render.drawing.draw import Drawn, Shot
from capsie_train.render.mesh import Mesh

STRAIGHT = np.eye(3)


def surface_geometry(mesh: Mesh, shot: Shot, drawn: Drawn, aim: np.ndarray = STRAIGHT) -> np.ndarray:
    """(S, S, channels), as in `Views.geometry`. Vectors are in the axes that `aim` takes to the shot's camera."""
    size = len(drawn.image)
    rows, columns = np.nonzero(drawn.faces[::2, ::2] >= 0)  # the first of each pixel's samples
    rays = np.ones((len(rows), 3))
    rays[:, :2] = ((np.stack([columns, rows], axis=1) + 0.25) * 2 / size - 1) / shot.focal
    offsets = rays / drawn.inverse_depth[2 * rows, 2 * columns, None] - shot.position
    corners = mesh.faces[drawn.faces[2 * rows, 2 * columns]]
    normals = sum(mesh.normals[corner] for corner in corners.T) @ (shot.rotation / shot.scale).T
    normals *= (np.where((normals * rays).sum(1) > 0, -1, 1) / (np.linalg.norm(normals, axis=1) + 1e-9))[:, None]

    values = np.empty((len(rows), GEOMETRY_CHANNELS), np.float32)
    values[:, MASK] = 1
    values[:, POSITION] = offsets @ aim * (shot.focal / shot.position[2])
    values[:, NORMAL] = normals @ aim
    values[:, POINT] = offsets @ shot.rotation / shot.scale.max()
    geometry = np.zeros((size, size, GEOMETRY_CHANNELS), np.float32)
    geometry[rows, columns] = values
    return geometry
