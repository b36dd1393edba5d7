"""What a views.csv says: which object each file shows, and from where."""

import math
import posixpath
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from capsie_hub.errors import CapsIEError
from capsie_hub.rotations import angle_between
from capsie_hub.store.spreadsheet import WORKBOOK_SUFFIXES, parse_number, read_rows
from capsie_hub.viewpoints.angles import from_viewpoints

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
    "role": ("role",),
    **{name: (name,) for name in QUATERNION},
    **{name: tuple(name + unit for unit in ("", "deg", "degrees", "rad", "radians")) for name in ANGLES},
}
IS_VALIDATION = {"train": False, "training": False, "val": True, "valid": True, "validation": True, "test": True}
NO_VALUE = ("", "-", "na", "n/a", "#n/a", "nan", "null", "none")
LENGTH_TOLERANCE = 0.02  # admits quaternions typed with two decimals


def find_table(source: Path) -> Path | None:
    if not source.is_dir():
        return source if source.suffix.lower() in (".csv", ".tsv", *WORKBOOK_SUFFIXES) else None
    present = {path.name.lower(): path for path in sorted(source.iterdir(), reverse=True)}
    return next((present[name] for name in TABLE_NAMES if name in present), None)


def _heading(cell: str) -> str:
    return re.sub(r"[\W_]+", "", cell.casefold().replace("°", "deg"))


def _known_headings(cells: list[str]) -> int:
    headings = set(map(_heading, cells))
    return sum(not headings.isdisjoint(names) for names in HEADINGS.values())


def _viewpoint_rotations(azimuth: np.ndarray, elevation: np.ndarray) -> np.ndarray:
    return from_viewpoints(torch.from_numpy(azimuth), torch.from_numpy(elevation)).numpy()


class NoRotations(CapsIEError):
    """The table has no column for a rotation, so it may be about something else."""


class ViewsTable:
    """The known columns of a table, with messages that name a line. `required` are the columns beside the rotation."""

    def __init__(self, content: bytes, name: str, required: Sequence[str] = ("file",)) -> None:
        self.name = name
        header, *rows = read_rows(content, name, _known_headings) or [(1, [])]
        headings = [_heading(cell) for cell in header[1]]
        self.headings = {
            column: found[0] for column, names in HEADINGS.items() if (found := [n for n in names if n in headings])
        }
        self._check_header(headings, required)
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
        self._refuse(
            [any(cells[width:]) for _, cells in rows],
            f"there are more cells than the header's {width}. If numbers have decimal commas, or a name holds "
            "the delimiter, put them in quotes or separate the cells with semicolons.",
        )
        self.cells = {
            column: [cells[headings.index(heading)] for _, cells in rows] for column, heading in self.headings.items()
        }

    def _check_header(self, headings: list[str], required: Sequence[str]) -> None:
        nearest = max((QUATERNION, ANGLES), key=lambda form: sum(c in self.headings for c in form) / len(form))
        if lacking := [column for column in (*required, *nearest) if column not in self.headings]:
            raise (NoRotations if set(nearest) <= set(lacking) else CapsIEError)(
                f"{self.name} has no column {', '.join(lacking)}. Its header must name {', '.join(required)}, and "
                "either qx, qy, qz, qw or azimuth, elevation."
            )
        for heading in self.headings.values():
            if headings.count(heading) > 1:
                raise CapsIEError(f"{self.name} has two columns named {heading}. Remove or rename one.")

    def error(self, row: int, message: str) -> CapsIEError:
        return CapsIEError(f"{self.name}, line {self.lines[row]}: {message}")

    def files(self) -> list[str]:
        """Each row's path, from the table's folder."""
        files = [posixpath.normpath(cell.replace("\\", "/")) for cell in self.filled("file")]
        first_row: dict[str, int] = {}
        for row, file in enumerate(files):
            if first_row.setdefault(file, row) != row:
                raise self.error(row, f"{file} is also on line {self.lines[first_row[file]]}. Keep one of the two.")
        return files

    def objects(self) -> list[str] | None:
        return self.one_spelling("object", self.filled("object")) if "object" in self.cells else None

    def filled(self, column: str) -> list[str]:
        self._refuse([not cell for cell in self.cells[column]], f"{column} is empty. Fill it in, or remove the row.")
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

    def rotations(self, convert: Callable[[np.ndarray, np.ndarray], np.ndarray] = _viewpoint_rotations) -> np.ndarray:
        """(rows, 4) xyzw, object to camera. `convert` turns azimuths and elevations into those."""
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
        seen_from = convert(*np.nan_to_num(angles).T)
        rotations = np.where(has_quaternion[:, None], quaternions / lengths[:, None], seen_from)
        apart = angle_between(torch.tensor(rotations), torch.tensor(seen_from)).numpy()
        self._refuse(
            has_angles & (apart > 2),
            "the quaternion is not the rotation that azimuth and elevation give. Remove one set of columns.",
        )
        return rotations.astype(np.float32)

    def _refuse(self, wrong: np.ndarray | list[bool], message: str) -> None:
        if np.any(wrong):
            raise self.error(int(np.argmax(wrong)), message)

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
        headings = [self.headings[column] for column in ANGLES]
        cells = self.cells["azimuth"] + self.cells["elevation"]
        # An azimuth of 1,080 is three turns or one degree, unless another number shows which the decimal mark is.
        for mark in "" if "rad" in headings[0] else ".,":
            marked = [(row, cell) for row, cell in enumerate(cells) if mark in cell]
            pattern = re.compile(rf"-?[1-9][{mark}][0-9]{{3}}")
            if marked and all(row < len(self.lines) and pattern.fullmatch(cell) for row, cell in marked):
                row, cell = marked[0]
                raise self.error(row, f"the {mark!r} in {cell} may mark thousands. Remove it, or add a decimal place.")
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


def _is_note(cells: list[str], file: str) -> bool:
    """A comment, a subtitle or a line of totals, none of which names a file."""
    if re.search(r"\.[A-Za-z][A-Za-z0-9]{1,3}$", file):
        return False
    first = next(cell for cell in cells if cell)
    return sum(map(bool, cells)) == 1 or first.startswith("#") or _heading(first) in ("total", "totals", "sum")
