"""A table with a column of image files, and columns of their labels or groups."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from capsie_hub.commands.bulk import note
from capsie_hub.errors import CapsIEError
from capsie_hub.images.folders import SUFFIXES
from capsie_hub.store.spreadsheet import locate, read_rows, refuse_large_description

LABEL_HEADINGS = ("label", "labels", "class", "category", "target")  # the earliest that a table has is taken
FILE_HEADINGS = ("file", "filename", "filepath", "path", "image")


class LabelTable:
    """`wanted` holds the labels' headings in lower case, if they are not the usual ones."""

    def __init__(self, path: Path, wanted: Sequence[str]) -> None:
        self.path = path
        refuse_large_description(str(path), path.stat().st_size)
        header_score = partial(_header_score, path.parent, tuple(wanted) or LABEL_HEADINGS)
        self._rows = rows = read_rows(path.read_bytes(), str(path), header_score)
        self._header = rows.pop(0)[1] if rows and header_score(rows[0][1]) >= 2 else []
        self.headings = [cell.casefold() for cell in self._header]
        if rows and not self._header and rows[0][0] > 2:
            note(f"Warning: {path} is read from line {rows[0][0]}, since the lines above it name no image.")
        # The first row with an image's suffix decides, or else the first that names any file.
        tests = (_is_image, partial(_is_file, path.parent))
        found = ([place for place, cell in enumerate(cells) if fits(cell)] for fits in tests for _, cells in rows)
        if len(places := next(filter(None, found), [])) != 1:
            raise CapsIEError(f"{path} needs exactly one column of image files, such as cups/1.jpg, and one of labels.")
        (self._file_place,) = places
        self.files = self._files()

    def column(self, name: str | None, role: str = "label") -> tuple[str, list[str]]:
        """Its heading, if it has one, and each image's cell. It holds labels or groups, as `role` says."""
        choices = LABEL_HEADINGS if name is None else (name.strip().casefold(),)
        if heading := next((heading for heading in choices if heading in self.headings), None):
            if (place := self.headings.index(heading)) == self._file_place:
                raise CapsIEError(f"The column {heading!r} of {self.path} holds the files. Change --{role}-column.")
            if self.headings.count(heading) > 1:
                raise CapsIEError(f"{self.path} has several columns headed {heading!r}. Rename all but one.")
        elif name is not None:
            raise CapsIEError(f"{self.path} has no column headed {name!r}. Check --{role}-column.")
        else:
            others = {place for _, cells in self._rows for place, cell in enumerate(cells) if cell} - {self._file_place}
            if len(others) != 1:
                raise CapsIEError(
                    f"{self.path} has {len(others)} columns beside the files. Head one 'label', or use --label-column."
                )
            (place,) = others
        cells = self._filled(place, role if name is None else f"{role} under {name!r}")
        return self._header[place] if self._header else "", cells

    def _filled(self, place: int, content: str) -> list[str]:
        if lines := [line for line, cells in self._rows if not any(cells[place : place + 1])]:
            raise CapsIEError(f"{self.path}, line {lines[0]} has no {content}. Fill it in, or delete the row.")
        return [cells[place] for _, cells in self._rows]

    def _files(self) -> list[Path]:
        files: dict[Path, None] = {}
        for (line, cells), name in zip(self._rows, self._filled(self._file_place, "file"), strict=True):
            where = f"{self.path}, line {line}"
            if self._header and any(cells[len(self._header) :]):
                raise CapsIEError(f"{where} has more cells than headings. Put a cell with a comma in quotation marks.")
            if not (file := locate(self.path.parent, name.replace("\\", "/"))).is_file():
                raise CapsIEError(f"{where}: there is no file {file}. Give its path from the table's folder.")
            if file in files:
                raise CapsIEError(f"{where} lists {name} a second time. Keep one row for each image.")
            files[file] = None
        return list(files)


def _header_score(folder: Path, headings: tuple[str, ...], cells: list[str]) -> int:
    """The labels' heading counts for more than the files'. A table without either starts at its first image."""
    if len(cells) < 2:
        return 0
    if image := next(filter(_is_image, cells), None):
        is_badly_split = any(delimiter in image for delimiter in ";\t|") and not (folder / image).exists()
        return 0 if is_badly_split else 1
    known = [cell for cell in cells if cell.casefold() in headings + FILE_HEADINGS]
    if any(_is_file(folder, cell) for cell in cells if cell not in known):
        return 1
    return 3 if any(cell.casefold() in headings for cell in known) else 2 * bool(known)


def _is_file(folder: Path, cell: str) -> bool:
    return os.path.isfile(folder / cell.replace("\\", "/"))  # noqa: PTH113 (Path raises for a cell of prose)


def _is_image(cell: str) -> bool:
    return Path(cell).suffix.lower() in SUFFIXES
