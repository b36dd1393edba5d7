"""The stages that lead from a photograph to a pose: locating, proposing, verifying, refining and scoring.

Each is a function of a `Target` and plain values, and `pipeline` arranges them. A pose here is `camera_from_shape`, in
the shape's radii. `Shape.camera_from_mesh` gives the one that a user sees.
"""
