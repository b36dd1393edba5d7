"""Polygons of any shape as triangles."""

import mapbox_earcut
import numpy as np

from capsie_hub.mesh.limits import check_faces


def ranks(lengths: np.ndarray) -> np.ndarray:
    """0, 1, ... up to each length in turn: [2, 3] gives 0 1 0 1 2."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def triangulate(vertices: np.ndarray, corners: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Polygon i has the next `sizes[i]` of `corners`, which index `vertices`. Lines and points give no triangle.

    Returns the triangles as (F, 3) places in `corners`, wound as their polygons are, and the polygon of each.
    """
    counts = np.maximum(sizes - 2, 0)
    check_faces(int(counts.sum()))
    starts = np.cumsum(sizes) - sizes
    polygons = np.repeat(np.arange(len(sizes)), counts)
    first = starts[polygons]
    second = first + 1 + ranks(counts)
    triangles = np.stack([first, second, second + 1], axis=1)
    if sizes.max(initial=0) <= 3:
        return triangles, polygons

    # A fan covers its polygon exactly, unless one of its triangles faces the other way.
    origins = vertices[corners[first]]
    areas = np.cross(vertices[corners[second]] - origins, vertices[corners[second + 1]] - origins)
    normals = np.stack([np.bincount(polygons, areas[:, axis], len(sizes)) for axis in range(3)], axis=1)
    is_reversed = np.einsum("ij,ij->i", areas, normals[polygons]) < -1e-9 * (normals**2).sum(axis=1)[polygons]
    concave = np.unique(polygons[is_reversed])
    rows = np.cumsum(counts) - counts
    quads = concave[sizes[concave] == 4]
    triangles[rows[quads]] = starts[quads, None] + (1, 2, 3)
    triangles[rows[quads] + 1] = starts[quads, None] + (1, 3, 0)
    is_kept = np.ones(len(triangles), bool)
    for polygon in concave[sizes[concave] > 4]:
        start = starts[polygon]
        ears = _ears(vertices[corners[start : start + sizes[polygon]]], normals[polygon])[: counts[polygon]]
        triangles[rows[polygon] : rows[polygon] + len(ears)] = start + ears
        is_kept[rows[polygon] + len(ears) : rows[polygon] + counts[polygon]] = False  # corners in a line give fewer
    return triangles[is_kept], polygons[is_kept]


def _ears(outline: np.ndarray, normal: np.ndarray) -> np.ndarray:
    axis = int(np.abs(normal).argmax())
    flat = np.ascontiguousarray((outline - outline[0])[:, [(axis + 1) % 3, (axis + 2) % 3]], np.float64)
    ears = mapbox_earcut.triangulate_float64(flat, np.array([len(flat)], np.uint32)).reshape(-1, 3).astype(np.int64)
    along = flat[ears[:, 1]] - flat[ears[:, 0]]
    across = flat[ears[:, 2]] - flat[ears[:, 0]]
    area = (along[:, 0] * across[:, 1] - along[:, 1] * across[:, 0]).sum()
    return ears if area * normal[axis] > 0 else ears[:, ::-1]
