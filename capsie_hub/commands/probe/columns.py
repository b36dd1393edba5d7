"""The flags that choose a table's columns, and the columns of a probe's predictions."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from capsie_hub.commands.probe.examples import read_examples
from capsie_hub.errors import CapsIEError
from capsie_hub.probe.columns import Labels, Period
from capsie_hub.store.spreadsheet import parse_number


def read_columns(
    source: Path, names: Sequence[str], periods: Sequence[str], task: str | None, *, without: Path
) -> tuple[list[Path], Labels, Period]:
    """The images, with their labels and periods as `Probe.fit` takes them. Only several columns have names."""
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

    read = {
        column: read_examples(source, column, "regression" if column in period_of else task, without=without)
        for column in columns
    }
    files = list(read[columns[0]])
    if any(list(labels) != files for labels in read.values()):
        raise CapsIEError(f"The columns {', '.join(names)} of {source} are not in one table. Join them.")
    labels = {column: list(values.values()) for column, values in read.items()}
    return (files, labels, period_of) if len(columns) > 1 else (files, labels[columns[0]], period_of.get(columns[0]))


def predicted_columns(name: str, predicted: Any) -> dict[str, list[Any]]:
    """What `Probe.predict` returned, as a list for each heading."""
    if isinstance(predicted, dict):
        return {key: cells for item in predicted.items() for key, cells in predicted_columns(*item).items()}
    if not isinstance(predicted, Tensor):
        return {name: predicted}
    columns = [[float(f"{value:.7g}") for value in column] for column in predicted.reshape(len(predicted), -1).T]
    return {name if len(columns) == 1 else f"{name}_{place}": column for place, column in enumerate(columns)}
