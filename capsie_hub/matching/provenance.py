"""Telling whether an embedding came from a model, so that two models' outputs are not compared by mistake."""

from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

SAMPLED_VALUES = 64
TOLERANCE = 0.05  # of their length: more than rounding to int8 or bf16 changes them

# Beside the tensors and not on them, so that outputs stay plain tensors. A copy has no known origin.
_origins = WeakIdKeyDictionary()


def note_origin(embedding: Tensor, model: nn.Module) -> None:
    _origins[embedding] = _sampled_weights(model)


def inherit_origin(part: Tensor, whole: Tensor) -> None:
    if whole in _origins:
        _origins[part] = _origins[whole]


def is_from_another(embedding: Tensor, model: nn.Module) -> bool:
    """False also where the origin is unknown."""
    if (theirs := _origins.get(embedding)) is None:
        return False
    ours = _sampled_weights(model)
    if [len(values) for values in theirs] != [len(values) for values in ours]:
        return True
    pairs = ((a.cpu(), b.cpu()) for a, b in zip(theirs, ours, strict=True))
    return any((a - b).norm() > TOLERANCE * b.norm() for a, b in pairs)


def _sampled_weights(model: nn.Module) -> list[Tensor]:
    """A few values of the last weight matrices of the encoder and the projector, which is quick on every call."""
    last = (weight for part in ("encoder", "projector") for weight in islice(_matrices(model.get_submodule(part)), 2))
    return [weight.detach()[0].flatten()[:SAMPLED_VALUES].to(torch.float32, copy=True) for weight in last]


def _matrices(module: nn.Module) -> Iterator[Tensor]:
    """From the last layer backwards."""
    for child in reversed(list(module.children())):
        yield from _matrices(child)
    yield from (weight for weight in module.parameters(recurse=False) if weight.ndim > 1)
