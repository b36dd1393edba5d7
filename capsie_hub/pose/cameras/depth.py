"""Checking a depth map against its picture and the mesh."""

import io
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from capsie_hub.errors import CapsIEError
from capsie_hub.images.read import read_header, read_values
from capsie_hub.pose.cameras.lens import Camera

SPANS = (6, 3)  # a plausible object is at least 6 pixels across, and at most 3 pictures
UNIT_ADVICE = "Give the depth in the mesh's units: for example, divide millimetres by 1,000 for a mesh in metres."


def read_depth(source: Any) -> np.ndarray:
    """(height, width) float32 as stored in an array, a tensor, a .npy file or a picture, with 0 where it is missing."""
    source = source.read() if hasattr(source, "read") else source
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "The depth"
    if isinstance(source, torch.Tensor):
        values = source.detach().cpu().float().numpy()
    elif name.lower().endswith(".npy"):
        try:
            values = np.lib.format.read_array(io.BytesIO(Path(name).read_bytes()))
        except ValueError as error:
            raise CapsIEError(f"{name} is not a whole array of numbers ({error}). Save it again.") from None
    else:
        header = read_header(source, name)
        values = np.asarray(source) if header is None else read_values(header, name)
    values = values.squeeze()
    if values.ndim != 2 or values.dtype.kind not in "iuf" or values.dtype.itemsize == 1:
        raise CapsIEError(
            f"{name} is {values.dtype} of shape {values.shape}. Give one distance for each pixel, as floats or 16-bit "
            "integers. An 8-bit or a colour picture is only a preview of depth."
        )
    depth = np.nan_to_num(values.astype(np.float32), copy=False, nan=0, posinf=0, neginf=0)
    if (depth < 0).sum() > (depth > 0).sum():
        raise CapsIEError(f"{name} is mostly negative. Give z in front of the camera, and 0 for a hole.")
    return np.maximum(depth, 0, out=depth)


def aligned_depth(source: Any, size: tuple[int, int]) -> np.ndarray:
    depth = read_depth(source)
    width, height = size
    if depth.shape != (height, width):
        raise CapsIEError(
            f"The depth is {depth.shape[1]} x {depth.shape[0]}, and the picture {width} x {height}. "
            "Align the depth with the upright colour picture, at its size."
        )
    return depth


def checked_depth(source: Any, camera: Camera, radius: float, *, is_unit_known: bool = False) -> np.ndarray | None:
    """In radii of the shape, and aligned with the undistorted picture. None if all of it is missing."""
    depth = aligned_depth(source, camera.size)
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
    return camera.undistorted_depth(depth / np.float32(radius))
