"""Photographs that a table lists, with their objects, rotations, classes and split."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from capsie_hub.errors import CapsIEError
from capsie_hub.images import Resize, natural_key
from capsie_hub.store.spreadsheet import locate, refuse_large_description
from capsie_hub.viewpoints.table import ViewsTable
from capsie_train.data.stored import Catalogue, StoredViews, decode
from capsie_train.data.views.fingerprints import digest_of_files, fingerprint_of
from capsie_train.data.views.latents import rotations_from_viewpoints
from capsie_train.data.views.splits import held_out
from capsie_train.data.views.view_set import Views

HASHED_BYTES = 1 << 15  # from each end of a photograph


@dataclass(frozen=True)
class Table:
    folder: Path
    catalogue: Catalogue
    files: list[list[str]]  # for each object, in natural order, relative to the folder
    rotations: list[np.ndarray]  # for each object, (views, 4)
    roles: list[list[str]] | None = None  # for each object, such as reference or query


def read_table(path: Path) -> Table:
    refuse_large_description(str(path), path.stat().st_size)
    return parse_table(path.read_bytes(), str(path))


def parse_table(content: bytes, name: str) -> Table:
    sheet = ViewsTable(content, name, required=("file", "object"))
    files = sheet.files()
    # A fingerprint holds these values to the last bit, so they keep SciPy's rounding and signs.
    rotations = sheet.rotations(rotations_from_viewpoints)
    objects = sheet.objects() or []
    rows_of: dict[str, list[int]] = {}
    for row in sorted(range(len(files)), key=lambda row: natural_key(files[row])):
        rows_of.setdefault(objects[row], []).append(row)
    names = sorted(rows_of, key=natural_key)

    label_of = sheet.by_object("label", objects, sheet.one_spelling("label", sheet.optional("label")))
    classes = sorted(set(label_of.values()), key=natural_key)
    rank = {label: number for number, label in enumerate(classes)}
    labels = [rank[label_of[name]] if name in label_of else -1 for name in names]
    split_of = sheet.by_object("split", objects, sheet.splits())
    if split_of and (unsplit := [name for name in names if name not in split_of]):
        raise sheet.error(rows_of[unsplit[0]][0], f"{unsplit[0]!r} has no split, and others do. Write train or val.")
    validation = [split_of[name] == "val" for name in names] if split_of else held_out(names).tolist()
    roles = [role.casefold() for role in sheet.optional("role")]
    return Table(
        Path(name).parent,
        Catalogue(names, classes, labels, validation),
        [[files[row] for row in rows_of[name]] for name in names],
        [rotations[rows_of[name]] for name in names],
        [[roles[row] for row in rows_of[name]] for name in names],
    )


class Photographs(StoredViews):
    def __init__(self, table: Table, image_size: int, resize: Resize) -> None:
        self._table = table
        self._folder = table.folder.absolute()
        super().__init__(table.catalogue, [len(files) for files in table.files], image_size, resize)
        paths = [locate(self._folder, file) for files in table.files for file in files]
        if absent := [photograph for photograph in paths if not photograph.is_file()]:
            raise CapsIEError(
                f"{absent[0]} is missing ({len(absent):,} of the {len(paths):,} files in its table are). "
                "Give each path from the table's folder, in the file's own case, or remove its row."
            )
        content = hashlib.sha256(np.concatenate(table.rotations).tobytes())
        for photograph in paths:
            content.update(ends_of(photograph))
        counts = self.view_counts.tolist()
        sampled = fingerprint_of(vars(table.catalogue), counts, content.hexdigest(), image_size, resize)
        self.fingerprint = fingerprint_of(sampled, digest_of_files(paths))

    def read(self, index: int, views: Sequence[int] | None = None) -> Views:
        files = self._table.files[index]
        chosen = list(range(len(files)) if views is None else views)
        paths = [locate(self._folder, files[view]) for view in chosen]
        images = [decode(path.read_bytes(), str(path), self.image_size, self.resize) for path in paths]
        return Views(np.stack(images), self._table.rotations[index][chosen])


def ends_of(path: Path) -> bytes:
    with path.open("rb") as file:
        start = file.read(HASHED_BYTES)
        size = file.seek(0, os.SEEK_END)
        file.seek(max(len(start), size - HASHED_BYTES))
        return size.to_bytes(8, "little") + start + file.read()
