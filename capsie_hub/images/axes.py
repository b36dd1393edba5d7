"""Drawing an orientation on a picture, as three axes."""

import numpy as np
from PIL import Image, ImageDraw

from capsie_hub.images.sheet import caption_font

AXIS_COLOURS = {"x": (225, 45, 45), "y": (30, 165, 60), "z": (40, 95, 235)}
WARNING_COLOUR = (245, 130, 0)
_LENGTH = 0.34  # of an axis that lies in the picture's plane, as a part of the picture's side
_CAMERA_DISTANCE = 5  # in lengths of an axis: a little perspective shows which ends are nearer
_CANVAS = 768  # pixels. Pillow does not antialias lines, so they are drawn large and reduced


def draw_axes(square: Image.Image, matrix: np.ndarray, *, reliable: bool = True) -> Image.Image:
    """A copy of a square picture, with the columns of a 3x3 object-to-camera rotation drawn from its centre.

    An axis that points away from the camera ends in a hollow disc. An unreliable answer gets an orange frame.
    """
    overlay = Image.new("RGBA", (_CANVAS, _CANVAS))
    draw = ImageDraw.Draw(overlay)
    centre = np.full(2, _CANVAS / 2)
    width = _CANVAS // 64
    axes = zip(np.asarray(matrix).T, AXIS_COLOURS.items(), strict=True)
    for direction, (name, colour) in sorted(axes, key=lambda axis: -axis[0][2]):  # the furthest first
        scale = 1 / (1 + direction[2] / _CAMERA_DISTANCE)
        tip = centre + _LENGTH * _CANVAS * scale * direction[:2]
        draw.line([*centre, *tip], fill="white", width=width + 6)
        draw.line([*centre, *tip], fill=colour, width=width)
        radius = 2.8 * width * scale
        fill, ink = ("white", colour) if direction[2] > 0 else (colour, "white")
        draw.ellipse([*(tip - radius), *(tip + radius)], fill=fill, outline=ink, width=width // 3)
        draw.text((tip[0], tip[1] - radius / 8), name, fill=ink, font=caption_font(round(1.4 * radius)), anchor="mm")
    if not reliable:
        draw.rectangle([0, 0, _CANVAS - 1, _CANVAS - 1], outline=WARNING_COLOUR, width=2 * width)
    overlay = overlay.resize(square.size, Image.Resampling.LANCZOS)
    return Image.alpha_composite(square.convert("RGBA"), overlay).convert("RGB")
