"""A triangle mesh, as the rasteriser takes it."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Mesh:
    """In the object frame: Z up, the front facing +Y, centred, and just inside the unit sphere."""

    vertices: np.ndarray  # (V, 3) float32
    faces: np.ndarray  # (F, 3) int32, of either winding
    normals: np.ndarray  # (V, 3) float32; a crease has a vertex for each side
    colours: np.ndarray  # (V, 3) float32 in 0..1
    uv: np.ndarray | None = None  # (V, 2) float32, with v pointing up the texture
    textures: np.ndarray | None = None  # (T, texels, 4) uint8 RGBA from `texture.pyramid`; they multiply the colours
    face_textures: np.ndarray | None = None  # (F,) int32 index into `textures`, or -1 for none
    opacity: np.ndarray | None = None  # (F,) float32 in 0..1
    is_wound: bool = False  # corners run anticlockwise from the front, which is drawn of two faces back to back
