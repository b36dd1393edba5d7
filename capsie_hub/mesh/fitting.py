"""From a file's frame to the unit sphere, in which meshes are drawn."""

from collections.abc import Sequence

import numpy as np

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh.mesh import Mesh, Surface
from capsie_hub.mesh.normals import smooth

RADIUS = 0.999


def fit(surface: Surface, orientation: np.ndarray, extents: Sequence[float] | None = None) -> Mesh:
    """The surface turned by `orientation`, stretched to `extents`, centred, and scaled to the unit sphere."""
    used, faces = np.unique(surface.faces.ravel(), return_inverse=True)
    faces = faces.reshape(-1, 3)
    vertices = surface.vertices[used] @ orientation.T
    low = vertices.min(axis=0)
    size = vertices.max(axis=0) - low
    vertices -= low + size / 2
    if extents is not None:
        vertices *= np.divide(extents, size, out=np.ones(3), where=size > 1e-6 * size.max())
    vertices *= RADIUS / max(np.linalg.norm(vertices, axis=1).max(), 1e-300)
    kept, faces, normals = smooth(vertices, faces[:, ::-1] if np.linalg.det(orientation) < 0 else faces)
    if not normals.any():
        raise CapsIEError("none of its faces has any area. Export it as a triangle mesh.")
    return Mesh(
        vertices[kept].astype(np.float32),
        faces,
        normals,
        surface.colours[used[kept]],
        surface.uv[used[kept]],
        surface.textures,
        surface.face_textures,
        surface.opacity,
        is_wound=True,
    )
