"""Opening whatever holds views."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from capsie_hub.errors import CapsIEError
from capsie_hub.images import Resize
from capsie_hub.viewpoints.table import TABLE_NAME
from capsie_train.data.pack.archive import is_archive
from capsie_train.data.readers import find_reader
from capsie_train.data.views.combine import joined, subset
from capsie_train.data.views.view_set import CLUTTERED_SCENES, PROCEDURAL, Scene, Split, Up, ViewSet, check_choices

__all__ = ["EmptySplit", "open_views", "subset"]


class EmptySplit(CapsIEError):
    """The sources are readable, but have no object on this side."""


def open_views(
    sources: Sequence[str | Path],
    split: Split,
    *,
    image_size: int,
    resize: Resize = "pad",
    scene: Scene = "3diebench",
    classes: Sequence[str] = (),
    rotation_range: float = 90,
    backgrounds: Path | None = None,
    up: Up = "y",
) -> ViewSet:
    """One split of the sources, joined in order, and cut to any `classes` named.

    `resize` applies to stored images, and `scene` and `rotation_range` to meshes. `backgrounds` is the folder
    of photographs for the cluttered scene. `up` is the axis that points up in mesh files.
    """
    sources = [sources] if isinstance(sources, str | os.PathLike) else sources
    if not sources:
        raise CapsIEError("No data was given. Name a folder, or 'builtin'.")
    check_choices(split=split, resize=resize, scene=scene, up=up)
    if image_size < 1:
        raise CapsIEError(f"image_size is {image_size}. Give 1 or more.")
    if backgrounds is not None and scene not in CLUTTERED_SCENES:
        raise CapsIEError("Only the cluttered scene uses --backgrounds. Pass --scene cluttered, or leave it out.")
    parts = []
    for source in sources:
        path = str(source) if str(source) in PROCEDURAL else Path(source).expanduser()
        part = _open_stored(path, split, image_size, resize) if isinstance(path, Path) else None
        if part is None:
            from capsie_train.render.live import open_meshes  # numba is slow to import

            drawing: dict[str, Any] = {"scene": scene, "rotation_range": rotation_range, "backgrounds": backgrounds}
            part = open_meshes(path, split, image_size=image_size, up=up, **drawing)
        elif rotation_range != 90:
            raise CapsIEError(
                f"rotation_range is {rotation_range}, but {source} holds stored images, whose rotations are fixed. "
                "Use meshes or 'builtin', or set the range to 90."
            )
        parts.append(part)
    if up != "y" and split != "val":  # a run opens both splits, and is told once
        from capsie_train.render.meshes.sources import warn_if_up_is_unused

        warn_if_up_is_unused(sources, up)
    views = parts[0] if len(parts) == 1 else joined(parts)
    if unknown := [name for name in classes if name not in views.classes]:
        raise CapsIEError(f"The data has no class {unknown[0]!r}. Its classes: {', '.join(views.classes) or 'none'}.")
    if classes:
        views = subset(views, np.flatnonzero(np.isin(views.labels, [views.classes.index(name) for name in classes])))
    if not len(views):
        raise EmptySplit(
            f"No object of {', '.join(map(str, sources))} is in the split {split!r}. "
            "The split is by object, so give at least two, or change the split files or the split column."
            + (" To train on all objects, pass --no-hold-out." if split == "train" else "")
        )
    return views


def _open_stored(path: Path, split: Split, image_size: int, resize: Resize) -> ViewSet | None:
    """None where the path holds meshes."""
    if not path.exists():
        raise FileNotFoundError(f"There is no data at {path}. Check the path, or use 'builtin'.")
    if is_archive(path):
        raise CapsIEError(f"{path} is an archive. Unpack it, or run: capsie-train pack {path} --out FOLDER")
    if reader := find_reader(path):
        stored = reader(image_size, resize)
        return stored if split == "all" else subset(stored, np.flatnonzero(stored.validation == (split == "val")))

    from capsie_train.render.meshes.sources import has_meshes

    if has_meshes(path):
        return None
    inside = [child for child in sorted(path.glob("*/"))[:20] if child.is_dir() and find_reader(child)]
    hint = f"Did you mean {inside[0]}?" if inside else f"For photographs, add a {TABLE_NAME}."
    raise CapsIEError(
        f"{path} holds no data: no pack.json, no {TABLE_NAME}, no CLASS/OBJECT/image_0.jpg as in 3DIEBench, no "
        f"car1/car1-000-000.png as in ETH-80, no SPLIT/SCENE/scene_gt.json as in BOP and no meshes. {hint}"
    )
