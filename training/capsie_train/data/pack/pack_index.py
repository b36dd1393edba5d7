"""The last step of packing: from files in any order to objects and their views."""

import hashlib
import json
import logging
import os
import posixpath
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from capsie_hub.errors import CapsIEError
from capsie_hub.images import Resize
from capsie_hub.store.files import atomic_path, write_text
from capsie_hub.viewpoints.table import TABLE_NAME, TABLE_NAMES
from capsie_train.data.pack.journal import FileRecord, Journal
from capsie_train.data.pack.packed import FORMAT_VERSION, INDEX, MANIFEST, ROW, row_checksum
from capsie_train.data.readers import layout
from capsie_train.data.readers.table import Table, parse_table
from capsie_train.data.stored import Catalogue
from capsie_train.data.views.latents import rotations_from_latents
from capsie_train.data.views.splits import SPLIT_FILES

NAMED_PROBLEMS = 100

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    catalogue: Catalogue
    views: Callable[[int], Iterator[tuple[str, str | np.ndarray]]]  # an object's images, with a latent file or rotation


def plan_table(table: Table, folder: str = "") -> Plan:
    def views(index: int) -> Iterator[tuple[str, np.ndarray]]:
        files = [posixpath.normpath(posixpath.join(folder, file)) for file in table.files[index]]
        return zip(files, table.rotations[index], strict=True)

    return Plan(table.catalogue, views)


def plan_files(journal: Journal, source: Path) -> Plan:
    """Work out from the files' names whether they are photographs with a table, or 3DIEBench's layout."""
    folders: dict[str, str] = {}
    counts: dict[str, int] = {}
    described: dict[str, str] = {}
    for name in journal.names():
        folder, file = posixpath.split(name)
        if (view := layout.view_number(file)) is not None and "/" in folder:
            key = "/".join(folder.split("/")[-2:])
            counts[key] = max(counts.get(key, 0), view + 1)
            _note_once(folders, key, folder, source)
        elif file.lower() in (*TABLE_NAMES, *SPLIT_FILES):
            _note_once(described, file.lower(), name, source)
    content = {file: _record(journal, name, source).content for file, name in described.items()}
    if table := next((file for file in TABLE_NAMES if file in content), None):
        name = described[table]
        return plan_table(parse_table(content[table], f"{source}/{name}"), posixpath.dirname(name))
    if not counts:
        raise CapsIEError(f"{source} holds neither CLASS/OBJECT/image_0.jpg nor a {TABLE_NAME}. Check the path.")
    if not content and source.is_file():
        beside = layout.split_files_in(source.parent)
        if not counts.keys().isdisjoint(layout.listed_objects(beside, source.parent)):
            content = beside
    catalogue = layout.catalogue_of(counts, content, source)

    def views(index: int) -> Iterator[tuple[str, str]]:
        folder = folders[catalogue.names[index]]
        count = counts[catalogue.names[index]]
        return ((f"{folder}/image_{view}.jpg", f"{folder}/latent_{view}.npy") for view in range(count))

    return Plan(catalogue, views)


def _note_once(found: dict[str, str], key: str, path: str, source: Path) -> None:
    if found.setdefault(key, path) != path:
        raise CapsIEError(f"{source} holds both {found[key]} and {path}. Unpack it, and pack one data set at a time.")


def _record(journal: Journal, name: str, root: Path) -> FileRecord:
    record = journal.get(name)
    if record is None:
        raise CapsIEError(f"{root / name} is missing.")
    if record.problem:
        raise CapsIEError(os.fsdecode(record.problem))
    return record


def write_index(
    journal: Journal, plan: Plan, root: Path, folder: Path, *, size: int | None, resize: Resize, skip_broken: bool
) -> tuple[int, int]:
    """Write views.bin and then pack.json into `folder`. Returns how many objects and views they hold."""
    reader = _RowReader(journal, root)
    counts = []
    content = hashlib.sha256()
    with atomic_path(folder / INDEX) as partial, partial.open("wb") as file:
        for index in tqdm(range(len(plan.catalogue.names)), desc="Indexing", unit=" objects", delay=2):
            rows = reader.rows(plan.views(index), content.update)
            file.write(rows.tobytes())
            counts.append(len(rows))
        if reader.broken and not (skip_broken and any(counts)):
            raise CapsIEError(
                f"{reader.first_problem} Missing or broken views: {reader.broken:,}. The rest is kept: repair them and "
                "repeat the command, or add --skip-broken."
            )
    if reader.broken:
        logger.warning(f"Missing or broken views left out: {reader.broken:,}.")
    objects = {
        field: values if field == "classes" else [value for value, count in zip(values, counts, strict=True) if count]
        for field, values in vars(plan.catalogue).items()
    }
    manifest = {
        "format_version": FORMAT_VERSION,
        "size": size,
        "resize": resize if reader.reshaped else None,
        "latent_length": 0 if reader.first_latent is None else len(reader.first_latent),
        "image_bytes": journal.image_bytes,
        "content": content.hexdigest(),
        "objects": objects,
        "view_counts": [count for count in counts if count],
    }
    write_text(folder / MANIFEST, json.dumps(manifest) + "\n")
    return len(objects["names"]), sum(counts)


class _RowReader:
    def __init__(self, journal: Journal, root: Path) -> None:
        self._journal = journal
        self._root = root
        self.broken = 0
        self.first_problem = ""
        self.reshaped = False
        self.first_latent: np.ndarray | None = None

    def rows(self, views: Iterator[tuple[str, str | np.ndarray]], digest: Callable[[bytes], None]) -> np.ndarray:
        found = []
        for image, pose in views:
            try:
                found.append(
                    (_record(self._journal, image, self._root), self._latent(pose) if isinstance(pose, str) else pose)
                )
            except CapsIEError as error:
                self.broken += 1
                self.first_problem = self.first_problem or str(error)
                if self.broken <= NAMED_PROBLEMS:
                    logger.warning(str(error))
        rows = np.zeros(len(found), ROW)
        if not found:
            return rows
        poses = np.stack([pose for _, pose in found])
        rows["latent"] = np.nan
        if self.first_latent is None:
            rows["rotation"] = poses
        else:
            rows["rotation"] = rotations_from_latents(poses)
            rows["latent"][:, : poses.shape[1]] = poses
        for row, (record, pose) in zip(rows, found, strict=True):
            row["offset"] = record.start
            row["length"] = record.length
            row["side"] = record.side
            row["encoding"] = record.encoding
            row["checksum"] = row_checksum(row, record.checksum)
            digest(record.checksum.to_bytes(4, "little") + pose.tobytes())  # not the offset, which follows the order
            self.reshaped |= bool(record.reshaped)
        return rows

    def _latent(self, name: str) -> np.ndarray:
        shown = f"{self._root}/{name}"
        latent = layout.parse_latent(_record(self._journal, name, self._root).content, shown)
        if self.first_latent is None:
            self.first_latent = latent
        layout.check_same_length(latent, self.first_latent, shown)
        return latent
