"""The camera of a picture that comes with no calibration."""

import math
import warnings
from contextlib import suppress
from typing import Any

from PIL import Image
from PIL.ExifTags import IFD, Base

from capsie_hub.images.read import ImageSource, read_header
from capsie_hub.mesh.view import camera_matrix
from capsie_hub.pose.cameras.lens import Camera

GUESSED_LENS = 30  # millimetres, on 35 mm film: between a phone's main camera and a webcam
FILM_DIAGONAL = math.hypot(36, 24)
SHORTEST_FOCAL = 0.1  # of the picture's longer side: a field of view of 157 degrees
MILLIMETRES = {2: 25.4, 3: 10.0, 4: 1.0}  # in each of EXIF's units of resolution
SIZE_TAGS = (Base.ExifImageWidth, Base.ExifImageHeight)


def assumed_camera(source: ImageSource, size: tuple[int, int]) -> Camera:
    """From the picture's EXIF focal length, or else a guess. The principal point is taken to be the middle."""
    header = read_header(source)
    focal = None if header is None else _exif_focal(header, size)
    length = focal or GUESSED_LENS / FILM_DIAGONAL * math.hypot(*size)
    matrix = camera_matrix((length, length, (size[0] - 1) / 2, (size[1] - 1) / 2))
    return Camera(matrix, size, "exif" if focal else "guess")


def _exif_focal(header: Image.Image, size: tuple[int, int]) -> float | None:
    """In pixels, also of a picture that has been resized. A crop is taken to be the largest one of its shape."""
    with suppress(SyntaxError, KeyError, TypeError, ValueError, ZeroDivisionError):  # tags are optional, or malformed
        tags = header.getexif().get_ifd(IFD.Exif)
        short, long = sorted(size)
        tagged_short, tagged_long = sorted(int(tags.get(name, 0)) for name in SIZE_TAGS)
        taken_long = tagged_long or long
        taken_short = tagged_short or taken_long * short / long
        diagonal = math.hypot(taken_short, taken_long)
        focal = float(tags.get(Base.FocalLengthIn35mmFilm, 0)) / FILM_DIAGONAL * diagonal
        scale = max(short / taken_short, long / taken_long)
        focal = scale * (focal or _focal_on_sensor(tags, diagonal))
        if SHORTEST_FOCAL <= focal / long <= 100:
            if abs(taken_long * short / taken_short - long) > 2 + 0.01 * long:
                warnings.warn(
                    f"The picture is {size[0]} x {size[1]}, and its EXIF tags are for one of {taken_long} x "
                    f"{taken_short:g}. It seems to be cropped, so the distance may be far off. Give intrinsics.",
                    stacklevel=5,
                )
            return focal
    return None


def _focal_on_sensor(tags: dict[int, Any], diagonal: float) -> float:
    """0 if no such sensor is made: editors that shrink a picture rewrite its size, but leave its pixels' density."""
    density = float(tags[Base.FocalPlaneXResolution]) / MILLIMETRES[tags.get(Base.FocalPlaneResolutionUnit, 2)]
    lens = float(tags[Base.FocalLength])
    is_compact = lens < 10 or density > 330  # a short lens, or pixels of under 3 micrometres
    smallest_sensor = 4.5 if is_compact else 21  # millimetres across: a webcam's, and Four Thirds
    return lens * density if diagonal / density >= smallest_sensor else 0
