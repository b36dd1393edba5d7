"""Several named targets for one head, and choosing the kind of target that labels call for."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias, cast

import torch
from torch import Tensor, nn

from capsie_hub.errors import CapsIEError
from capsie_hub.probe.labels import Task, as_list, from_json, guess_task, may_be_angles
from capsie_hub.probe.targets import Angles, Classes, Numbers
from capsie_hub.probe.training import standard_loss

Labels: TypeAlias = list[Any] | dict[str, list[Any]]
Period: TypeAlias = float | Mapping[str, float] | None
Column: TypeAlias = Classes | Numbers | Angles


class Columns(nn.Module):
    """Each column has its own part of the head's outputs. In the targets, a class is one float: its number."""

    def __init__(self, columns: dict[str, Column]) -> None:
        super().__init__()
        self.columns = columns
        self.kinds = nn.ModuleList(columns.values())  # by place, since a module's name cannot hold a full stop
        self.outputs = sum(kind.outputs for kind in columns.values())

    def encode(self, labels: dict[str, list[Any]]) -> Tensor:
        parts = []
        for name, kind in self.columns.items():
            with _in_column(name):
                parts.append(kind.encode(labels[name]).reshape(len(labels[name]), -1).float())
        return torch.cat(parts, dim=1)

    def decode(self, outputs: Tensor) -> dict[str, Any]:
        return {name: self.columns[name].decode(part) for name, part in self._outputs(outputs).items()}

    def score(self, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        predicted, true = self._outputs(outputs), self.targets(targets)
        return {
            f"{name}/{measure}": value
            for name, kind in self.columns.items()
            for measure, value in kind.score(predicted[name], true[name]).items()
        }

    def loss(self, outputs: Tensor, targets: Tensor, progress: float) -> Tensor:
        """A sum, so that each column of a linear head learns what it would alone."""
        predicted, true = self._outputs(outputs), self.targets(targets)
        return torch.stack([standard_loss(predicted[name], true[name], progress) for name in self.columns]).sum()

    def describe(self) -> dict[str, Any]:
        return {"columns": [{"name": name, **kind.describe()} for name, kind in self.columns.items()]}

    def targets(self, joined: Tensor) -> dict[str, Tensor]:
        """Each column's targets as it encoded them."""
        parts = joined.split([1 if isinstance(kind, Classes) else kind.outputs for kind in self.columns.values()], 1)
        return {
            name: part[:, 0].long() if isinstance(kind, Classes) else part
            for (name, kind), part in zip(self.columns.items(), parts, strict=True)
        }

    def _outputs(self, joined: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.columns, joined.split([kind.outputs for kind in self.columns.values()], 1), strict=True))


Targets: TypeAlias = Column | Columns


def read_labels(labels: Any) -> tuple[Labels, int]:
    """A list, or a list for each name of a mapping or a data frame; and the number of examples."""
    if not isinstance(labels, Mapping) and not hasattr(labels, "columns"):
        listed = as_list(labels)
        return listed, len(listed)
    columns = {}
    for name in labels if isinstance(labels, Mapping) else labels.columns:
        if not isinstance(name, str):
            raise CapsIEError(f"labels has the key {name!r}. Give a list, or a list for each column's name as text.")
        with _in_column(name):
            columns[name] = as_list(labels[name])
    counts = {name: len(values) for name, values in columns.items()}
    if len(set(counts.values())) > 1:
        raise CapsIEError(f"The columns of labels have the lengths {counts}. Give each one label for each image.")
    return columns, max(counts.values(), default=0)


def targets_for(labels: Labels, task: Task | None, period: Period, heading: str = "") -> Targets:
    if task == "classification" and period and (not isinstance(period, Mapping) or len(period) == len(labels)):
        raise CapsIEError("period is for angles, which are regressed. Leave out period or task.")
    if isinstance(labels, list):
        return _column_for(heading, labels, task, period)
    periods = period if isinstance(period, Mapping) else dict.fromkeys(labels, period)
    if unknown := [name for name in periods if name not in labels]:
        raise CapsIEError(f"period names {unknown[0]!r}, which is no column. Choose from: {', '.join(labels)}.")
    columns = {}
    for name, values in labels.items():
        with _in_column(name):
            columns[name] = _column_for(name, values, task, periods.get(name))
    return Columns(columns)


def encode_labels(kind: Targets, labels: Labels) -> Tensor:
    names = list(kind.columns) if isinstance(kind, Columns) else []
    if isinstance(labels, dict) != bool(names) or not all(name in labels for name in names):
        wanted = f"a mapping of the columns {', '.join(names)}" if names else "a list, with no named columns"
        raise CapsIEError(f"This probe takes labels as {wanted}, as for its fit.")
    return kind.encode(cast(Any, labels))


def stored_targets(stored: dict[str, Any]) -> Targets:
    """From what `describe` gave."""
    if "columns" in stored:
        return Columns({column["name"]: cast(Column, stored_targets(column)) for column in stored["columns"]})
    if "classes" in stored:
        return Classes([*map(from_json, stored["classes"])])
    shape = tuple(stored["label_shape"])
    return Angles(shape, stored["period"], stored["signed"]) if "period" in stored else Numbers(shape)


def _column_for(name: str, labels: list[Any], task: Task | None, period: Any) -> Column:
    if period is not None:
        return Angles.of(labels, period)
    if task is None and all(type(label) in (int, float) for label in labels) and may_be_angles(name, labels):
        raise CapsIEError(
            "The labels may be angles. If they wrap round, pass period=360, or the length of a turn in their unit; "
            "for one of several columns, period={name: 360}. Otherwise pass task='regression' or task='classification'."
        )
    return Classes.of(labels) if (task or guess_task(labels)) == "classification" else Numbers.of(labels)


@contextmanager
def _in_column(name: str) -> Iterator[None]:
    try:
        yield
    except CapsIEError as error:
        raise CapsIEError(f"In the column {name!r}: {error}") from None
