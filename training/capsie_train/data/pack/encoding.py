"""How a pack stores one image."""

import io
from contextlib import suppress
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from capsie_hub.images import Resize, fit_image, read_image
from capsie_train.data.stored import decode, draft_size

RAW_UP_TO = 96  # pixels a side; beyond it, raw bytes cost more to read from disk than a JPEG does to decode
JPEG_QUALITY = 95


class StoredAs(IntEnum):
    RAW = 0  # side x side x 3 bytes
    JPEG = 1  # a square, upright RGB JPEG, which needs none of the shared reader's checks
    FILE = 2  # the source file as it was


class Encoded(NamedTuple):
    content: bytes
    encoding: StoredAs
    side: int  # 0 for a FILE
    reshaped: bool  # it was not square, and was padded or stretched


def encode(content: bytes, name: str, size: int | None, resize: Resize) -> Encoded:
    """Decodes the image in full, so that a broken one is found now and not in training."""
    image = read_image(content, name=name, min_size=size and draft_size(size, resize))
    square = image.width == image.height
    if size is not None and size <= RAW_UP_TO:
        return Encoded(fit_image(image, size, resize).tobytes(), StoredAs.RAW, size, not square)
    plain = _plain_jpeg(content, image.width) if size in (None, image.width) else None
    if plain is not None and np.array_equal(plain, np.asarray(image)):
        return Encoded(content, StoredAs.JPEG, image.width, False)
    if size is None:
        return Encoded(content, StoredAs.FILE, 0, False)
    buffer = io.BytesIO()
    Image.fromarray(fit_image(image, size, resize)).save(buffer, "JPEG", quality=JPEG_QUALITY, subsampling=0)
    return Encoded(buffer.getvalue(), StoredAs.JPEG, size, not square)


def decode_stored(content: bytes, encoding: int, side: int, name: str, size: int, resize: Resize) -> np.ndarray:
    if encoding == StoredAs.RAW:
        pixels = np.frombuffer(content, np.uint8).reshape(side, side, 3)
        return pixels if side == size else fit_image(Image.fromarray(pixels), size, resize)
    if encoding == StoredAs.JPEG and side == size and (plain := _plain_jpeg(content, side)) is not None:
        return plain
    return decode(content, name, size, resize)


def _plain_jpeg(content: bytes, side: int) -> np.ndarray | None:
    """The pixels as stored, with no orientation or colour profile applied, if this is an RGB JPEG of that size."""
    with suppress(OSError, SyntaxError):  # Pillow's error for another format
        image = JpegImageFile(io.BytesIO(content))
        if (image.mode, image.size) == ("RGB", (side, side)):
            return np.asarray(image)
    return None
