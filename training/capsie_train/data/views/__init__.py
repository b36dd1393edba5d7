"""Objects seen from known rotations: the interface that stored data and the renderer share."""
