"""Polygons of any shape as triangles."""

import mapbox_earcut
import numpy as np

from capsie_hub.mesh.limits import check_faces
from capsie_hub.mesh.parts import check_indices


def ranks(lengths: np.ndarray) -> np.ndarray:
    """0, 1, ... up to each length in turn: [2, 3] gives 0 1 0 1 2."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def split_runs(sizes: np.ndarray, *, as_strips: bool) -> np.ndarray:
    """(F, 3) places among corners that come in runs of these sizes, each a strip or a fan. All are wound alike."""
    counts = np.maximum(sizes - 2, 0)
    check_faces(int(counts.sum()))
    steps = ranks(counts)
    corners = [steps, steps + 1 + steps % 2, steps + 2 - steps % 2] if as_strips else [0 * steps, steps + 1, steps + 2]
    return np.repeat(np.cumsum(sizes) - sizes, counts)[:, None] + np.stack(corners, axis=1)


def triangulate(vertices: np.ndarray, corners: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Polygon i has the next `sizes[i]` of `corners`, which index `vertices`. Lines and points give no triangle.

    Returns the triangles as (F, 3) places in `corners`, wound as their polygons are, and the polygon of each.
    """
    triangles = split_runs(sizes, as_strips=False)
    counts = np.maximum(sizes - 2, 0)
    check_indices(corners, len(vertices))
    starts = np.cumsum(sizes) - sizes
    polygons = np.repeat(np.arange(len(sizes)), counts)
    if sizes.max(initial=0) <= 3:
        return triangles, polygons

    # A fan covers its polygon exactly, unless one of its triangles faces the other way.
    origins = vertices[corners[triangles[:, 0]]]
    areas = np.cross(vertices[corners[triangles[:, 1]]] - origins, vertices[corners[triangles[:, 2]]] - origins)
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
        outline = vertices[corners[start : start + sizes[polygon]]]
        own = ears(outline, np.array([len(outline)]))[: counts[polygon]]
        triangles[rows[polygon] : rows[polygon] + len(own)] = start + own
        is_kept[rows[polygon] + len(own) : rows[polygon] + counts[polygon]] = False  # corners in a line give fewer
    return triangles[is_kept], polygons[is_kept]


def ears(points: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """The triangles of one polygon, wound as its outline is. The outline, then each hole, stops at one of `ends`."""
    points = points - points[0]
    normal = np.cross(points[: ends[0] - 1], points[1 : ends[0]]).sum(axis=0)
    axis = int(np.abs(normal).argmax())
    flat = np.ascontiguousarray(points[:, [(axis + 1) % 3, (axis + 2) % 3]], np.float64)
    triangles = mapbox_earcut.triangulate_float64(flat, ends.astype(np.uint32)).reshape(-1, 3).astype(np.int64)
    along = flat[triangles[:, 1]] - flat[triangles[:, 0]]
    across = flat[triangles[:, 2]] - flat[triangles[:, 0]]
    area = (along[:, 0] * across[:, 1] - along[:, 1] * across[:, 0]).sum()
    return triangles if area * normal[axis] > 0 else triangles[:, ::-1]
