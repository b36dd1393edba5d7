"""Checking what a user passes to the estimator."""

import math
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageColor
from scipy import ndimage

from capsie_hub.errors import CapsIEError
from capsie_hub.images.read import ImageSource, read_header, read_image, read_values
from capsie_hub.mesh.view import camera_matrix, checked_numbers
from capsie_hub.pose.cameras.calibration import calibrated_camera
from capsie_hub.pose.cameras.exif import SHORTEST_FOCAL, assumed_camera
from capsie_hub.pose.cameras.geometry import Box, Photograph, rigid
from capsie_hub.pose.cameras.lens import Camera

SMALLEST_BOX = 4  # pixels along its longer side
LONGEST_FOCAL = 1000  # of the picture's longer side: a small crop from a long lens stays within it
FURTHEST = 5_000  # in radii: a dozen pixels through a lens of 30,000 pixels' focal length
SPECK = 0.01  # of a mask's largest piece. A smaller one is ignored, since one stray pixel would stretch the box
OFF_CENTRE = 0.075  # of the picture's size. Real cameras' principal points stay within it
MOST_LABELS = 64  # a mask with more values than this is a soft one


def observe(
    image: ImageSource, intrinsics: Any, *, box: Any = None, mask: ImageSource | None = None
) -> tuple[Photograph, Box | None, Camera]:
    """The picture and the box as the search sees them, without distortion, and the camera to which results refer."""
    if box is not None and mask is not None:
        raise CapsIEError("Both a box and a mask were given. Give one of them.")
    image = rereadable(image)
    picture = one_picture(image)
    size = picture.size
    camera = assumed_camera(image, size) if intrinsics is None else checked_camera(intrinsics, size, image)
    stencil = None if mask is None else camera.undistorted(checked_mask(mask, size)[0])
    if stencil is not None:
        box = checked_box(stencil.getbbox() or (0, 0, 0, 0), stencil.size)
    elif box is not None:
        box = camera.undistorted_box(checked_box(box, size))
    return Photograph(camera.undistorted(picture), camera.pinhole, stencil), box, camera


def one_picture(image: ImageSource) -> Image.Image:
    if isinstance(image, str | os.PathLike) and Path(image).is_dir():
        raise CapsIEError(f"{image} is a folder. Give one picture at a time.")
    return read_image(rereadable(image))


def rereadable(source: Any) -> Any:
    """An open file's bytes, since a picture is read once for its pixels and once for its tags."""
    return source.read() if hasattr(source, "read") else source


def checked_box(box: Any, size: tuple[int, int]) -> Box:
    values = checked_numbers(box, "box", [(4,)], "four numbers: left, top, right and bottom, in pixels")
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
    channels = _mask_channels(rereadable(mask))
    values = channels.max(2)
    if values.shape[::-1] != size:
        raise CapsIEError(
            f"The mask is {' x '.join(map(str, values.shape[::-1]))}, and the picture {size[0]} x {size[1]}. "
            "Give a mask of the upright picture at its full size."
        )
    highest = values.max()
    if not highest > 0 or not np.isfinite(highest):
        raise CapsIEError("The mask is empty, or holds NaN or infinity. Mark the object with 1, 255 or True.")
    if _has_several_labels(channels):
        raise CapsIEError("The mask holds several labels. Give the mask of one object, such as labels == 2.")
    pieces, _ = ndimage.label(values > highest / 2, np.ones((3, 3)))
    areas = np.bincount(pieces.ravel())
    areas[0] = 0
    is_object = (areas >= SPECK * areas.max())[pieces]
    if np.concatenate([is_object[[0, -1]], is_object[:, [0, -1]]], axis=None).mean() > 2 / 3:
        warnings.warn(
            "The mask covers the whole border of the picture, or most of it, so it may be inverted. "
            "The object must be white, and the background black.",
            stacklevel=4,
        )
    image = Image.fromarray(np.uint8(255) * is_object)
    return image, checked_box(image.getbbox(), size)


def _mask_channels(mask: ImageSource) -> np.ndarray:
    """(height, width, 1 or 3). Numbers stay as they are stored, so that a file reads as its array does."""
    if isinstance(mask, np.ndarray | torch.Tensor):
        array = mask.detach().cpu().float().numpy() if isinstance(mask, torch.Tensor) else mask
        if array.squeeze().ndim == 2 and array.dtype.kind in "biuf":
            return array.squeeze()[..., None]
        if array.ndim == 3 and array.shape[2] == 4 and np.ptp(array[..., 3]):
            return array[..., 3:]
    image = read_header(mask, "The mask")
    if image is not None and image.has_transparency_data:
        alpha = read_values(image, "The mask", "RGBA")[..., 3]
        has_labels = image.mode == "P" and _has_several_labels(read_values(image, "The mask")[..., None])
        if np.ptp(alpha) and not has_labels:
            return alpha[..., None]
    if image is not None and (image.mode[0] in "IF" or (image.mode == "P" and not any(image.getpalette() or ()))):
        return read_values(image, "The mask")[..., None]
    return np.asarray(read_image(mask, name="The mask"))


def _has_several_labels(channels: np.ndarray) -> bool:
    """Labels are small whole numbers, or else a few shades or colours that fill areas, as a soft edge's do not."""
    codes = channels @ 256.0 ** np.arange(channels.shape[2])
    levels = np.unique(codes)
    if channels.max() < MOST_LABELS and (levels % 1 == 0).all():
        return bool((levels > 0).sum() > 1)
    if not 2 < len(levels) <= MOST_LABELS:
        return False
    is_inner = (ndimage.minimum_filter(codes, 3) == ndimage.maximum_filter(codes, 3)) & (codes > levels[0])
    areas = np.unique(codes[is_inner], return_counts=True)[1]
    return bool((areas > SPECK * areas.sum()).sum() > 1)


def checked_camera(intrinsics: Any, size: tuple[int, int], image: ImageSource | None = None) -> Camera:
    """From a matrix, four numbers, or the path of a calibration file."""
    if isinstance(intrinsics, str | os.PathLike):
        name = Path(image).stem if isinstance(image, str | os.PathLike) else ""
        camera, is_for_this_size = calibrated_camera(intrinsics, size, name)
    else:
        camera, is_for_this_size = Camera(camera_matrix(intrinsics), size), False
    (fx, skew, cx), (shear, fy, cy), _ = camera.intrinsics
    is_lens = SHORTEST_FOCAL <= min(fx, fy) / max(size) <= LONGEST_FOCAL
    if not (is_lens and max(fx, fy) <= 4 * min(fx, fy) and abs(skew) < fx and abs(shear) < 1e-9):
        raise CapsIEError(
            f"The intrinsics, with fx {fx:g} and fy {fy:g}, are impossible for a picture of {size[0]} x {size[1]}. "
            "Give the focal lengths in pixels of this picture, and not in millimetres or as fractions."
        )
    if not is_for_this_size and np.abs(np.divide((cx, cy), size) - 0.5).max() > OFF_CENTRE:
        warnings.warn(
            f"The principal point ({cx:g}, {cy:g}) is far from the middle of the picture, which is {size[0]} x "
            f"{size[1]} when upright. Unless the picture is a crop, the intrinsics seem to be for another size or "
            "orientation, and the pose will be wrong.",
            stacklevel=4,
        )
    return camera


def checked_distance(distance: Any, radius: float) -> tuple[float, float]:
    """In radii of the shape."""
    if distance is None:
        return 0.0, math.inf
    wanted = "the nearest and the furthest that the object can be, in the mesh's units"
    nearest, furthest = checked_numbers(distance, "distance", [(2,)], wanted).tolist()
    if not 0 <= nearest < furthest:
        raise CapsIEError(f"distance is {nearest:g} to {furthest:g}. Give {wanted}, in that order.")
    if furthest < radius / 2 or nearest > FURTHEST * radius:
        raise CapsIEError(
            f"distance is {nearest:g} to {furthest:g}, where a mesh that is {2 * radius:.3g} across would surround "
            "the camera or be too small to see. Give it in the mesh's units."
        )
    return nearest / radius, furthest / radius


def checked_colour(colour: Any) -> np.ndarray:
    """RGB in 0..1."""
    wanted = "a name, a code such as '#e0a020', or red, green and blue as integers to 255 or floats to 1"
    if isinstance(colour, str):
        try:
            return np.array(ImageColor.getrgb(colour.strip())[:3]) / 255
        except ValueError:
            raise CapsIEError(f"colour is {colour!r}. Give {wanted}.") from None
    values = checked_numbers(colour, "colour", [(3,)], wanted)
    values /= 1 if np.asarray(colour).dtype.kind == "f" else 255
    if not 0 <= values.min() <= values.max() <= 1:
        raise CapsIEError(f"colour is {colour!r}. Give {wanted}.")
    return values


def checked_sequence(values: Any, name: str, wanted: str) -> Iterator[Any]:
    """A path or one array can be iterated too, but by letters or rows."""
    shape = getattr(values, "shape", (1, 5, 5))
    is_one = len(shape) < 3 or (len(shape) == 3 and min(shape[1:]) <= 4)
    if is_one or isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise CapsIEError(
            f"{name} is one {type(values).__name__}. Give a list or another iterable of {wanted}. "
            "To read a video file or a folder, use `capsie pose --track`."
        )
    return iter(values)


def checked_rigid(matrix: Any, name: str) -> np.ndarray:
    """(4, 4), without the rounding of its rotation."""
    wanted = "a 4x4 matrix with a rotation, and the translation in its last column"
    values = checked_numbers(matrix, name, [(4, 4), (3, 4)], wanted)
    left, scales, right = np.linalg.svd(values[:3, :3])
    is_rotation = np.abs(scales - 1).max() < 0.03 and np.linalg.det(values[:3, :3]) > 0
    if not is_rotation or not np.allclose(values[3:], (0, 0, 0, 1), atol=1e-5):
        raise CapsIEError(f"{name} is scaled, mirrored or transposed. Give {wanted}.")
    return rigid(left @ right, values[:3, 3])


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
    direction = checked_numbers(up, "up", [(3,)], wanted)
    if not direction.any():
        raise CapsIEError(f"up has no length. Give {wanted}.")
    return np.asarray(direction / np.linalg.norm(direction))
