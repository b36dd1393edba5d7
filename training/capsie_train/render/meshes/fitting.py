"""From a file's frame to the unit sphere, in which meshes are drawn."""

from collections.abc import Sequence

import numpy as np

from capsie_hub.mesh import TriangleMesh
from capsie_hub.mesh.drawing.normals import corner_normals
from capsie_train.render.mesh import Mesh

RADIUS = 0.999


def fit(mesh: TriangleMesh, orientation: np.ndarray, extents: Sequence[float] | None = None) -> Mesh:
    """The mesh turned by `orientation`, stretched to `extents`, centred, and scaled to the unit sphere."""
    vertices = mesh.vertices @ orientation.T
    low = vertices.min(axis=0)
    high = vertices.max(axis=0)
    size = high - low
    vertices -= (low + high) / 2
    if extents is not None:
        vertices *= np.divide(extents, size, out=np.ones(3), where=size > 1e-6 * size.max())
    vertices *= RADIUS / max(np.linalg.norm(vertices, axis=1).max(), 1e-300)
    kept, faces, normals = _smooth(vertices, mesh.faces[:, ::-1] if np.linalg.det(orientation) < 0 else mesh.faces)
    return Mesh(
        vertices[kept].astype(np.float32),
        faces,
        normals,
        mesh.colours[kept],
        mesh.paint.uv[kept],
        mesh.paint.textures,
        mesh.paint.face_textures,
        mesh.paint.opacity,
        is_wound=_has_several_looks(mesh),
    )


def _smooth(vertices: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Split vertices along creases. Returns each new vertex's old index, the new faces, and the normals."""
    normals = corner_normals(vertices, faces).reshape(-1, 3)
    directions = np.rint((normals + 1) * 31).astype(np.int64) @ [1 << 12, 1 << 6, 1]
    keys = faces.ravel().astype(np.int64) << 18 | directions
    _, first, new_faces = np.unique(keys, return_index=True, return_inverse=True)
    return faces.ravel()[first], new_faces.reshape(-1, 3).astype(np.int32), normals[first]


def _has_several_looks(mesh: TriangleMesh) -> bool:
    """Otherwise it cannot matter which of two faces is drawn, and the mesh keeps the digest that stored runs hold."""
    return mesh.paint.textures is not None or bool(np.ptp(mesh.colours, axis=0).any() or np.ptp(mesh.paint.opacity))
