"""The software rasteriser and its shading."""

from capsie_hub.mesh.drawing.compiled_cache import ensure_cache_for

ensure_cache_for(ensure_cache_for)  # before any of this package's functions is compiled
