"""The pictures of a folder, with their rotations and objects where a file there records them."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from capsie_hub.errors import CapsIEError
from capsie_hub.images.folders import SUFFIXES, image_files
from capsie_hub.images.rendered import is_contact_sheet, rendered_rotations
from capsie_hub.rotations import as_quaternions
from capsie_hub.store.spreadsheet import locate, refuse_large_description
from capsie_hub.viewpoints.table import NoRotations, ViewsTable, find_table

TRANSFORMS_NAMES = ("transforms.json", "transforms_train.json")
OPENGL_TO_OPENCV = np.diag([1, -1, -1])  # the file's cameras have y up, and look along -z


class KnownViews(NamedTuple):
    files: list[Path]
    rotations: Tensor | None = None  # (N, 4) xyzw, object to camera
    objects: list[str] | None = None
    record: Path | None = None  # the views.csv or transforms.json that lists them


def read_views(source: Path) -> KnownViews:
    """From a folder, or from a table or a transforms.json itself. Where there is one, only its pictures count."""
    views = _from_table(source) or _from_transforms(source)
    if views is None:
        files = [file for file in image_files(source) if not is_contact_sheet(file)]
        rotations = rendered_rotations(files) if files else None
        objects = None if rotations is None else ["/".join(file.absolute().parent.parts[-2:]) for file in files]
        return KnownViews(files, rotations, objects)
    if absent := [file for file in views.files if not file.is_file()]:
        raise CapsIEError(
            f"{absent[0]} is missing ({len(absent):,} of the {len(views.files):,} files in {views.record} are). "
            "Give each path from that file's folder, or remove its entry."
        )
    return views


def _from_table(source: Path) -> KnownViews | None:
    if (path := find_table(source)) is None:
        return None
    refuse_large_description(str(path), path.stat().st_size)
    try:
        table = ViewsTable(path.read_bytes(), str(path))
    except NoRotations:
        if path == source:
            raise
        return None
    files = [locate(path.parent, file) for file in table.files()]
    return KnownViews(files, torch.from_numpy(table.rotations()), table.objects(), path)


def _from_transforms(source: Path) -> KnownViews | None:
    """As nerfstudio, instant-ngp and the NeRF data sets write it. The object's axes are those of the file's world."""
    present = {path.name.lower(): path for path in source.glob("*")}
    named = source if source.suffix.lower() == ".json" and source.is_file() else None
    if (path := next((present[name] for name in TRANSFORMS_NAMES if name in present), named)) is None:
        return None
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
    return KnownViews([_picture(path.parent, name) for name in names], torch.cat(rotations), record=path)


def _picture(folder: Path, name: str) -> Path:
    """The NeRF data sets leave the suffix out."""
    candidates = (locate(folder, name + suffix) for suffix in ("", ".png", *sorted(SUFFIXES)))
    return next((path for path in candidates if path.is_file()), folder / name)
