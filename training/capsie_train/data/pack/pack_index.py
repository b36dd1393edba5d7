"""The last step of packing: from files in any order to objects and their views."""

import hashlib
import json
import logging
import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import compress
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
from capsie_train.data.readers.photographs import Table, parse_table
from capsie_train.data.stored import Catalogue
from capsie_train.data.views.latents import rotations_from_latents
from capsie_train.data.views.splits import SPLIT_FILES

NAMED_PROBLEMS = 100

PlannedViews = Iterable[tuple[str, str | np.ndarray]]  # an object's images, each with its latent file or rotation
Plan = tuple[Catalogue, Iterable[PlannedViews]]

logger = logging.getLogger(__name__)


def plan_table(table: Table, folder: str = "") -> Plan:
    paths = ([posixpath.normpath(posixpath.join(folder, file)) for file in files] for files in table.files)
    return table.catalogue, map(zip, paths, table.rotations)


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
    content = {file: journal.get(name, source).content for file, name in described.items()}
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
    return catalogue, (layout.view_files(folders[name], counts[name]) for name in catalogue.names)


def _note_once(found: dict[str, str], key: str, path: str, source: Path) -> None:
    if found.setdefault(key, path) != path:
        raise CapsIEError(f"{source} holds both {found[key]} and {path}. Unpack it, and pack one data set at a time.")


def write_index(
    journal: Journal, plan: Plan, root: Path, folder: Path, *, size: int | None, resize: Resize, skip_broken: bool
) -> tuple[int, int]:
    """Write views.bin and then pack.json into `folder`. Returns how many objects and views they hold."""
    catalogue, planned = plan
    counts = []
    content = hashlib.sha256()
    reader = _ViewReader(journal, root)
    with atomic_path(folder / INDEX) as partial, partial.open("wb") as file:
        for views in tqdm(planned, "Indexing", len(catalogue.names), unit=" objects", delay=2):
            found = list(reader.sound_views(views))
            counts.append(len(found))
            file.write(_rows(found, reader.latent_length).tobytes() if found else b"")
            for record, pose in found:  # not the offset, which follows the source's order
                content.update(record.checksum.to_bytes(4, "little") + pose.tobytes())
        if reader.broken and not (skip_broken and any(counts)):
            raise CapsIEError(
                f"{reader.first_problem} Missing or broken views: {reader.broken:,}. The rest is kept: repair them and "
                "repeat the command, or add --skip-broken."
            )
    if reader.broken:
        logger.warning(f"Missing or broken views left out: {reader.broken:,}.")
    objects = {name: list(compress(values, counts)) for name, values in vars(catalogue).items()}
    manifest = {
        "format_version": FORMAT_VERSION,
        "size": size,
        "resize": resize if reader.reshaped else None,
        "latent_length": reader.latent_length,
        "image_bytes": journal.image_bytes,
        "content": content.hexdigest(),
        "objects": objects | {"classes": catalogue.classes},
        "view_counts": [count for count in counts if count],
    }
    write_text(folder / MANIFEST, json.dumps(manifest) + "\n")
    return len(objects["names"]), sum(counts)


@dataclass
class _ViewReader:
    journal: Journal
    root: Path
    broken: int = 0
    first_problem: str = ""
    reshaped: bool = False
    latent_length: int = 0

    def sound_views(self, views: PlannedViews) -> Iterator[tuple[FileRecord, np.ndarray]]:
        """Each one's image, and its latent or rotation."""
        for image, pose in views:
            try:
                record = self.journal.get(image, self.root)
                if isinstance(pose, str):
                    stored = self.journal.get(pose, self.root).content
                    pose = layout.parse_latent(stored, f"{self.root}/{pose}", self.latent_length)
                    self.latent_length = len(pose)
                self.reshaped |= bool(record.reshaped)
                yield record, pose
            except CapsIEError as error:
                self.broken += 1
                self.first_problem = self.first_problem or str(error)
                if self.broken <= NAMED_PROBLEMS:
                    logger.warning(str(error))


def _rows(views: list[tuple[FileRecord, np.ndarray]], latent_length: int) -> np.ndarray:
    rows = np.array([(image.start, image.length, image.side, image.encoding, 0, np.nan, 0) for image, _ in views], ROW)
    poses = np.stack([pose for _, pose in views])
    rows["rotation"] = rotations_from_latents(poses) if latent_length else poses
    rows["latent"][:, :latent_length] = poses[:, :latent_length]
    rows["checksum"] = [row_checksum(row, image.checksum) for row, (image, _) in zip(rows, views, strict=True)]
    return rows
