"""The objects that a views.csv lists, with their views, classes and split."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from capsie_hub.images import natural_key
from capsie_hub.store.spreadsheet import refuse_large_description
from capsie_hub.viewpoints.table import ViewsTable
from capsie_train.data.stored import Catalogue
from capsie_train.data.views.latents import rotations_from_viewpoints
from capsie_train.data.views.splits import held_out


@dataclass(frozen=True)
class Table:
    catalogue: Catalogue
    files: list[list[str]]  # for each object, in natural order, relative to the table's folder
    rotations: list[np.ndarray]  # for each object, (views, 4)
    roles: list[list[str]] | None = None  # for each object, such as reference or query


def table_folder(path: Path) -> Path:
    """Where the paths of a table start, whether it was read from a file or from a folder's file names."""
    return path if path.is_dir() else path.parent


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
        Catalogue(names, classes, labels, validation),
        [[files[row] for row in rows_of[name]] for name in names],
        [rotations[rows_of[name]] for name in names],
        [[roles[row] for row in rows_of[name]] for name in names],
    )
