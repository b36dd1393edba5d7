"""The pictures of a folder, with their rotations and objects where a file there records them."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from capsie_hub.errors import CapsIEError
from capsie_hub.images.folders import image_files
from capsie_hub.images.rendered import is_contact_sheet, rendered_rotations
from capsie_hub.store.spreadsheet import locate, refuse_large_description
from capsie_hub.viewpoints.nerfstudio import TRANSFORMS_NAMES, read_transforms
from capsie_hub.viewpoints.table import NoRotations, ViewsTable, find_table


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
    present = {path.name.lower(): path for path in source.glob("*")}
    named = source if source.suffix.lower() == ".json" and source.is_file() else None
    path = next((present[name] for name in TRANSFORMS_NAMES if name in present), named)
    return None if path is None else KnownViews(*read_transforms(path), record=path)
