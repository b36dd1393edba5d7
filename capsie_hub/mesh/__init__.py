"""Reading and drawing meshes. This needs the `mesh` extra, and the rest of the package does not import it."""

from capsie_hub.errors import MissingExtraError

try:
    from capsie_hub.mesh.parse import load_mesh
    from capsie_hub.mesh.triangle_mesh import TriangleMesh
    from capsie_hub.mesh.view import View, render
except ImportError as error:
    raise MissingExtraError(
        f"Meshes need the mesh extra ({error}). In a clone of CapsIE, run: pip install '.[mesh]'"
    ) from error

__all__ = ["TriangleMesh", "View", "load_mesh", "render"]
