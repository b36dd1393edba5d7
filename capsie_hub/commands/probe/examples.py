"""Labelled images: a folder for each class, or a table; and which of them show one object."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from capsie_hub.commands.bulk import named_images, note
from capsie_hub.commands.probe.table import LabelTable
from capsie_hub.errors import CapsIEError
from capsie_hub.images.folders import SUFFIXES
from capsie_hub.probe.columns import Labels, Period
from capsie_hub.probe.labels import may_be_angles
from capsie_hub.store.spreadsheet import parse_number

SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test"}
SPLIT_BY_SEMICOLONS = re.compile(rb';[ "]*[^\s;,]?[0-9]+\.[0-9]{3}|[0-9]\.[0-9]{3}[ "]*;')  # a number beside one
MISSING_VALUE = re.compile(r"-|na|n/a|nan|null|#n/a|#[a-z/0]+[!?]")  # as pandas, R and spreadsheets write one
OBJECT_HEADINGS = ("object", "object_id", "object id", "instance", "group")
LEAST_FOLDERS = 4  # of a table's images. Fewer are more likely splits or batches than objects


class Examples(NamedTuple):
    """The labels and periods are as `Probe.fit` takes them. Only several columns have names."""

    files: list[Path]
    labels: Labels
    period: Period
    table: LabelTable | None


def read_examples(
    source: Path, names: Sequence[str], periods: Sequence[str], task: str | None, *, without: Path
) -> Examples:
    """`names` are those of a table's columns. `without` is a file that is no example, should it lie among them."""
    if not source.exists():
        raise FileNotFoundError(f"There is no folder or table at {source}. Check the path.")
    if source.is_dir() and names:
        raise CapsIEError(f"--label-column is for a table, and {source} is a folder. Leave it out, or give the table.")
    if source.suffix.lower() in SUFFIXES and source.is_file():
        raise CapsIEError(f"{source} is one image. Give a folder with a subfolder for each class, or a table.")
    spellings = {name.strip().casefold(): name for name in names}
    columns: list[Any] = [*spellings.values()] or [None]
    period_of: dict[Any, float] = {}
    for text in periods:
        name, is_named, number = text.rpartition("=")
        if (period := parse_number(number.strip())) is None or period <= 0:
            raise CapsIEError(f"--period is {text}. Give the length of a whole turn, as in 360 or azimuth=360.")
        if is_named and name.strip().casefold() not in spellings:
            raise CapsIEError(f"--period names the column {name!r}. Name it in --label-column too.")
        for column in [spellings[name.strip().casefold()]] if is_named else columns:
            if period_of.setdefault(column, period) != period:
                raise CapsIEError("--period gives one column two periods. Give each its own, as in azimuth=360.")

    table = None if source.is_dir() else LabelTable(source, list(spellings))
    files = table.files if table else _in_subfolders(source, without)
    labels = {}
    for column in columns:
        heading, texts = table.column(column) if table else ("", [file.relative_to(source).parts[0] for file in files])
        labels[column] = _as_labels(source, column, heading, texts, "regression" if column in period_of else task)
    if len(columns) > 1:
        return Examples(files, labels, period_of, table)
    return Examples(files, labels[columns[0]], period_of.get(columns[0]), table)


def _as_labels(source: Path, column: str | None, heading: str, texts: list[str], task: str | None) -> list[Any]:
    """The numbers to regress, or else the texts as classes."""
    numbers = [number for number in map(parse_number, texts) if number is not None]
    unit = " °" if any("°" in text for text in texts) else ""
    is_undecided = task is None and len(numbers) == len(texts)
    if is_undecided and not source.is_dir() and may_be_angles(heading + unit, numbers):
        raise CapsIEError(
            f"The labels {f'under {heading!r} ' if heading else ''}in {source} may be angles. If they wrap round, pass "
            f"--period {f'{column}=' if column else ''}360, or the length of a turn in their unit. "
            "Otherwise pass --task regression or --task classification."
        )
    has_fractions = not source.is_dir() and not all(number.is_integer() for number in numbers)
    subject = f"{len(texts)} images" + (f", in the column {column!r}" if column else "")
    if task == "regression" or (task is None and has_fractions):
        if others := [text for text in texts if parse_number(text) is None]:
            raise CapsIEError(
                f"The label {others[0]!r} in {source} is no number, so the labels cannot be regressed. "
                "Correct it, or pass --task classification."
            )
        _refuse_thousands(source, texts)
        note(f"Learning a number from {subject}.")
        return numbers
    advice = " For numbers, pass --task regression, or for angles --period 360." if is_undecided else ""
    note(f"Learning {len(set(texts))} classes from {subject}.{advice}")
    _warn_of_doubtful_classes(Counter(texts))
    return texts


def _refuse_thousands(source: Path, labels: list[str]) -> None:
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


def _in_subfolders(folder: Path, without: Path) -> list[Path]:
    """The class is the subfolder directly below `folder`, however deep in it the image lies."""
    files = [file for file in named_images(folder) if file.name != without.name or file.resolve() != without.resolve()]
    labels = {file: file.relative_to(folder).parts[0] for file in files if file.parent != folder}
    if not labels:
        raise CapsIEError(f"{folder} has no subfolders of images. Make one for each class, or give a table of labels.")
    if {label.casefold() for label in labels.values()} <= SPLIT_NAMES:
        raise CapsIEError(f"The subfolders of {folder} are splits, not classes. Give the one to train on.")
    if unlabelled := len(files) - len(labels):
        note(f"Warning: {unlabelled} images lie directly in {folder}, so they have no class and are left out.")
    return list(labels)


def read_groups(source: Path, examples: Examples, column: str | None, by_folder: bool | None) -> list[str] | None:
    """Each file's group as the flags say, or else as an `object` column or the folders show, where they do."""
    if column and by_folder:
        raise CapsIEError("--group-column and --group-by-folder both name the groups. Leave one out.")
    files, labels, _, table = examples
    folders = [str(file.parent) for file in files]
    if by_folder is not None and not column:
        return folders if by_folder else None
    if table is None:  # CLASS/OBJECT. An image directly in its class's folder is a group of its own
        if column:
            raise CapsIEError(f"--group-column is for a table, and {source} is a folder. Use --group-by-folder.")
        objects = [str(source.joinpath(*file.relative_to(source).parts[:2])) for file in files]
        return objects if _can_hold_out(objects, labels) else None
    for heading in [column] if column else [heading for heading in OBJECT_HEADINGS if heading in table.headings]:
        # Taking two objects for one costs little, whereas one object under two spellings would overstate the score.
        objects = [group.casefold() for group in table.column(heading, "group")[1]]
        if column or _can_hold_out(objects, labels):
            return objects
    return folders if len(set(folders)) >= LEAST_FOLDERS and _can_hold_out(folders, labels) else None


def _can_hold_out(groups: list[str], labels: Labels) -> bool:
    """Whether some group has several images, and some group can go without taking all of a class with it."""
    groups_of: dict[tuple[int, str | None], set[str]] = {}
    for number, column in enumerate(labels.values() if isinstance(labels, dict) else [labels]):
        for label, group in zip(column, groups, strict=True):
            groups_of.setdefault((number, label if isinstance(label, str) else None), set()).add(group)
    needed = {group for members in groups_of.values() if len(members) == 1 for group in members}
    return len(needed) < len(set(groups)) < len(groups)
