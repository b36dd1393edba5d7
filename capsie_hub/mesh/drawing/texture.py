"""Mipmapped textures, so that a fine pattern seen from afar does not alias."""

import math

import numba
import numpy as np
from PIL import Image

REPEAT, CLAMP, MIRROR = range(3)  # the wrap modes, for coordinates beyond 0..1

Rgba = tuple[float, float, float, float]


def pyramid(image: Image.Image, side: int, wraps: tuple[int, int] = (REPEAT, REPEAT)) -> np.ndarray:
    """The rows of the picture at `side` (a power of two), then at half of it, down to one texel: (texels, 4) uint8.

    One texel ahead of them holds the wraps along u and v, and whether there are holes.
    """
    image.draft("RGB", (side, side))
    levels = [image.convert("RGBA").resize((side, side), Image.Resampling.BILINEAR, reducing_gap=2.0)]
    while levels[-1].width > 1:
        levels.append(levels[-1].reduce(2))
    texels = [np.asarray(level).reshape(-1, 4) for level in levels]
    has_holes = texels[-1][0, 3] < 250 or texels[0][:, 3].min() < 32
    return np.concatenate([np.array([[*wraps, has_holes, 255]], np.uint8), *texels])


@numba.njit(cache=True, nogil=True)
def full_side(textures: np.ndarray) -> int:
    return int(math.sqrt((3 * textures.shape[1] + 1) // 4))


@numba.njit(cache=True, nogil=True, inline="always")
def _wrapped(place: float, wrap: int, side: int) -> float:
    """A coordinate in texels. What lies beyond a repeating texture is left to the caller's bit mask."""
    if wrap == REPEAT:
        return place * side - 0.5
    if wrap == MIRROR:
        place = abs(place - 2 * math.floor(place / 2 + 0.5))
    return min(max(place * side - 0.5, 0.0), side - 1.0)


@numba.njit(cache=True, nogil=True, inline="always")
def look_up(textures: np.ndarray, index: int, full: int, side: int, u: float, v: float) -> Rgba:
    """Bilinear RGBA in 0..1 from the level that is `side` wide."""
    start = 1 + 4 * (full * full - side * side) // 3
    x = _wrapped(u, textures[index, 0, 0], side)
    y = _wrapped(1 - v, textures[index, 0, 1], side)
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
