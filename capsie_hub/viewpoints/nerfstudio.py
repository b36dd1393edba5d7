"""The cameras in a transforms.json, as nerfstudio, instant-ngp and the NeRF data sets write it."""

import json
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from capsie_hub.errors import CapsIEError
from capsie_hub.images.folders import SUFFIXES
from capsie_hub.rotations import as_quaternions
from capsie_hub.store.spreadsheet import locate, refuse_large_description

TRANSFORMS_NAMES = ("transforms.json", "transforms_train.json")
OPENGL_TO_OPENCV = np.diag([1, -1, -1])  # the file's cameras have y up, and look along -z


def read_transforms(path: Path) -> tuple[list[Path], Tensor]:
    """Each frame's picture, and its (N, 4) rotation from the file's world to the camera."""
    refuse_large_description(str(path), path.stat().st_size)
    try:
        frames = json.loads(path.read_bytes())["frames"]
        names = [frame["file_path"].replace("\\", "/") for frame in frames]
        matrices = [np.array(frame["transform_matrix"], dtype=np.float64)[:3, :3].reshape(3, 3) for frame in frames]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise CapsIEError(
            f"{path} cannot be read ({type(error).__name__}: {error}). It must be JSON with a list of frames, each "
            "with a file_path and a 4 x 4 transform_matrix."
        ) from None
    if not names:
        raise CapsIEError(f"{path} lists no frames. Check that the cameras were found.")
    rotations = []
    for name, matrix in zip(names, matrices, strict=True):
        scale = np.linalg.norm(matrix) / 3**0.5 or 1  # some tools scale the whole matrix with the scene
        rotations.append(as_quaternions(OPENGL_TO_OPENCV @ matrix.T / scale, name=f"The matrix of {name} in {path}"))
    return [_picture(path.parent, name) for name in names], torch.cat(rotations)


def _picture(folder: Path, name: str) -> Path:
    """The NeRF data sets leave the suffix out."""
    candidates = (locate(folder, name + suffix) for suffix in ("", ".png", *sorted(SUFFIXES)))
    return next((path for path in candidates if path.is_file()), folder / name)
