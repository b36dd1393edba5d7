"""The keys and labels of a gallery's entries."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from capsie_hub.errors import CapsIEError

Key = str | int | float | tuple["Key", ...]


def as_keys(keys: Iterable[Any], name: str = "keys") -> list[Key]:
    """Plain values, which come back from a saved gallery as they went in."""
    if not isinstance(keys, Iterable) or isinstance(keys, set | frozenset | bytes):
        raise CapsIEError(f"{name} is of type {type(keys).__name__}. Pass a list with one for each image.")
    plain: list[Key] = []
    for key in keys:
        key = key.tolist() if isinstance(key, np.generic | np.ndarray | Tensor) else key
        key = os.fspath(key) if isinstance(key, os.PathLike) else key
        if not isinstance(key, str | int | float | tuple | list):
            raise CapsIEError(f"{name} holds a {type(key).__name__}. Use strings, numbers, paths or tuples of those.")
        plain.append(tuple(as_keys(key, name)) if isinstance(key, tuple | list) else key)
    return plain


def one_for_each(keys: str | Iterable[Any], count: int, name: str) -> list[Key]:
    """One string stands for all."""
    plain: list[Key] = [keys] * count if isinstance(keys, str) else as_keys(keys, name)
    if len(plain) != count:
        raise CapsIEError(f"{name} holds {len(plain)} values for {count} images. Pass one for each.")
    return plain


def numbered(labels: Iterable[Key | None]) -> Tensor:
    """Equal labels get equal numbers, from 0."""
    numbers: dict[Key | None, int] = {}
    return torch.tensor([numbers.setdefault(label, len(numbers)) for label in labels])
