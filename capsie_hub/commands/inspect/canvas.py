"""Text and shapes with smooth edges. Pillow draws none, so everything is drawn larger and then reduced."""

import functools
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from capsie_hub.images.sheet import caption_font

SCALE = 2
INK = "#1c2430"
MUTED = "#66707d"
RULE = "#d5dae0"
PANEL = "#f3f5f7"
ACCENT = "#d9541e"
PLAIN = "#9fb0c3"

Point = tuple[float, float]
Colour = str | tuple[int, ...]


class Canvas:
    def __init__(self, width: int, height: int) -> None:
        self.width = width
        self.height = height
        self._image = Image.new("RGB", (SCALE * width, SCALE * height), "white")
        self._draw = ImageDraw.Draw(self._image)
        self._font = functools.cache(caption_font)

    def text(
        self, at: Point, text: str, size: int = 12, colour: Colour = MUTED, anchor: str = "la", room: float = np.inf
    ) -> None:
        """A text that is wider than `room` loses its start, since names differ at the end."""
        font = self._font(SCALE * size)
        while len(text) > 4 and font.getlength(text) > SCALE * room:
            text = "..." + text[4:]
        self._draw.text((SCALE * at[0], SCALE * at[1]), text, colour, font, anchor)

    def box(self, at: Point, width: float, height: float, colour: Colour) -> None:
        self._draw.rectangle(_scaled([at, (at[0] + width, at[1] + height)]), colour)

    def line(self, points: Sequence[Point], colour: Colour, width: float = 1) -> None:
        self._draw.line(_scaled(points), colour, round(SCALE * width), joint="curve")

    def dot(self, at: Point, radius: float, colour: Colour) -> None:
        self._draw.ellipse(_scaled([(at[0] - radius, at[1] - radius), (at[0] + radius, at[1] + radius)]), colour)

    def picture(self, at: Point, width: int, height: int, pixels: np.ndarray) -> None:
        image = Image.fromarray(pixels).resize((SCALE * width, SCALE * height), Image.Resampling.BICUBIC)
        self._image.paste(image, (round(SCALE * at[0]), round(SCALE * at[1])))

    def finished(self) -> Image.Image:
        return self._image.reduce(SCALE)


def _scaled(points: Sequence[Point]) -> list[Point]:
    return [(SCALE * x, SCALE * y) for x, y in points]
