"""The last step of packing: from files in any order to objects and their views."""

import hashlib
import json
import logging
import posixpath
import sqlite3
from collections.abc import Iterable
from itertools import compress
from pathlib import Path

import numpy as np
from tqdm import tqdm

from capsie_hub.errors import CapsIEError
from capsie_hub.images import Resize
from capsie_hub.store.files import atomic_path, write_text
from capsie_hub.viewpoints.table import TABLE_NAME, TABLE_NAMES
from capsie_train.data.pack.journal import Journal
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
    found: dict[str, str] = {}  # the paths of the objects' folders, and of the files that describe the set
    counts: dict[str, int] = {}
    for name in journal.names():
        folder, file = posixpath.split(name)
        if (view := layout.view_number(file)) is not None and "/" in folder:
            key, path = "/".join(folder.split("/")[-2:]), folder
            counts[key] = max(counts.get(key, 0), view + 1)
        elif file.lower() in (*TABLE_NAMES, *SPLIT_FILES):
            key, path = file.lower(), name
        else:
            continue
        if found.setdefault(key, path) != path:
            raise CapsIEError(
                f"{source} holds both {found[key]} and {path}. Unpack it, and pack one data set at a time."
            )
    content = {file: journal.get(name, source)["content"] for file, name in found.items() if file not in counts}
    if table := next((file for file in TABLE_NAMES if file in content), None):
        name = found[table]
        return plan_table(parse_table(content[table], f"{source}/{name}"), posixpath.dirname(name))
    if not counts:
        raise CapsIEError(f"{source} holds neither CLASS/OBJECT/image_0.jpg nor a {TABLE_NAME}. Check the path.")
    if not content and source.is_file():
        beside = layout.split_files_in(source.parent)
        if not counts.keys().isdisjoint(layout.listed_objects(beside, source.parent)):
            content = beside
    catalogue = layout.catalogue_of(counts, content, source)
    return catalogue, (layout.view_files(found[name], counts[name]) for name in catalogue.names)


def write_index(
    journal: Journal, plan: Plan, root: Path, folder: Path, *, size: int | None, resize: Resize, skip_broken: bool
) -> tuple[int, int]:
    """Write views.bin and then pack.json into `folder`. Returns how many objects and views they hold."""
    catalogue, planned = plan
    counts = []
    content = hashlib.sha256()  # without the offsets, which follow the source's order
    broken = latent_length = 0
    first_problem = ""
    reshaped = False
    with atomic_path(folder / INDEX) as partial, partial.open("wb") as file:
        for views in tqdm(planned, "Indexing", len(catalogue.names), unit=" objects", delay=2):
            found = []
            for image, pose in views:
                try:
                    record = journal.get(image, root)
                    if isinstance(pose, str):
                        pose = layout.parse_latent(journal.get(pose, root)["content"], f"{root}/{pose}", latent_length)
                        latent_length = len(pose)
                except CapsIEError as error:
                    broken += 1
                    first_problem = first_problem or str(error)
                    if broken <= NAMED_PROBLEMS:
                        logger.warning(str(error))
                    continue
                found.append((record, pose))
                reshaped |= bool(record["reshaped"])
                content.update(record["checksum"].to_bytes(4, "little") + pose.tobytes())
            counts.append(len(found))
            file.write(_rows(found, latent_length).tobytes() if found else b"")
        if broken and not (skip_broken and any(counts)):
            raise CapsIEError(
                f"{first_problem} Missing or broken views: {broken:,}. The rest is kept: repair them and "
                "repeat the command, or add --skip-broken."
            )
    if broken:
        logger.warning(f"Missing or broken views left out: {broken:,}.")
    objects = {name: list(compress(values, counts)) for name, values in vars(catalogue).items()}
    manifest = {
        "format_version": FORMAT_VERSION,
        "size": size,
        "resize": resize if reshaped else None,
        "latent_length": latent_length,
        "image_bytes": journal.image_bytes,
        "content": content.hexdigest(),
        "objects": objects | {"classes": catalogue.classes},
        "view_counts": [count for count in counts if count],
    }
    write_text(folder / MANIFEST, json.dumps(manifest) + "\n")
    return len(objects["names"]), sum(counts)


def _rows(views: list[tuple[sqlite3.Row, np.ndarray]], latent_length: int) -> np.ndarray:
    columns = ("start", "length", "side", "encoding")
    rows = np.array([(*(image[column] for column in columns), 0, np.nan, 0) for image, _ in views], ROW)
    poses = np.stack([pose for _, pose in views])
    rows["rotation"] = rotations_from_latents(poses) if latent_length else poses
    rows["latent"][:, :latent_length] = poses[:, :latent_length]
    rows["checksum"] = [row_checksum(row, image["checksum"]) for row, (image, _) in zip(rows, views, strict=True)]
    return rows
