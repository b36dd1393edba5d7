"""Parsed meshes on disk, one file each. Writes are atomic, so any number of processes can fill and read it."""

import functools
import hashlib
import json
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from capsie_hub.errors import CapsIEError
from capsie_hub.store.files import atomic_path, cache_folder
from capsie_train.data.views.splits import MESH_READING
from capsie_train.render.mesh import Mesh
from capsie_train.render.meshes.entry import MeshEntry

_UNREADABLE = (OSError, SafetensorError, ValueError, KeyError)


def stamp(path: Path) -> str:
    try:
        return f"{path.stat().st_size} {path.stat().st_mtime_ns}" if path.is_file() else "missing"
    except OSError:
        return "missing"


def look_up(entry: MeshEntry, image_size: int) -> MeshEntry:
    """With its digest and problems, if the cache has it as it is now."""
    with suppress(*_UNREADABLE):
        record = _record(_path(entry, image_size))
        if all(stamp(Path(asset)) == before for asset, before in record["assets"].items()):
            return replace(entry, digest=record["digest"], problems=record["problems"])
    return entry


def prepare(entry: MeshEntry, image_size: int) -> MeshEntry:
    """Parse the entry and store it. It comes back with its digest and problems, or with an error."""
    try:
        mesh, problems, assets = entry.load(_texture_side(image_size))
    except (CapsIEError, OSError) as error:
        return replace(entry, error=str(error))
    except MemoryError:
        return replace(entry, error="there is not enough memory to read it. Decimate it.")
    values = vars(mesh).items()
    arrays = {name: np.ascontiguousarray(value) for name, value in values if value is not None and value is not False}
    digest = _digest(arrays)
    record = {"digest": digest, "problems": problems, "assets": {asset: stamp(Path(asset)) for asset in assets}}
    with atomic_path(_path(entry, image_size)) as partial:
        save_file(arrays, partial, metadata={"record": json.dumps(record)})
    return replace(entry, digest=digest, problems=problems)


def read_mesh(entry: MeshEntry, image_size: int) -> Mesh:
    """No mesh is kept in the process: the operating system's page cache is the one copy that workers share."""
    path = _path(entry, image_size)
    if not _is_intact(path, stamp(path)) and (error := prepare(entry, image_size).error):
        raise CapsIEError(f"Cannot read {entry.origin}: {error}")
    arrays = load_file(path)
    is_wound = arrays.pop("is_wound", None) is not None
    return Mesh(**arrays, is_wound=is_wound)


@functools.cache
def _is_intact(path: Path, version: str) -> bool:
    """A process checks each `version` of a file once."""
    try:
        return _digest(load_file(path)) == _record(path)["digest"]
    except _UNREADABLE:
        return False


def _record(path: Path) -> dict[str, Any]:
    with safe_open(path, "np") as file:
        return json.loads(file.metadata()["record"])


def _digest(arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name in (each.name for each in fields(Mesh) if each.name in arrays):
        digest.update(arrays[name].data)
    return digest.hexdigest()


def _texture_side(image_size: int) -> int:
    return 128 if image_size <= 128 else 256


def _path(entry: MeshEntry, image_size: int) -> Path:
    key = hashlib.sha256(f"{entry.key!a} {_texture_side(image_size)}".encode()).hexdigest()[:32]
    # Releases that read a mesh differently never read each other's files.
    return cache_folder() / f"meshes-v{MESH_READING}" / f"{key}.safetensors"
