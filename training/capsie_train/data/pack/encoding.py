"""How a pack stores one image."""

import io
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from PIL import Image

from capsie_hub.images import Resize, fit_image, read_image
from capsie_train.data.stored import decode, draft_size

RAW_UP_TO = 96  # pixels a side; beyond it, raw bytes cost more to read from disk than a JPEG does to decode
JPEG_QUALITY = 95


class Encoding(IntEnum):
    RAW = 0  # side x side x 3 bytes
    JPEG = 1  # a square, upright RGB JPEG, which needs none of the shared reader's checks
    FILE = 2  # the source file as it was


class Encoded(NamedTuple):
    content: bytes
    encoding: Encoding
    side: int  # 0 for a FILE
    reshaped: bool  # it was not square, and was padded or stretched


def encode(content: bytes, name: str, size: int | None, resize: Resize) -> Encoded:
    """Decodes the image in full, so that a broken one is found now and not in training."""
    image = read_image(content, name=name, min_size=size and draft_size(size, resize))
    square = image.width == image.height
    if size is not None and size <= RAW_UP_TO:
        return Encoded(fit_image(image, size, resize).tobytes(), Encoding.RAW, size, not square)
    if square and size in (None, image.width) and _is_plain_jpeg(content, image):
        return Encoded(content, Encoding.JPEG, image.width, False)
    if size is None:
        return Encoded(content, Encoding.FILE, 0, False)
    buffer = io.BytesIO()
    Image.fromarray(fit_image(image, size, resize)).save(buffer, "JPEG", quality=JPEG_QUALITY, subsampling=0)
    return Encoded(buffer.getvalue(), Encoding.JPEG, size, not square)


def decode_stored(content: bytes, encoding: int, side: int, name: str, size: int, resize: Resize) -> np.ndarray:
    if encoding == Encoding.RAW:
        pixels = np.frombuffer(content, np.uint8).reshape(side, side, 3)
        return pixels if side == size else fit_image(Image.fromarray(pixels), size, resize)
    if encoding == Encoding.JPEG and side == size and _is_square_jpeg(content, side):
        return np.asarray(_decode_plain_jpeg(content, side))
    return decode(content, name, size, resize)


def _decode_plain_jpeg(content: bytes, side: int) -> Image.Image:
    """Straight to libjpeg. Parsing the header in Python takes about as long as decoding the pixels."""
    return Image.frombytes("RGB", (side, side), content, "jpeg", "RGB", "")


def _is_square_jpeg(content: bytes, side: int) -> bool:
    """Whether the frame header gives this size. The decoder trusts its caller on that, and would overrun its buffer."""
    position = 2
    while content[position : position + 1] == b"\xff" and position + 10 <= len(content):
        marker = content[position + 1]
        if marker in (0xC0, 0xC2):  # a baseline or progressive frame: length, depth, height, width, channels
            return (
                side < 1 << 16
                and content[position + 4 : position + 10] == b"\x08" + side.to_bytes(2, "big") * 2 + b"\x03"
            )
        if not (0xE0 <= marker <= 0xEF or marker in (0xC4, 0xDB, 0xDD, 0xFE)):
            return False
        position += 2 + int.from_bytes(content[position + 2 : position + 4], "big")
    return False


def _is_plain_jpeg(content: bytes, image: Image.Image) -> bool:
    try:
        return _is_square_jpeg(content, image.width) and (
            _decode_plain_jpeg(content, image.width).tobytes() == image.tobytes()
        )
    except ValueError:
        return False
