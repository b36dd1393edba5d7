"""The pose of a mesh in a photograph. `capsie_hub.PoseEstimator` is the way in, and needs the `mesh` extra."""

import capsie_hub.mesh  # noqa: F401 (before SciPy is imported, since its error names the missing extra)
