"""Checking what a user passes to the estimator."""

import math
import warnings
from contextlib import suppress
from typing import Any, Literal

import numpy as np
import torch
from PIL import ExifTags, Image
from scipy import ndimage

from capsie_hub.errors import CapsIEError
from capsie_hub.images.read import ImageSource, read_alpha, read_header, read_image
from capsie_hub.pose.camera import Box

IntrinsicsSource = Literal["given", "exif", "guess"]

SMALLEST_BOX = 4  # pixels along its longer side
GUESSED_LENS = 30  # millimetres, on 35 mm film: between a phone's main camera and a webcam
FILM_DIAGONAL = math.hypot(36, 24)
SHORTEST_FOCAL = 0.1  # of the picture's longer side: a field of view of 157 degrees
LONGEST_FOCAL = 1000  # likewise: a small crop from a long lens stays within it
SPECK = 0.01  # of a mask's largest piece. A smaller one is ignored, since one stray pixel would stretch the box
MILLIMETRES = {2: 25.4, 3: 10.0, 4: 1.0}  # in each of EXIF's units of resolution


def rereadable(source: Any) -> Any:
    """An open file's bytes, since a picture is read once for its pixels and once for its tags."""
    return source.read() if hasattr(source, "read") else source


def checked_box(box: Any, size: tuple[int, int]) -> Box:
    values = _numbers(box, "box", [(4,)], "four numbers: left, top, right and bottom, in pixels")
    shown = f"The box ({', '.join(f'{value:g}' for value in values)})"
    sides = values[2:] - values[:2]
    if sides.min() <= 0:
        raise CapsIEError(f"{shown} is empty. Give left, top, right and bottom, and not a width and a height.")
    if sides.max() < SMALLEST_BOX or sides.min() < 1:
        raise CapsIEError(f"{shown} is too small to show an object. Give it in pixels, and not as fractions.")
    inside = (np.minimum(values[2:], size) - np.maximum(values[:2], 0)).clip(0)
    if inside.prod() < sides.prod() / 4:
        raise CapsIEError(
            f"{shown} lies {'mostly ' * bool(inside.prod())}outside the picture, which is {size[0]} x {size[1]}. "
            "Give it in pixels of the upright picture at its full size."
        )
    left, top, right, bottom = values.tolist()
    return left, top, right, bottom


def checked_mask(mask: ImageSource, size: tuple[int, int]) -> tuple[Image.Image, Box]:
    """In mode L, with its box. The object is what is over half of the highest value, or what is opaque in a cut-out."""
    values = _mask_values(rereadable(mask))
    if values.shape[::-1] != size:
        raise CapsIEError(
            f"The mask is {' x '.join(map(str, values.shape[::-1]))}, and the picture {size[0]} x {size[1]}. "
            "Give a mask of the upright picture at its full size."
        )
    highest = values.max()
    if not highest > 0 or not np.isfinite(highest):
        raise CapsIEError("The mask is empty, or holds NaN or infinity. Mark the object with 1, 255 or True.")
    if values.dtype.kind in "iu" and highest < 64 and ((values > 0) & (values < highest)).any():
        raise CapsIEError("The mask holds several labels. Give the mask of one object, such as labels == 2.")
    pieces, _ = ndimage.label(values > highest / 2, np.ones((3, 3)))
    areas = np.bincount(pieces.ravel())
    areas[0] = 0
    image = Image.fromarray((np.uint8(255) * (areas >= SPECK * areas.max()))[pieces])
    return image, checked_box(image.getbbox(), size)


def _mask_values(mask: ImageSource) -> np.ndarray:
    if isinstance(mask, np.ndarray | torch.Tensor):
        array = mask.detach().cpu().float().numpy() if isinstance(mask, torch.Tensor) else mask
        if array.squeeze().ndim == 2 and array.dtype.kind in "biuf":
            return array.squeeze()
        if array.ndim == 3 and array.shape[2] == 4 and np.ptp(array[..., 3]):
            return array[..., 3]
    image = read_header(mask, "The mask")
    if image is not None and image.has_transparency_data:
        alpha = np.asarray(read_alpha(image, "The mask"))
        if np.ptp(alpha):
            return alpha
    return np.asarray(read_image(mask, name="The mask")).max(2)


def checked_intrinsics(intrinsics: Any, size: tuple[int, int]) -> np.ndarray:
    matrix = _numbers(intrinsics, "intrinsics", [(3, 3), (4,)], "OpenCV's 3x3 camera matrix, or fx, fy, cx and cy")
    if matrix.ndim == 1:
        matrix = _camera_matrix(*matrix)
    if np.abs([matrix[1, 0], *(matrix[2] - (0, 0, 1))]).max() > 1e-9:
        raise CapsIEError("intrinsics must be [[fx, s, cx], [0, fy, cy], [0, 0, 1]]. If it is transposed, undo that.")
    matrix[2] = (0, 0, 1)
    fx, fy = matrix[0, 0], matrix[1, 1]
    is_lens = SHORTEST_FOCAL <= min(fx, fy) / max(size) <= LONGEST_FOCAL
    if not (is_lens and max(fx, fy) <= 4 * min(fx, fy) and abs(matrix[0, 1]) < fx):
        raise CapsIEError(
            f"The intrinsics, with fx {fx:g} and fy {fy:g}, are impossible for a picture of {size[0]} x {size[1]}. "
            "Give the focal lengths in pixels of this picture, and not in millimetres or as fractions."
        )
    if np.abs(matrix[:2, 2] / size - 0.5).max() > 0.2:
        warnings.warn(
            f"The principal point ({matrix[0, 2]:g}, {matrix[1, 2]:g}) is far from the middle of the picture, which "
            f"is {size[0]} x {size[1]}. Unless the picture is a crop, the intrinsics are for another size.",
            stacklevel=3,
        )
    return matrix


def assumed_intrinsics(source: ImageSource, size: tuple[int, int]) -> tuple[np.ndarray, IntrinsicsSource]:
    """From the picture's EXIF focal length, or else a guess. The principal point is taken to be the middle."""
    header = read_header(source)
    focal = None if header is None else _exif_focal(header, size)
    length = focal or GUESSED_LENS / FILM_DIAGONAL * math.hypot(*size)
    return _camera_matrix(length, length, (size[0] - 1) / 2, (size[1] - 1) / 2), "exif" if focal else "guess"


def _exif_focal(header: Image.Image, size: tuple[int, int]) -> float | None:
    """In pixels, also of a picture that has been resized since it was taken."""
    names = ExifTags.Base
    with suppress(SyntaxError, KeyError, TypeError, ValueError, ZeroDivisionError):  # tags are optional, or malformed
        tags = header.getexif().get_ifd(ExifTags.IFD.Exif)
        focal = float(tags.get(names.FocalLengthIn35mmFilm, 0)) / FILM_DIAGONAL * math.hypot(*size)
        if not focal:
            density = (
                float(tags[names.FocalPlaneXResolution]) / MILLIMETRES[tags.get(names.FocalPlaneResolutionUnit, 2)]
            )
            taken = max(tags.get(names.ExifImageWidth, 0), tags.get(names.ExifImageHeight, 0)) or max(size)
            focal = float(tags[names.FocalLength]) * density * max(size) / taken
        if SHORTEST_FOCAL <= focal / max(size) <= 100:
            return focal
    return None


def checked_up(up: Any) -> np.ndarray | None:
    """A unit vector in the mesh file's frame."""
    wanted = "an axis such as 'z' or '-y', or a direction of three numbers"
    if up is None:
        return None
    if isinstance(up, str):
        axes = {sign + name: float(sign + "1") * np.eye(3)["xyz".index(name)] for name in "xyz" for sign in ("", *"+-")}
        if up.lower() not in axes:
            raise CapsIEError(f"up is {up!r}. Give {wanted}.")
        return axes[up.lower()]
    direction = _numbers(up, "up", [(3,)], wanted)
    if not direction.any():
        raise CapsIEError(f"up has no length. Give {wanted}.")
    return np.asarray(direction / np.linalg.norm(direction))


def _camera_matrix(fx: float, fy: float, cx: float, cy: float) -> np.ndarray:
    return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])


def _numbers(values: Any, name: str, shapes: list[tuple[int, ...]], wanted: str) -> np.ndarray:
    try:
        array = np.array(values.tolist() if isinstance(values, torch.Tensor) else values, dtype=np.float64)
    except (TypeError, ValueError):
        raise CapsIEError(f"{name} is not made of numbers. Give {wanted}.") from None
    if array.shape not in shapes:
        raise CapsIEError(f"{name} has the shape {array.shape}. Give {wanted}.")
    if not np.isfinite(array).all():
        raise CapsIEError(f"{name} holds NaN or infinity. Give {wanted}.")
    return array
