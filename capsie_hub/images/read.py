"""Decoding one picture, in whatever form it comes, to upright sRGB."""

import io
import os
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image

from capsie_hub.errors import CapsIEError
from capsie_hub.images.arrays import Array, as_batch, to_bytes
from capsie_hub.images.colours import to_srgb

ImageSource = str | os.PathLike[str] | bytes | Image.Image | Array

MAX_PIXELS = 300_000_000
FULL_SIZE = "full size"  # in the `info` of a decoded file: its upright width and height before any reduction

_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_TRANSPOSE_FOR_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_HUGE_PIXELS = 50_000_000
_one_huge_image_at_a_time = threading.Lock()


def read_image(source: ImageSource, *, name: str | None = None, min_size: int | None = None) -> Image.Image:
    """One upright RGB picture. With `min_size`, a large file may come back reduced, but to no side shorter than that.

    `name` is what error messages call the source.
    """
    if isinstance(source, str | os.PathLike):
        with Path(source).open("rb") as file:
            return _decode(file, name or os.fspath(source), min_size)
    name = name or "The image"
    if isinstance(source, bytes):
        return _decode(io.BytesIO(source), name, min_size)
    if isinstance(source, Image.Image):
        _check_size(source.size, name)
        with _refusing_damage(name):
            image = to_srgb(_upright(source), name)
            return image.copy() if image is source else image
    if isinstance(source, Array):
        batch = as_batch(source, name)
        if len(batch) != 1:
            raise CapsIEError(f"{name} is a batch of {len(batch)} images. Give one.")
        return from_channels_last(batch[0], name)
    raise CapsIEError(
        f"{name} is of type {type(source).__name__}, not an image. Give a path, a PIL image, an array or a tensor."
    )


def read_header(source: ImageSource, name: str = "The image") -> Image.Image | None:
    """The picture as it is stored, not yet decoded or turned, for its tags and its mode. An array has no header."""
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        source = Path(source).read_bytes()
    if isinstance(source, bytes):
        with _refusing_damage(name):
            return _open(io.BytesIO(source), name)
    return source if isinstance(source, Image.Image) else None


def read_values(image: Image.Image, name: str, mode: str | None = None) -> np.ndarray:
    """The numbers that the upright picture stores, such as labels or depths, or those that it has in another `mode`."""
    _check_size(image.size, name)
    with _refusing_damage(name):
        upright = _upright(image)
        return np.asarray(upright.convert(mode) if mode else upright)


def from_channels_last(array: Array, name: str) -> Image.Image:
    _check_size((array.shape[1], array.shape[0]), name)
    pixels = to_bytes(array, name)
    return to_srgb(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels), name)


def _decode(file: IO[bytes], name: str, min_size: int | None) -> Image.Image:
    with _refusing_damage(name):
        image = _open(file, name)
        _check_size(image.size, name)
        full_sides = sorted(image.size)
        if min_size:
            image.draft(None, (min_size, min_size))
        huge = image.width * image.height > _HUGE_PIXELS
        with _one_huge_image_at_a_time if huge else nullcontext():
            if huge and image.format == "TIFF":
                # The TIFF decoder applies Pillow's own limit, unless the memory is already there.
                tags = image.getexif()
                stored_size = tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]
                image.im = Image.new(image.mode, stored_size).im
            image = _upright(image)
            image = to_srgb(image, name)
            if huge and min_size:
                image = image.reduce(max(1, min(image.size) // min_size))
            image.info[FULL_SIZE] = full_sides[::-1] if image.width > image.height else full_sides
            return image


def _upright(image: Image.Image) -> Image.Image:
    """`ImageOps.exif_transpose` also rewrites the other tags, and fails on a sound picture if any is malformed."""
    image.load()  # first, since this turns a TIFF
    transpose = None
    with suppress(SyntaxError, ValueError, struct.error):
        transpose = _TRANSPOSE_FOR_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if transpose is None:
        return image
    turned = image.transpose(transpose)
    for key in ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp"):  # or a second reading turns it again
        turned.info.pop(key, None)
    return turned


def _open(file: IO[bytes], name: str) -> Image.Image:
    """Read the header. `Image.open` would apply a process-wide pixel limit that is below a phone's photographs."""
    Image.init()
    prefix = file.read(16)
    file.seek(0)
    for factory, accepts in (Image.OPEN[form] for form in _FORMATS if form in Image.OPEN):
        if accepts and accepts(prefix) is True:
            try:
                return factory(file, "")
            except SyntaxError:
                if prefix[8:12] not in _HEIC_BRANDS:  # AVIF and HEIC share some brands
                    raise
                file.seek(0)
    if prefix[4:8] == b"ftyp" and prefix[8:12] in _HEIC_BRANDS:
        try:
            from pillow_heif import HeifImageFile
        except ImportError:
            raise CapsIEError(f"{name} is a HEIC file. To read it, run: pip install pillow-heif") from None
        return HeifImageFile(file)
    if prefix.startswith(b"version https://"):
        raise CapsIEError(f"{name} is a Git LFS pointer, not an image. Fetch the image with `git lfs pull`.")
    cause = "is not an image in a known format" if prefix else "is empty"
    raise CapsIEError(f"{name} {cause}. Give a JPEG, PNG, WebP, TIFF, HEIC, BMP or GIF file.")


@contextmanager
def _refusing_damage(name: str) -> Iterator[None]:
    try:
        yield
    except (CapsIEError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise CapsIEError(f"{name} has more pixels than Pillow decodes in its format. Reduce it first.") from None
    except Exception as error:  # Pillow's decoders raise a dozen types, from SyntaxError to struct.error
        raise CapsIEError(
            f"{name} is truncated, damaged or of an unsupported variant ({' '.join(str(error).split())}). "
            "Copy it again, or save it as PNG or JPEG."
        ) from error


def _check_size(size: tuple[int, int], name: str) -> None:
    width, height = size
    if width * height == 0:
        raise CapsIEError(f"{name} is {width} x {height}, which holds no pixels. Check the crop that produced it.")
    if width * height > MAX_PIXELS:
        raise CapsIEError(
            f"{name} is {width} x {height}, over the limit of {MAX_PIXELS // 10**6} megapixels. Reduce it first."
        )
