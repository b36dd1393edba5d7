"""From a picture in any of Pillow's modes and any colour profile to opaque, 8-bit sRGB."""

import functools
import io

import numpy as np
from PIL import Image, ImageCms

from capsie_hub.images.arrays import to_bytes

NEAR_WHITE = 235


def to_srgb(image: Image.Image, name: str) -> Image.Image:
    """The picture itself if it is already such. The result holds no profile that a second reading would apply."""
    profile = image.info.get("icc_profile")
    if image.mode[0] in "IF":
        image = _deep_grey_to_bytes(image, name)
    alpha = None
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("La", "LA", "L", "1") else "RGBA")
        alpha = image.getchannel("A")
    mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA") else "RGB"
    image = image if image.mode == mode else image.convert(mode)
    if isinstance(profile, bytes) and (transform := _transform(profile, mode)):
        image = transform.apply(image)
        image.info.clear()
    elif mode != "RGB":
        image = image.convert("RGB")
        image.info.clear()
    return image if alpha is None else Image.composite(image, _background(image, alpha), alpha)


@functools.lru_cache(16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile of sRGB itself, and for one that is damaged or of another mode, which viewers ignore too."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    colours = Image.fromarray(np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)).convert(mode)
    change = np.subtract(np.asarray(transform.apply(colours)), np.asarray(colours.convert("RGB")), dtype=int)
    return transform if np.abs(change).max() > 2 else None


def _background(image: Image.Image, alpha: Image.Image) -> Image.Image:
    """What shows through transparency: white, or grey behind a mostly white cut-out, whose shape would vanish."""
    greys = image.convert("L").histogram(mask=alpha)
    return Image.new("RGB", image.size, "grey" if sum(greys[NEAR_WHITE:]) > sum(greys) / 2 else "white")


def _deep_grey_to_bytes(image: Image.Image, name: str) -> Image.Image:
    """Pillow's own conversion clips 16-bit and float values at 255."""
    values = np.asarray(image)
    if image.mode == "I" and values.min() >= 0 and (image.format == "PPM" or 255 < values.max() < 2**16):
        values = values.astype(np.uint16)  # Pillow holds some 16-bit files in 32 bits
    grey = Image.fromarray(to_bytes(values, name))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey
