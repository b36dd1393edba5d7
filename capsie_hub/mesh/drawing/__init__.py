"""The rasteriser behind `render`, and the textures, normals and vectors that the trainer's rasteriser shares."""

from capsie_hub.mesh.drawing.compiled_cache import ensure_cache_for

ensure_cache_for(ensure_cache_for)  # before any of this package's functions is compiled
