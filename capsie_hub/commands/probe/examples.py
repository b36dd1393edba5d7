"""Labelled images: a folder for each class, or a table of files and labels."""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path

from capsie_hub.commands.bulk import named_images, note
from capsie_hub.errors import CapsIEError
from capsie_hub.images.folders import SUFFIXES
from capsie_hub.probe.angles import may_be_angles
from capsie_hub.store.spreadsheet import Row, locate, parse_number, read_rows, refuse_large_description

LABEL_HEADINGS = ("label", "labels", "class", "category", "target")  # the earliest that a table has is taken
FILE_HEADINGS = ("file", "filename", "filepath", "path", "image")
SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test"}
SPLIT_BY_SEMICOLONS = re.compile(rb';[ "]*[^\s;,]?[0-9]+\.[0-9]{3}|[0-9]\.[0-9]{3}[ "]*;')  # a number beside one
MISSING_VALUE = re.compile(r"-|na|n/a|nan|null|#n/a|#[a-z/0]+[!?]")  # as pandas, R and spreadsheets write one


def read_examples(source: Path, column: str | None, task: str | None, *, without: Path) -> dict[Path, str | float]:
    """Each image's label. `without` is a file that is no example, should it lie among them."""
    if not source.exists():
        raise FileNotFoundError(f"There is no folder or table at {source}. Check the path.")
    if source.is_dir() and column is not None:
        raise CapsIEError(f"--label-column is for a table, and {source} is a folder. Leave it out, or give the table.")
    if source.suffix.lower() in SUFFIXES and source.is_file():
        raise CapsIEError(f"{source} is one image. Give a folder with a subfolder for each class, or a table.")
    heading, texts = ("", _from_folders(source, without)) if source.is_dir() else read_column(source, column)
    numbers = {file: number for file, text in texts.items() if (number := parse_number(text)) is not None}
    unit = " °" if any("°" in text for text in texts.values()) else ""
    is_undecided = task is None and len(numbers) == len(texts)
    if is_undecided and not source.is_dir() and may_be_angles(heading + unit, numbers.values()):
        raise CapsIEError(
            f"The labels {f'under {heading!r} ' if heading else ''}in {source} may be angles. If they wrap round, pass "
            f"--period {f'{column}=' if column else ''}360, or the length of a turn in their unit. "
            "Otherwise pass --task regression or --task classification."
        )
    has_fractions = not source.is_dir() and not all(number.is_integer() for number in numbers.values())
    subject = f"{len(texts)} images" + (f", in the column {column!r}" if column else "")
    if task == "regression" or (task is None and has_fractions):
        if others := [text for file, text in texts.items() if file not in numbers]:
            raise CapsIEError(
                f"The label {others[0]!r} in {source} is no number, so the labels cannot be regressed. "
                "Correct it, or pass --task classification."
            )
        _refuse_thousands(source, texts.values())
        note(f"Learning a number from {subject}.")
        return {**numbers}
    advice = " For numbers, pass --task regression, or for angles --period 360." if is_undecided else ""
    note(f"Learning {len(set(texts.values()))} classes from {subject}.{advice}")
    _warn_of_doubtful_classes(Counter(texts.values()))
    return {**texts}


def _refuse_thousands(source: Path, labels: Collection[str]) -> None:
    """Beside 950, 1,200 is more or far less, unless another label shows that its mark is the decimal one.

    A point in every label is a decimal point too, except beside semicolons, which go with decimal commas.
    """
    has_semicolons = source.is_file() and SPLIT_BY_SEMICOLONS.search(source.read_bytes().replace(b"\0", b""))
    for mark in ".,":
        marked = [label for label in labels if mark in label]
        pattern = re.compile(rf"\D?[1-9][0-9]{{0,2}}[{mark}][0-9]{{3}}")
        is_decimal_point = mark == "." and len(marked) == len(labels) and not has_semicolons
        if marked and not is_decimal_point and all(map(pattern.fullmatch, marked)):
            raise CapsIEError(
                f"The {mark!r} in the label {marked[0]} in {source} may mark thousands. "
                "Remove such marks, or add a decimal place."
            )


def _warn_of_doubtful_classes(counts: Counter[str]) -> None:
    spellings: dict[str, str] = {}
    for label in counts:
        if (other := spellings.setdefault(label.casefold(), label)) != label:
            note(f"Warning: the labels {other!r} and {label!r} differ only in case, and count as two classes.")
        if MISSING_VALUE.fullmatch(label.casefold()):
            note(f"Warning: the label {label!r} counts as a class. If it marks a missing value, remove those images.")
    if single := [label for label, count in counts.items() if count == 1]:
        note(f"Warning: {len(single)} of the classes have only one image, such as {single[0]!r}. Check the spelling.")


def _from_folders(folder: Path, without: Path) -> dict[Path, str]:
    """The class is the subfolder directly below `folder`, however deep in it the image lies."""
    files = [file for file in named_images(folder) if file.name != without.name or file.resolve() != without.resolve()]
    labels = {file: file.relative_to(folder).parts[0] for file in files if file.parent != folder}
    if not labels:
        raise CapsIEError(f"{folder} has no subfolders of images. Make one for each class, or give a table of labels.")
    if {label.casefold() for label in labels.values()} <= SPLIT_NAMES:
        raise CapsIEError(f"The subfolders of {folder} are splits, not classes. Give the one to train on.")
    if unlabelled := len(files) - len(labels):
        note(f"Warning: {unlabelled} images lie directly in {folder}, so they have no class and are left out.")
    return labels


class NoSuchColumn(CapsIEError):
    pass


def read_column(path: Path, column: str | None, role: str = "label") -> tuple[str, dict[Path, str]]:
    """The column's heading, if it has one, and each image's cell. It holds labels or groups, as `role` says."""
    headings = LABEL_HEADINGS if column is None else (column.strip().casefold(),)

    def header_score(cells: list[str]) -> int:
        """The labels' heading counts for more than the files'. A table without either starts at its first image."""
        if len(cells) < 2:
            return 0
        if image := next(filter(_is_image, cells), None):
            is_badly_split = any(delimiter in image for delimiter in ";\t|") and not (path.parent / image).exists()
            return 0 if is_badly_split else 1
        known = [cell for cell in cells if cell.casefold() in headings + FILE_HEADINGS]
        if any(_is_file(path.parent, cell) for cell in cells if cell not in known):
            return 1
        return 3 if any(cell.casefold() in headings for cell in known) else 2 * bool(known)

    refuse_large_description(str(path), path.stat().st_size)
    rows = read_rows(path.read_bytes(), str(path), header_score)
    header = rows.pop(0)[1] if rows and header_score(rows[0][1]) >= 2 else []
    if rows and not header and (first := rows[0][0]) > 2:
        note(f"Warning: {path} is read from line {first}, since the lines above it name no image.")
    file_column, label_column = _columns(path, [cell.casefold() for cell in header], rows, headings, column, role)
    labels: dict[Path, str] = {}
    for line, cells in rows:
        where = f"{path}, line {line}"
        if header and any(cells[len(header) :]):
            raise CapsIEError(f"{where} has more cells than headings. Put quotation marks around a cell with a comma.")
        name, label = (cells[place] if place < len(cells) else "" for place in (file_column, label_column))
        if not (name and label):
            lacking = role if column is None else f"{role} under {column!r}"
            raise CapsIEError(f"{where} has no {lacking if name else 'file'}. Fill it in, or delete the row.")
        file = locate(path.parent, name.replace("\\", "/"))
        if not file.is_file():
            raise CapsIEError(
                f"{where}: there is no file {file}. Give paths from the table's folder, or absolute ones."
            )
        if file in labels:
            raise CapsIEError(f"{where} lists {name} a second time. Keep one row for each image.")
        labels[file] = label
    return header[label_column] if header else "", labels


def _columns(
    path: Path, header: list[str], rows: list[Row], headings: tuple[str, ...], column: str | None, role: str
) -> tuple[int, int]:
    """The places of the files and of the labels."""
    images = _first_places(rows, _is_image) or _first_places(rows, lambda cell: _is_file(path.parent, cell))
    if len(images) != 1:
        raise CapsIEError(f"{path} needs exactly one column of image files, such as cups/1.jpg, and one of labels.")
    if heading := next((heading for heading in headings if heading in header), None):
        if header.index(heading) == images[0]:
            raise CapsIEError(f"The column {heading!r} of {path} holds the files. Name another in --{role}-column.")
        if header.count(heading) > 1:
            raise CapsIEError(f"{path} has several columns headed {heading!r}. Rename all but one.")
        return images[0], header.index(heading)
    if column is not None:
        raise NoSuchColumn(f"{path} has no column headed {column!r}. Check --{role}-column.")
    others = {place for _, cells in rows for place, cell in enumerate(cells) if cell} - set(images)
    if len(others) != 1:
        raise CapsIEError(
            f"{path} has {len(others)} columns beside the files. Head one 'label', or use --label-column."
        )
    return images[0], others.pop()


def _first_places(rows: list[Row], fits: Callable[[str], bool]) -> list[int]:
    """Of the cells that fit, in the first row that has any."""
    return next(filter(None, ([place for place, cell in enumerate(cells) if fits(cell)] for _, cells in rows)), [])


def _is_file(folder: Path, cell: str) -> bool:
    return os.path.isfile(folder / cell.replace("\\", "/"))  # noqa: PTH113 (Path raises for a cell of prose)


def _is_image(cell: str) -> bool:
    return Path(cell).suffix.lower() in SUFFIXES
