"""A user's labels: telling classes from numbers and angles, and storing classes as JSON."""

import re
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from capsie_hub.errors import CapsIEError
from capsie_hub.rotations import as_quaternions

Task = Literal["classification", "regression"]

ANGLE_NAMES = re.compile(r"angles?|az|azim|azimuth|bearing|heading|hue|lon|longitude|phi|roll|rotation|theta|yaw")
DEGREE_NAMES = re.compile(r"deg|degrees?|direction|orientation|°")
LEAST_EVEN_STEPS = 8  # with fewer, such as the four sides of an object, classes serve well


def as_list(labels: Iterable[Any]) -> list[Any]:
    """Tensors and arrays become Python's numbers and lists, since a tensor hashes by identity."""
    if isinstance(labels, str | bytes | Mapping | set | frozenset) or not np.iterable(labels):
        raise CapsIEError(f"labels is of type {type(labels).__name__}. Give a list, with one label for each image.")
    return [_plain(label) for label in labels]


def _plain(label: Any) -> Any:
    if hasattr(label, "as_quat"):
        return as_quaternions(label, 1, name="labels")[0].tolist()
    is_number_or_text = isinstance(label, np.generic) and label.dtype.kind in "biufSU"
    return label.tolist() if is_number_or_text or isinstance(label, Tensor | np.ndarray) else label


def guess_task(labels: list[Any]) -> Task:
    """Numbers where any label is a float, a list, or a tuple of numbers with a float among them."""

    def is_measure(label: Any) -> bool:
        if isinstance(label, tuple):
            return any(map(is_measure, label)) and all(isinstance(part, int | float | np.number) for part in label)
        return isinstance(label, float | np.floating | list)

    return "regression" if any(map(is_measure, labels)) else "classification"


def may_be_angles(name: str, values: Iterable[float]) -> bool:
    """Whether a column's name says so, or its values go once round 360 in even steps."""
    words = re.findall(r"[^\W\d_]+|°", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    distinct = np.unique(np.fromiter(values, float))
    if any(map(ANGLE_NAMES.fullmatch, words)):
        return True
    if np.ptp(distinct) > 180 and any(map(DEGREE_NAMES.fullmatch, words)):
        return True
    steps = np.diff(distinct, append=distinct[0] + 360)
    steps = steps[steps != 0]  # both 0 and 360 may be there
    return len(steps) >= LEAST_EVEN_STEPS and steps.min() > 1 and bool(np.ptp(steps) <= 1)


def distinct_classes(labels: list[Any]) -> list[Hashable]:
    """In order of appearance, since labels of mixed types cannot be sorted."""
    try:
        classes = list(dict.fromkeys(labels))
    except TypeError as error:
        raise CapsIEError(f"labels holds an {error}, which cannot be a class. Use strings or tuples.") from None
    if any(isinstance(label, float) and np.isnan(label) for label in classes):
        raise CapsIEError("labels holds NaN, which is no class. Leave out the images that have no label.")
    return classes


def as_numbers(labels: list[Any], shape: tuple[int, ...] | None = None) -> Tensor:
    """(N,) or (N, D) float32. `shape` is that of one label, once a probe has fixed it."""
    try:
        numbers = torch.tensor(labels, dtype=torch.float32)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise CapsIEError(
            "labels must be numbers, or rows of equally many numbers. For classes, leave out the images whose label "
            "is missing, and pass task='classification' if some are floats."
        ) from None
    if numbers.ndim > 2 or numbers.shape[1:] == (0,):
        raise CapsIEError(f"labels has shape {tuple(numbers.shape)}. Give one number or one row for each image.")
    if not numbers.isfinite().all():
        raise CapsIEError("labels holds NaN or infinity. Leave out the images that have no label.")
    if shape not in (None, numbers.shape[1:]):
        raise CapsIEError(f"Each label has shape {tuple(numbers.shape[1:])}. This probe's have {shape}.")
    return numbers


def to_json(label: Any) -> Any:
    """Exact types only: a subclass, such as an enum or a named tuple, would not come back as what it was."""
    kind = type(label)
    if label is None or kind in (bool, int, float, str):
        return label
    if kind in (tuple, frozenset):
        return {kind.__name__: [to_json(_plain(part)) for part in label]}
    if kind is bytes:
        return {"bytes": label.hex()}
    if kind is type(Path()):
        return {"path": label.as_posix()}
    raise CapsIEError(
        f"The label {label!r} is of type {kind.__name__}, which cannot be saved without pickle. Use strings, numbers, "
        "None, bytes, paths, or tuples of those: set probe.classes to such a list, in the same order, and save again."
    )


def from_json(stored: Any) -> Hashable:
    """Raises ValueError for anything that `to_json` does not write."""
    match stored:
        case None | bool() | int() | float() | str():
            return stored
        case {"tuple": list(parts)}:
            return tuple(map(from_json, parts))
        case {"frozenset": list(parts)}:
            return frozenset(map(from_json, parts))
        case {"bytes": str(digits)}:
            return bytes.fromhex(digits)
        case {"path": str(text)}:
            return Path(text)
    raise ValueError(f"{stored!r} is no label")
