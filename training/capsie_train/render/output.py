"""The folder that `capsie-train render` fills: 3DIEBench's layout, and a record of what made it."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from capsie_hub.errors import CapsIEError, refuse_newer_format
from capsie_hub.store.files import atomic_path, locked, write_text
from capsie_train.data.views.latents import latents_from_rotations
from capsie_train.data.views.splits import RENDER_RECORD, SPLIT_FILES
from capsie_train.data.views.view_set import Up
from capsie_train.render.live import LOOK_VERSION, MeshViews, Settings
from capsie_train.render.meshes.entry import MeshEntry

FORMAT_VERSION = 1
PARTIAL = ".partial-"
VIEWS_AT_ONCE = 50

Objects = dict[str, dict[str, Any]]  # by name: the mesh's digest, its split and its credit


def check_folder(out: Path, settings: Settings, up: Up, *, overwrite: bool) -> tuple[Objects, bool]:
    """The objects of earlier runs, and whether they were drawn with these settings."""
    if not (out / RENDER_RECORD).exists():
        if out.exists() and any(not child.name.startswith(".") for child in out.iterdir()):
            raise FileExistsError(f"{out} holds files that were not rendered into it. Choose a new or empty folder.")
        return {}, True
    before, objects = _read_record(out / RENDER_RECORD)
    now = _described(settings, up)
    changes = [
        f"{name} {before.get(name, 'at its default')}, not {now.get(name, 'its default')}"
        for name in now | before
        if before.get(name) != now.get(name)
    ]
    if changes and not overwrite:
        raise CapsIEError(
            f"{out} was rendered with {'; '.join(changes)}. Use those settings, another folder, or --overwrite."
        )
    return objects, not changes


def _read_record(path: Path) -> tuple[dict[str, Any], Objects]:
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
        refuse_newer_format(path, record["format_version"], FORMAT_VERSION)
        objects = dict(record["objects"])
        for name, details in objects.items():  # --overwrite deletes these folders
            if not re.fullmatch(r"[\w-]+/[\w+-]+", name) or not {"digest", "split"} <= set(details):
                raise ValueError(f"{name!r} is not an object")
        return dict(record["settings"]), objects
    except CapsIEError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise CapsIEError(f"{path} is damaged ({error}). Render into a new folder.") from error


@contextmanager
def claim(out: Path) -> Iterator[None]:
    refusal = f"Another process is rendering into {out}. Wait for it, or choose another folder."
    with locked(out / "render", out, refusal=refusal):
        for leftover in out.glob(f"{PARTIAL}*/"):
            shutil.rmtree(leftover, ignore_errors=True)
        yield


def begin(out: Path, entries: list[MeshEntry], settings: Settings, up: Up, *, overwrite: bool) -> Objects:
    """Record the run. Objects of earlier runs stay, unless `overwrite` lets other settings or meshes replace them."""
    earlier, same_settings = check_folder(out, settings, up, overwrite=overwrite)
    objects: Objects = {
        entry.name: {"digest": entry.digest, "split": "val" if entry.is_val else "train", "credit": entry.credit}
        for entry in entries
    }
    earlier = {name: details for name, details in earlier.items() if (out / name).exists()}
    stale = {
        name
        for name, details in earlier.items()
        if not same_settings or objects.get(name, details)["digest"] != details["digest"]
    }
    if stale and not overwrite:
        raise CapsIEError(
            f"{len(stale)} of the meshes changed since they were rendered into {out}, or are now read differently, "
            f"such as {min(stale)}. Draw those again with --overwrite, or choose another folder."
        )
    if stale:
        for file in SPLIT_FILES:
            (out / file).unlink(missing_ok=True)
    for name in stale:
        shutil.rmtree(out / name)
        del earlier[name]
        if not any((out / name).parent.iterdir()):
            (out / name).parent.rmdir()
    objects = dict(sorted((earlier | objects).items()))
    record = {"format_version": FORMAT_VERSION, "settings": _described(settings, up), "objects": objects}
    write_text(out / RENDER_RECORD, json.dumps(record, indent=1) + "\n")
    return objects


def is_complete(folder: Path, views: int) -> bool:
    present = {file.name for file in folder.iterdir()} if folder.is_dir() else set()
    return all({f"image_{view}.jpg", f"latent_{view}.npy"} <= present for view in range(views))


def write_object(entry: MeshEntry, *, out: Path, settings: Settings) -> None:
    """The object's folder appears whole or not at all."""
    folder = out / entry.name
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=out, ignore_cleanup_errors=True) as scratch:
        partial = Path(scratch, "object")  # the temporary folder itself is private to its owner
        partial.mkdir()
        for start in range(0, settings.views, VIEWS_AT_ONCE):
            numbers = range(start, min(start + VIEWS_AT_ONCE, settings.views))
            views = MeshViews([entry], "all", settings).read(0, numbers)
            latents = views.latents
            if latents is None:  # the random scene has no floor hue and no one light
                latents = np.pad(latents_from_rotations(views.rotations), ((0, 0), (0, 4)), constant_values=np.nan)
            for number, image, latent in zip(numbers, views.images, latents, strict=True):
                Image.fromarray(image).save(partial / f"image_{number}.jpg", quality=95, subsampling=0)
                np.save(partial / f"latent_{number}.npy", latent)
        folder.parent.mkdir(exist_ok=True)
        if folder.exists():  # someone has deleted some of its files
            for file in list(partial.iterdir()):
                file.replace(folder / file.name)
        else:
            partial.rename(folder)


def write_splits(out: Path, objects: Objects) -> dict[str, int]:
    """As 3DIEBench has them: a label is the rank of the class folder. Returns each split's size."""
    ranks = {label: rank for rank, label in enumerate(sorted({name.split("/")[0] for name in objects}))}
    sizes = {}
    for split in ("train", "val"):
        names = [name for name, details in objects.items() if details["split"] == split]
        with atomic_path(out / f"{split}_labels.npy") as partial:
            np.save(partial, np.array([ranks[name.split("/")[0]] for name in names], dtype=np.int64))
        with atomic_path(out / f"{split}_images.npy") as partial:
            np.save(partial, np.array([f"/{name}/" for name in names], dtype=str))
        sizes[split] = len(names)
    return sizes


def _described(settings: Settings, up: Up) -> dict[str, Any]:
    axes = {"translation_axes": "object"} if settings.translation else {}  # without it, a record means the world's
    return {**asdict(settings), **axes, "up": up, "look_version": LOOK_VERSION}
