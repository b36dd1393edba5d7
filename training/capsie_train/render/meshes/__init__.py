"""Finding, naming and caching the meshes that are drawn for training."""
