"""The pose of a mesh in a photograph. `capsie_hub.PoseEstimator` is the way in, and needs the `mesh` extra."""
