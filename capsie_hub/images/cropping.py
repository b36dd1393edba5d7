"""Cropping pictures to the object that a model's masks show."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

GRID = 40  # masks are resized to this many cells a side
MARGIN = 1.15  # the crop's side, as a multiple of the object's longer one
FAINTEST = 0.2  # where no cell of a mask reaches this, no object was found
LEAST_SHARE = 0.45  # of a mask, inside the crop. An object that fills the picture shows as scattered specks
SMALLEST_SIDE = 0.15  # of a crop, as a part of the picture
WHOLE = (0.0, 0.0, 1.0)  # a window: its left, top and side, as parts of the square picture


def find_objects(squares: Sequence[Image.Image], size: int, masks_of: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """(N, 3): a window around each square picture's object, or all of a picture in which none is found.

    `masks_of` takes uint8 (N, size, size, 3), and gives (N, h, w).
    """
    return mask_windows(masks_of(cut_windows(squares, np.tile(WHOLE, (len(squares), 1)), size)))


def cut_windows(squares: Sequence[Image.Image], windows: np.ndarray, size: int) -> np.ndarray:
    """uint8 (N, size, size, 3)."""
    crops = []
    for square, (left, top, side) in zip(squares, windows, strict=True):
        box = square.width * np.clip([left, top, left + side, top + side], 0, 1)
        crops.append(np.asarray(square.resize((size, size), Image.Resampling.BICUBIC, tuple(box), reducing_gap=3.0)))
    return np.stack(crops)


def mask_windows(masks: np.ndarray) -> np.ndarray:
    """(N, 3): a window around each (h, w) mask's strongest connected region, or WHOLE if that is no object."""
    masks = np.array([Image.fromarray(mask).resize((GRID, GRID), Image.Resampling.BILINEAR) for mask in masks])
    peaks = masks.max((1, 2), keepdims=True)
    inside = masks >= 0.4 * peaks
    strength = _filtered(masks, 9, np.add) * inside
    reach = _filtered(inside, 3, np.maximum)  # bridges the gaps in a thin object's mask
    region = strength == strength.max((1, 2), keepdims=True)
    while ((grown := _filtered(region, 3, np.maximum) & reach) & ~region).any():
        region = region | grown
    covered = np.stack([(region & inside).any(axis) for axis in (1, 2)], axis=1)  # (N, x and y, GRID)
    low = covered.argmax(2) / GRID
    high = 1 - covered[..., ::-1].argmax(2) / GRID
    sides = np.clip(MARGIN * (high - low).max(1, keepdims=True), SMALLEST_SIDE, 1)
    centres = (low + high) / 2
    is_within = np.abs((np.arange(GRID) + 0.5) / GRID - centres[..., None]) <= sides[..., None] / 2
    within = (masks * is_within[:, 0, None, :] * is_within[:, 1, :, None]).sum((1, 2))
    is_found = (peaks[:, 0, 0] >= FAINTEST) & (within >= LEAST_SHARE * masks.sum((1, 2)))
    corners = np.clip(centres - sides / 2, 0, 1 - sides)
    return np.where(is_found[:, None], np.hstack([corners, sides]), WHOLE)


def _filtered(maps: np.ndarray, size: int, operation: np.ufunc) -> np.ndarray:
    """(N, h, w): the sum or the maximum of each cell's neighbourhood."""
    maps = np.pad(maps, [(0, 0), (size // 2, size // 2), (size // 2, size // 2)])
    for axis in (1, 2):
        maps = operation.reduce(np.moveaxis(sliding_window_view(maps, size, axis), -1, 0).copy())
    return maps
