"""Cropping pictures to the object that a model's masks show."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

LOOKS = 2  # the second corrects the first, which sees a small object in only a few cells
GRID = 32  # masks are resized to this many cells a side
MARGIN = 1.15  # the crop's side, as a multiple of the object's longer one
FAINTEST = 0.2  # where no cell of a mask reaches this, no object was found
LEAST_SHARE = 0.45  # of a mask, inside the crop. An object that fills the picture shows as scattered specks
SMALLEST_STEP = 0.2  # of one look's crop, as a part of the picture before it
WHOLE = (0.0, 0.0, 1.0)  # a window: its left, top and side, as parts of the square picture


def find_objects(squares: Sequence[Image.Image], size: int, masks_of: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """(N, 3): a window around each square picture's object, or all of a picture in which none is found.

    `masks_of` takes uint8 (N, size, size, 3), and gives (N, h, w).
    """
    windows = np.tile(WHOLE, (len(squares), 1))
    for _ in range(LOOKS):
        found, is_found = mask_windows(masks_of(cut_windows(squares, windows, size)))
        sides = np.minimum(windows[:, 2:] * found[:, 2:], 1)
        centres = windows[:, :2] + windows[:, 2:] * (found[:, :2] + found[:, 2:] / 2)
        corners = np.clip(centres - sides / 2, 0, 1 - sides)
        # A closer look can show that the first was wrong.
        windows = np.where(is_found[:, None], np.hstack([corners, sides]), WHOLE)
    return windows


def cut_windows(squares: Sequence[Image.Image], windows: np.ndarray, size: int) -> np.ndarray:
    """uint8 (N, size, size, 3)."""
    crops = []
    for square, (left, top, side) in zip(squares, windows, strict=True):
        box = square.width * np.clip([left, top, left + side, top + side], 0, 1)
        crops.append(np.asarray(square.resize((size, size), Image.Resampling.BICUBIC, tuple(box), reducing_gap=3.0)))
    return np.stack(crops)


def mask_windows(masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(N, 3) windows around each (h, w) mask's strongest connected region, and (N,): whether that is an object."""
    masks = np.array([Image.fromarray(mask).resize((GRID, GRID), Image.Resampling.BILINEAR) for mask in masks])
    peaks = masks.max((1, 2), keepdims=True)
    inside = masks >= 0.4 * peaks
    strength = _filtered(masks, 7, np.add) * inside
    reach = _filtered(inside, 3, np.maximum)  # bridges the gaps in a thin object's mask
    region = strength == strength.max((1, 2), keepdims=True)
    while ((grown := _filtered(region, 3, np.maximum) & reach) & ~region).any():
        region = region | grown
    covered = np.stack([(region & inside).any(axis) for axis in (1, 2)], axis=1)  # (N, x and y, GRID)
    low = covered.argmax(2) / GRID
    high = 1 - covered[..., ::-1].argmax(2) / GRID
    sides = np.maximum(MARGIN * (high - low).max(1, keepdims=True), SMALLEST_STEP)
    centres = (low + high) / 2
    is_within = np.abs((np.arange(GRID) + 0.5) / GRID - centres[..., None]) <= sides[..., None] / 2
    within = (masks * is_within[:, 0, None, :] * is_within[:, 1, :, None]).sum((1, 2))
    is_found = (peaks[:, 0, 0] >= FAINTEST) & (within >= LEAST_SHARE * masks.sum((1, 2)))
    return np.hstack([centres - sides / 2, sides]), is_found


def _filtered(maps: np.ndarray, size: int, operation: np.ufunc) -> np.ndarray:
    """(N, h, w): the sum or the maximum of each cell's neighbourhood."""
    maps = np.pad(maps, [(0, 0), (size // 2, size // 2), (size // 2, size // 2)])
    for axis in (1, 2):
        maps = operation.reduce(np.moveaxis(sliding_window_view(maps, size, axis), -1, 0).copy())
    return maps
