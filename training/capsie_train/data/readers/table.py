"""What a views.csv says: which object each file shows, and from where."""

import math
import posixpath
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from capsie_hub.errors import CapsIEError
from capsie_hub.images import natural_key
from capsie_hub.store.spreadsheet import WORKBOOK_SUFFIXES, Row, parse_number, read_rows, refuse_large_description
from capsie_train.data.stored import Catalogue
from capsie_train.data.views.latents import rotations_from_viewpoints
from capsie_train.data.views.splits import held_out

TABLE_NAME = "views.csv"
TABLE_NAMES = (TABLE_NAME, *(f"views{suffix}" for suffix in WORKBOOK_SUFFIXES))  # of several, the earliest is read
QUATERNION = ("qx", "qy", "qz", "qw")
ANGLES = ("azimuth", "elevation")

# Each column's names without spaces or punctuation; where a table has several, the earliest here is taken.
HEADINGS = {
    "file": ("file", "filename", "filepath", "path", "image"),
    "object": ("object", "objectid", "objectname"),
    "label": ("label", "class", "category"),
    "split": ("split",),
    **{name: (name,) for name in QUATERNION},
    **{name: tuple(name + unit for unit in ("", "deg", "degrees", "rad", "radians")) for name in ANGLES},
}
IS_VALIDATION = {"train": False, "training": False, "val": True, "valid": True, "validation": True, "test": True}
NO_VALUE = ("", "-", "na", "n/a", "#n/a", "nan", "null", "none")
LENGTH_TOLERANCE = 0.02  # admits quaternions typed with two decimals


@dataclass(frozen=True)
class Table:
    catalogue: Catalogue
    files: list[list[str]]  # for each object, in natural order, relative to the table's folder
    rotations: list[np.ndarray]  # for each object, (views, 4)


def find_table(source: Path) -> Path | None:
    if not source.is_dir():
        return source if source.suffix.lower() in (".csv", ".tsv", *WORKBOOK_SUFFIXES) else None
    present = {path.name.lower(): path for path in sorted(source.iterdir(), reverse=True)}
    return next((present[name] for name in TABLE_NAMES if name in present), None)


def table_folder(path: Path) -> Path:
    """Where the paths of a table start, whether it was read from a file or from a folder's file names."""
    return path if path.is_dir() else path.parent


def read_table(path: Path) -> Table:
    refuse_large_description(str(path), path.stat().st_size)
    return parse_table(path.read_bytes(), str(path))


def parse_table(content: bytes, name: str) -> Table:
    header, *rows = read_rows(content, name, _known_headings) or [(1, [])]
    sheet = _Sheet(name, header, rows)
    files = [posixpath.normpath(cell.replace("\\", "/")) for cell in sheet.filled("file")]
    first_row: dict[str, int] = {}
    for row, file in enumerate(files):
        if first_row.setdefault(file, row) != row:
            raise sheet.error(row, f"{file} is also on line {sheet.lines[first_row[file]]}. Keep one of the two.")
    rotations = sheet.rotations()
    objects = sheet.one_spelling("object", sheet.filled("object"))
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
    return Table(
        Catalogue(names, classes, labels, validation),
        [[files[row] for row in rows_of[name]] for name in names],
        [rotations[rows_of[name]] for name in names],
    )


def _heading(cell: str) -> str:
    return re.sub(r"[\W_]+", "", cell.casefold().replace("°", "deg"))


def _known_headings(cells: list[str]) -> int:
    headings = set(map(_heading, cells))
    return sum(not headings.isdisjoint(names) for names in HEADINGS.values())


class _Sheet:
    """The known columns, and messages that name a line."""

    def __init__(self, name: str, header: Row, rows: list[Row]) -> None:
        self.name = name
        headings = [_heading(cell) for cell in header[1]]
        self.headings = {
            column: found[0] for column, names in HEADINGS.items() if (found := [n for n in names if n in headings])
        }
        self._check_header(headings)
        width = len(headings)
        file = headings.index(self.headings["file"])
        rows = [(line, cells + [""] * (width - len(cells))) for line, cells in rows]
        rows = [
            (line, cells)
            for line, cells in rows
            if _known_headings(cells) < len(self.headings) and not _is_note(cells, cells[file])
        ]
        if not rows:
            raise CapsIEError(f"{name} has a header and no rows. Add one row for each photograph.")
        self.lines = [line for line, _ in rows]
        for row, (_, cells) in enumerate(rows):
            if any(cells[width:]):
                raise self.error(
                    row,
                    f"there are more cells than the header's {width}. If numbers have decimal commas, or a name holds "
                    "the delimiter, put them in quotes or separate the cells with semicolons.",
                )
        self.cells = {
            column: [cells[headings.index(heading)] for _, cells in rows] for column, heading in self.headings.items()
        }

    def _check_header(self, headings: list[str]) -> None:
        nearest = max((QUATERNION, ANGLES), key=lambda form: sum(c in self.headings for c in form) / len(form))
        if lacking := [column for column in ("file", "object", *nearest) if column not in self.headings]:
            raise CapsIEError(
                f"{self.name} has no column {', '.join(lacking)}. Its header must name file, object, and either "
                "qx, qy, qz, qw or azimuth, elevation."
            )
        for heading in self.headings.values():
            if headings.count(heading) > 1:
                raise CapsIEError(f"{self.name} has two columns named {heading}. Remove or rename one.")

    def error(self, row: int, message: str) -> CapsIEError:
        return CapsIEError(f"{self.name}, line {self.lines[row]}: {message}")

    def filled(self, column: str) -> list[str]:
        if "" in self.cells[column]:
            raise self.error(self.cells[column].index(""), f"{column} is empty. Fill it in, or remove the row.")
        return self.cells[column]

    def optional(self, column: str) -> list[str]:
        return ["" if cell.lower() in NO_VALUE else cell for cell in self.cells.get(column, [""] * len(self.lines))]

    def one_spelling(self, column: str, values: list[str]) -> list[str]:
        values = [" ".join(value.split()) for value in values]
        spelling: dict[str, str] = {}
        for row, value in enumerate(values):
            if (other := spelling.setdefault(value.casefold(), value)) != value:
                raise self.error(row, f"the {column} {value!r} differs from {other!r} only in case. Use one spelling.")
        return values

    def by_object(self, column: str, objects: list[str], values: list[str]) -> dict[str, str]:
        found: dict[str, str] = {}
        for row, (name, value) in enumerate(zip(objects, values, strict=True)):
            if value and found.setdefault(name, value) != value:
                raise self.error(
                    row,
                    f"the object {name!r} has the {column} {value!r} here and {found[name]!r} above. "
                    f"Give an object one {column}, and different objects different names.",
                )
        return found

    def splits(self) -> list[str]:
        cells = [cell.lower() for cell in self.optional("split")]
        for row, cell in enumerate(cells):
            if cell and cell not in IS_VALIDATION:
                raise self.error(row, f"the split is {cell!r}. Write train or val.")
        return [cell and ("val" if IS_VALIDATION[cell] else "train") for cell in cells]

    def rotations(self) -> np.ndarray:
        quaternions = self._numbers(QUATERNION)
        angles = self._degrees(self._numbers(ANGLES))
        has_quaternion = ~np.isnan(quaternions[:, 0])
        has_angles = ~np.isnan(angles[:, 0])
        lengths = np.linalg.norm(quaternions, axis=1)
        self._refuse(~has_quaternion & ~has_angles, "there is no rotation. Fill it in, or remove the row.")
        self._refuse(
            abs(lengths - 1) > LENGTH_TOLERANCE,
            "qx, qy, qz, qw is no unit quaternion. Check the decimal marks; for no turn, write 0, 0, 0, 1.",
        )
        self._refuse(abs(angles[:, 1]) > 90.1, "the elevation is not within -90 to 90 degrees. Count from the horizon.")
        seen_from = rotations_from_viewpoints(*np.nan_to_num(angles).T)
        rotations = np.where(has_quaternion[:, None], quaternions / lengths[:, None], seen_from)
        apart = (Rotation.from_quat(rotations) * Rotation.from_quat(seen_from).inv()).magnitude()
        self._refuse(
            has_angles & (apart > math.radians(2)),
            "the quaternion is not the rotation that azimuth and elevation give. Remove one set of columns.",
        )
        return rotations.astype(np.float32)

    def _refuse(self, wrong: np.ndarray, message: str) -> None:
        if wrong.any():
            raise self.error(int(wrong.argmax()), message)

    def _numbers(self, columns: tuple[str, ...]) -> np.ndarray:
        """(rows, columns), with NaN in the rows that leave all of these columns empty."""
        numbers = np.full((len(self.lines), len(columns)), np.nan)
        if not all(column in self.cells for column in columns):
            return numbers
        for row, cells in enumerate(zip(*(self.cells[column] for column in columns), strict=True)):
            for position, cell in enumerate(cells if any(cells) else ()):
                if (number := parse_number(cell)) is None:
                    raise self.error(row, f"{columns[position]} is {cell!r}. Write a plain number, such as -22.5.")
                numbers[row, position] = number
        return numbers

    def _degrees(self, angles: np.ndarray) -> np.ndarray:
        given = angles[~np.isnan(angles[:, 0])]
        if not given.size:
            return angles
        self._check_thousands()
        headings = [self.headings[column] for column in ANGLES]
        cells = self.cells["azimuth"] + self.cells["elevation"]
        small = (abs(given) <= [2 * math.pi + 0.01, math.pi / 2 + 0.01]).all() and (given % 1).any()
        if small and headings == list(ANGLES) and not any("°" in cell for cell in cells):
            raise CapsIEError(
                f"{self.name} has angles so small that they may be radians. "
                "Name the columns azimuth_rad and elevation_rad, or azimuth_deg and elevation_deg."
            )
        radians = ["rad" in heading for heading in headings]
        if any(radians) and any(heading in ANGLES for heading in headings):
            raise CapsIEError(f"{self.name} gives the unit of only one angle. End both headings with _rad or _deg.")
        return np.where(radians, np.degrees(angles), angles)

    def _check_thousands(self) -> None:
        """An azimuth of 1,080 is three turns or one degree, unless another number shows which the decimal mark is."""
        cells = self.cells["azimuth"] + self.cells["elevation"]
        for mark in "" if "rad" in self.headings["azimuth"] else ".,":
            marked = [(row, cell) for row, cell in enumerate(cells) if mark in cell]
            pattern = re.compile(rf"-?[1-9][{mark}][0-9]{{3}}")
            if marked and all(row < len(self.lines) and pattern.fullmatch(cell) for row, cell in marked):
                row, cell = marked[0]
                raise self.error(row, f"the {mark!r} in {cell} may mark thousands. Remove it, or add a decimal place.")


def _is_note(cells: list[str], file: str) -> bool:
    """A comment, a subtitle or a line of totals, none of which names a file."""
    if re.search(r"\.[A-Za-z][A-Za-z0-9]{1,3}$", file):
        return False
    first = next(cell for cell in cells if cell)
    return sum(map(bool, cells)) == 1 or first.startswith("#") or _heading(first) in ("total", "totals", "sum")
