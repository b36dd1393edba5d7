"""Parsed meshes on disk, one file each. Writes are atomic, so any number of processes can fill and read it."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from capsie_hub.errors import CapsIEError
from capsie_hub.store.files import atomic_path, cache_folder
from capsie_train.render.mesh import Mesh
from capsie_train.render.meshes.entry import MeshEntry
from capsie_train.views.splits import reading_of

MISSING = "missing"


@dataclass(frozen=True)
class Prepared:
    digest: str = ""  # of the geometry and its look
    problems: list[str] = field(default_factory=list)
    error: str | None = None  # why there is no mesh


def stamp(path: Path) -> str:
    try:
        return f"{path.stat().st_size} {path.stat().st_mtime_ns}" if path.is_file() else MISSING
    except OSError:
        return MISSING


def look_up(entry: MeshEntry, image_size: int) -> Prepared | None:
    try:
        with safe_open(_path(entry, image_size), "np") as file:
            record = json.loads(file.metadata()["record"])
    except (OSError, SafetensorError):
        return None
    if any(stamp(Path(asset)) != before for asset, before in record["assets"].items()):
        return None
    return Prepared(record["digest"], record["problems"])


def prepare(entry: MeshEntry, image_size: int) -> Prepared:
    """Parse the entry and store it."""
    try:
        loaded = entry.load(_texture_side(image_size))
    except (CapsIEError, OSError) as error:
        return Prepared(error=str(error))
    except MemoryError:
        return Prepared(error="there is not enough memory to read it. Decimate it.")
    fields = vars(loaded.mesh).items()
    arrays = {name: np.ascontiguousarray(value) for name, value in fields if value is not None and value is not False}
    digest = hashlib.sha256()
    for array in arrays.values():
        digest.update(array.data)
    assets = {asset: stamp(Path(asset)) for asset in loaded.assets}
    record = {"digest": digest.hexdigest(), "problems": loaded.problems, "assets": assets}
    with atomic_path(_path(entry, image_size)) as partial:
        save_file(arrays, partial, metadata={"record": json.dumps(record)})
    return Prepared(digest.hexdigest(), loaded.problems)


def read_mesh(entry: MeshEntry, image_size: int) -> Mesh:
    """Nothing is kept in the process: the operating system's page cache is the one copy that workers share."""
    path = _path(entry, image_size)
    if not path.exists() and (error := prepare(entry, image_size).error):
        raise CapsIEError(f"Cannot read {entry.origin}: {error}")
    arrays = load_file(path)
    is_wound = arrays.pop("is_wound", None) is not None
    return Mesh(**arrays, is_wound=is_wound)


def _texture_side(image_size: int) -> int:
    return 128 if image_size <= 128 else 256


def _path(entry: MeshEntry, image_size: int) -> Path:
    key = hashlib.sha256(f"{entry.key!a} {_texture_side(image_size)}".encode()).hexdigest()[:32]
    # Releases that read a mesh differently never read each other's files.
    return cache_folder() / f"meshes-v{reading_of(entry.origin)}" / f"{key}.safetensors"
