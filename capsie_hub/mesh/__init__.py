"""Reading and drawing meshes. This needs the `mesh` extra, and the rest of the package does not import it."""
