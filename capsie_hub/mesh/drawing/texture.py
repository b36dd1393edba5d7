"""Textures as pyramids of halved copies, so that a fine pattern seen from afar does not turn into noise."""

import math

import numba
import numpy as np
from PIL import Image


def pyramid(image: Image.Image, side: int) -> np.ndarray:
    """The rows of the picture at `side` (a power of two), then at half of it, down to one texel: (texels, 4) uint8."""
    image.draft("RGB", (side, side))
    levels = [image.convert("RGBA").resize((side, side), Image.Resampling.BILINEAR, reducing_gap=2.0)]
    while levels[-1].width > 1:
        levels.append(levels[-1].reduce(2))
    return np.concatenate([np.asarray(level).reshape(-1, 4) for level in levels])


@numba.njit(cache=True, nogil=True)
def full_side(textures: np.ndarray) -> int:
    return int(math.sqrt((3 * textures.shape[1] + 1) // 4))


@numba.njit(cache=True, nogil=True, inline="always")
def look_up(
    textures: np.ndarray, index: int, full: int, side: int, u: float, v: float
) -> tuple[float, float, float, float]:
    """Bilinear RGBA in 0..1 from the level that is `side` wide. The texture repeats."""
    start = 4 * (full * full - side * side) // 3
    x, y = u * side - 0.5, (1 - v) * side - 0.5
    column, row = math.floor(x), math.floor(y)
    across, down = x - column, y - row
    red = green = blue = alpha = 0.0
    for j in range(2):
        for i in range(2):
            weight = (across if i else 1 - across) * (down if j else 1 - down) * (1 / 255)
            texel = start + ((row + j) & (side - 1)) * side + ((column + i) & (side - 1))
            red += weight * textures[index, texel, 0]
            green += weight * textures[index, texel, 1]
            blue += weight * textures[index, texel, 2]
            alpha += weight * textures[index, texel, 3]
    return red, green, blue, alpha
