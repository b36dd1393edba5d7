"""Bringing a picture of any shape to the model's square."""

from typing import Literal

import numpy as np
from PIL import Image

from capsie_hub.errors import CapsIEError

Resize = Literal["pad", "stretch"]

DETAIL = 4  # at this multiple of the model's size, a picture resizes as the full one does, and its crops are sharp


def fit_image(image: Image.Image, size: int, resize: Resize = "pad") -> np.ndarray:
    """An RGB picture as (size, size, 3) uint8. "pad" keeps its shape; "stretch" is torchvision's `Resize`."""
    if resize == "stretch":
        return np.array(image.resize((size, size), Image.Resampling.BILINEAR))
    if resize != "pad":
        raise CapsIEError(f"resize is {resize!r}. Choose 'pad' or 'stretch'.")
    width, height = (max(1, round(side * size / max(image.size))) for side in image.size)
    pixels = np.array(image.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3.0))
    if width == height:
        return pixels

    # Each bar takes the median colour of the edge it touches, so that it reads as more background.
    square = np.empty((size, size, 3), np.uint8)
    canvas, picture = (square, pixels) if width > height else (square.swapaxes(0, 1), pixels.swapaxes(0, 1))
    start = (size - len(picture)) // 2
    canvas[:start] = np.median(picture[0], axis=0)
    canvas[start:] = np.median(picture[-1], axis=0)
    canvas[start : start + len(picture)] = picture
    return square


def detailed_square(image: Image.Image, size: int, resize: Resize = "pad") -> np.ndarray:
    """As `fit_image`, but with the detail that crops of `size` need. A small picture is only padded."""
    image = image.reduce(max(1, max(image.size) // (DETAIL * size)))
    return fit_image(image, max(image.size), resize)


def square_box(width: int, height: int, resize: Resize) -> tuple[float, float, float, float]:
    """The left, top, right and bottom of the square in the picture's own pixels. Padding lies outside the picture."""
    if resize == "stretch":
        return 0, 0, width, height
    side = max(width, height)
    left = -((side - width) // 2)
    top = -((side - height) // 2)
    return left, top, left + side, top + side
