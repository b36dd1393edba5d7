"""Reading a depth map, and checking it against its picture and the mesh."""

import io
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from capsie_hub.errors import CapsIEError, video_library
from capsie_hub.images.read import read_header, read_values
from capsie_hub.pose.cameras.lens import Camera

SPANS = (6, 3)  # a plausible object is at least 6 pixels across, and at most 3 pictures
SATURATED = np.array([65535, 65.535, 65504], np.float32)  # a hole, in millimetres, in metres and in half floats
FURTHEST = 1e9  # renderers put the sky beyond this
UNIT_ADVICE = "Give the depth in the mesh's units. For millimetres and a mesh in metres, --depth-scale is 0.001."


def read_depth(source: Any, integer_scale: float = 1) -> np.ndarray:
    """(height, width) float32 from an array, a tensor, a .npy or EXR file or a picture, with 0 where it is missing."""
    source = source.read() if hasattr(source, "read") else source
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "The depth"
    if isinstance(source, torch.Tensor):
        values = source.detach().to("cpu", torch.float32 if source.is_floating_point() else torch.int64).numpy()
    elif name.lower().endswith(".npy"):
        try:
            values = np.lib.format.read_array(io.BytesIO(Path(name).read_bytes()))
        except ValueError as error:
            raise CapsIEError(f"{name} is not a whole array of numbers ({error}). Save it again.") from None
    elif name.lower().endswith(".exr"):
        values = _exr_depth(name)
    else:
        header = read_header(source, name)
        if getattr(header, "format", "") == "PPM" and any(tile[0] != "raw" for tile in getattr(header, "tile", ())):
            raise CapsIEError(f"{name} is a PGM file whose values would be rescaled. Save it as a 16-bit PNG.")
        values = np.asarray(source) if header is None else read_values(header, name)
    values = values.squeeze()
    if values.ndim != 2 or values.dtype.kind not in "iuf" or values.dtype.itemsize == 1:
        raise CapsIEError(
            f"{name} is {values.dtype} of shape {values.shape}. Give one distance for each pixel, as floats or 16-bit "
            "integers. An 8-bit or a colour picture is only a preview of depth."
        )
    depth = values.astype(np.float32)
    is_measured = (np.abs(depth) < FURTHEST) & ~np.isin(depth, SATURATED)
    if (is_measured & (depth < 0)).sum() > (is_measured & (depth > 0)).sum():
        raise CapsIEError(f"{name} is mostly negative. Give z in front of the camera, and 0 for a hole.")
    return np.where(is_measured & (depth > 0), depth, 0) * np.float32(1 if values.dtype.kind == "f" else integer_scale)


def _exr_depth(name: str) -> np.ndarray:
    """The channel that is named for depth, or else the one that every channel but alpha repeats."""
    exr = video_library("OpenEXR")
    Path(name).stat()  # a missing file is not a damaged one
    try:
        channels = {key: one.pixels for key, one in exr.File(name, separate_channels=True).channels().items()}
    except (RuntimeError, ValueError):
        raise CapsIEError(f"{name} is damaged, or is no EXR file. Copy it again.") from None
    named = [pixels for key, pixels in channels.items() if key == "Z" or "depth" in key.lower()]
    planes = named or [pixels for key, pixels in channels.items() if key != "A"]
    if not planes or not all(np.array_equal(plane, planes[0], equal_nan=True) for plane in planes[1:]):
        raise CapsIEError(f"{name} has the channels {', '.join(channels)}. Save the depth alone, or as the channel Z.")
    return np.asarray(planes[0])


def aligned_depth(source: Any, size: tuple[int, int], integer_scale: float = 1) -> np.ndarray:
    """At the picture's size. It is not interpolated, since a depth between two surfaces belongs to neither."""
    depth = read_depth(source, integer_scale)
    rows, columns = depth.shape
    width, height = size
    if abs(columns * height - rows * width) > max(width, height, rows, columns):  # more than a pixel's rounding
        raise CapsIEError(
            f"The depth is {columns} x {rows}, and the picture {width} x {height}, which is another shape. "
            "Align the depth with the upright colour picture."
        )
    return np.asarray(Image.fromarray(depth).resize(size, Image.Resampling.NEAREST))


def checked_depth(source: Any, camera: Camera, radius: float, *, is_unit_known: bool = False) -> np.ndarray | None:
    """In radii of the shape, and aligned with the undistorted picture. None if all of it is missing."""
    if source is None:
        return None
    depth = aligned_depth(source, camera.size, camera.depth_scale)
    known = depth[depth > 0]
    if not len(known):
        return None
    nearest, usual, furthest = np.quantile(known[:: 1 + len(known) // 5000], [0.002, 0.5, 0.9])
    across = 2 * radius * camera.intrinsics[0, 0]  # in pixels, at a depth of 1
    if not is_unit_known and (across / nearest < SPANS[0] or across / furthest > SPANS[1] * max(camera.size)):
        raise CapsIEError(
            f"The depth's unit does not fit the mesh. Its median is {usual:.4g}, where a mesh of size {2 * radius:.4g} "
            f"would be {across / usual:,.1f} pixels across. {UNIT_ADVICE}"
        )
    return np.asarray(camera.undistorted(Image.fromarray(depth / np.float32(radius))))
