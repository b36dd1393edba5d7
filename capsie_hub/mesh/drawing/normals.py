"""Smooth normals that keep creases, whatever the file says about normals and winding."""

import math

import numba
import numpy as np

from capsie_hub.mesh.drawing.vectors import dot, plus, row_of, scaled

CREASE_DEGREES = 40
MAX_NEIGHBOURS = 256  # the work is quadratic in the faces around a vertex


def corner_normals(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """(F, 3, 3), for vertices in the unit sphere."""
    cells = np.rint((vertices + 1) * 2**18).astype(np.int64)
    _, welded = np.unique(cells @ [1 << 40, 1 << 20, 1], return_inverse=True)
    places = welded[faces].ravel()
    starts = np.concatenate([[0], np.cumsum(np.bincount(places))])
    origins = vertices[faces[:, 0]].astype(np.float64)
    weighted = np.cross(vertices[faces[:, 1]] - origins, vertices[faces[:, 2]] - origins)
    areas = np.linalg.norm(weighted, axis=1)
    units = weighted / np.maximum(areas, 1e-30)[:, None]
    return _corner_normals(units, areas, np.argsort(places, kind="stable"), starts).reshape(-1, 3, 3)


@numba.njit(cache=True, nogil=True)
def _corner_normals(units: np.ndarray, areas: np.ndarray, corners: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """`corners[starts[p]:starts[p + 1]]` are the face corners at place p."""
    threshold = math.cos(math.radians(CREASE_DEGREES))
    normals = np.zeros((len(corners), 3), np.float32)
    for place in range(len(starts) - 1):
        start, stop = starts[place], starts[place + 1]
        for own in range(start, stop):
            flat = row_of(units, corners[own] // 3)
            total = scaled(flat, 1e-12)
            for neighbour in range(start, stop, 1 + (stop - start) // MAX_NEIGHBOURS):
                other = corners[neighbour] // 3
                cosine = dot(flat, row_of(units, other))
                if abs(cosine) > threshold:
                    total = plus(total, row_of(units, other), math.copysign(areas[other], cosine))
            length = max(math.sqrt(dot(total, total)), 1e-30)
            normals[corners[own]] = total[0] / length, total[1] / length, total[2] / length
    return normals
