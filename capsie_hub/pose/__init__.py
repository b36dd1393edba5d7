"""The pose of a mesh in a photograph. `PoseEstimator` needs the `mesh` extra."""
