"""Textures as a file describes them, and their decoding."""

import io
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from capsie_hub.mesh.drawing.texture import REPEAT, pyramid

LARGE = 4096
PICTURE_ERRORS = (OSError, ValueError, SyntaxError, NotImplementedError, Image.DecompressionBombError)


def to_srgb(light: np.ndarray) -> np.ndarray:
    light = np.clip(light, 0, 1)
    return np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def from_srgb(colours: np.ndarray) -> np.ndarray:
    return np.where(colours <= 0.04045, colours / 12.92, ((colours + 0.055) / 1.055) ** 2.4)


@dataclass(frozen=True)
class Picture:
    name: str = field(compare=False)
    content: bytes = field(repr=False)

    def open(self) -> Image.Image:
        return Image.open(io.BytesIO(self.content))

    def decode(self, side: int) -> Image.Image:
        """As 8-bit RGBA. A large JPEG is reduced on the way, to no less than `side`."""
        image = self.open()
        image.draft("RGB", (side, side))
        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if max(image.size) > LARGE and image.mode in ("RGB", "L"):  # spares several copies of hundreds of megabytes
            least = max(side, LARGE // 2)
            image = image.reduce((max(image.width // least, 1), max(image.height // least, 1)))
        return image.convert("RGBA")


@dataclass(frozen=True)
class Texture:
    picture: Picture
    wraps: tuple[int, int] = (REPEAT, REPEAT)  # along u and v
    is_nearest_filtered: bool = False  # as palettes and pixel art are
    cutoff: float | None = None  # an alpha of this or more is opaque and the rest is a hole; None blends
    mask: Picture | None = None  # gives the alpha: by its own, or else by its brightness
    # If given, the colours are the sum in linear light of these pictures (None is white) times their RGB factors.
    layers: tuple[tuple[Picture | None, tuple[float, ...]], ...] = ()

    def texels(self, side: int) -> np.ndarray:
        """The texture's `pyramid`. Raises one of `PICTURE_ERRORS` if a picture is damaged."""
        image = self.picture.decode(side)
        if self.mask is not None:
            mask = self.mask.decode(side)
            has_alpha = mask.getchannel("A").getextrema() != (255, 255)
            if mask.width > image.width:
                image = image.resize(mask.size, Image.Resampling.BILINEAR)
            image.putalpha((mask.getchannel("A") if has_alpha else mask.convert("L")).resize(image.size))
        if self.cutoff is not None:
            image.putalpha(image.getchannel("A").point([255 * (alpha >= 255 * self.cutoff) for alpha in range(256)]))
        if self.layers:
            alpha = image.getchannel("A").resize((side, side), Image.Resampling.BILINEAR)
            image = self._sum_of_layers(side)
            image.putalpha(alpha)
        return pyramid(self._enlarged(image, side), side, self.wraps)

    def _enlarged(self, image: Image.Image, side: int) -> Image.Image:
        size = max(image.width, side), max(image.height, side)
        return image.resize(size, Image.Resampling.NEAREST) if self.is_nearest_filtered else image

    def _sum_of_layers(self, side: int) -> Image.Image:
        light = np.zeros((side, side, 3), np.float32)
        for picture, factor in self.layers:
            image = Image.new("RGB", (1, 1), "white") if picture is None else picture.decode(side).convert("RGB")
            image = self._enlarged(image, side).resize((side, side), Image.Resampling.BILINEAR)
            light += from_srgb(np.asarray(image, np.float32) / 255) * np.array(factor, np.float32)
        return Image.fromarray(np.rint(to_srgb(light) * 255).astype(np.uint8))
