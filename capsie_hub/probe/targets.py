"""What a probe predicts: classes or numbers, each with its way to and from a head's outputs."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from capsie_hub.errors import CapsIEError
from capsie_hub.probe.heads import Standardize
from capsie_hub.probe.labels import as_numbers, distinct_classes, to_json

# A column counts in R^2 if its standard deviation is above these shares of the largest one, and of the largest value.
LEAST_SPREAD = 0.02
ROUNDING = 1e-6


class Classes(nn.Module):
    def __init__(self, classes: list[Hashable]) -> None:
        super().__init__()
        self.classes = classes
        self.outputs = len(classes)

    @classmethod
    def of(cls, labels: list[Any]) -> "Classes":
        if len(classes := distinct_classes(labels)) < 2:
            raise CapsIEError(f"Every label is {classes[0]!r}. Give images of at least two classes.")
        return cls(classes)

    def encode(self, labels: list[Any]) -> Tensor:
        """-1 for a class that the probe never saw."""
        numbers = dict.fromkeys(distinct_classes(labels), -1) | {label: n for n, label in enumerate(self.classes)}
        return torch.tensor([numbers[label] for label in labels])

    def decode(self, outputs: Tensor) -> list[Hashable]:
        return [self.classes[number] for number in outputs.argmax(1).tolist()]

    def score(self, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        commonest = targets[targets >= 0].bincount(minlength=1).max()
        return {"accuracy": top1(outputs, targets).mean().item(), "chance": commonest.item() / len(targets)}

    def describe(self) -> dict[str, Any]:
        return {"classes": [to_json(label) for label in self.classes]}


class Numbers(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape
        self.outputs = shape[0] if shape else 1
        self.standardize = Standardize(self.outputs)

    @classmethod
    def of(cls, labels: list[Any]) -> "Numbers":
        numbers = as_numbers(labels)
        targets = cls(tuple(numbers.shape[1:]))
        targets.standardize.adapt(numbers.reshape(len(numbers), -1), floor=0)
        return targets

    def encode(self, labels: list[Any]) -> Tensor:
        if (numbers := as_numbers(labels)).shape[1:] != self.shape:
            raise CapsIEError(f"Each label has shape {tuple(numbers.shape[1:])}. This probe's have {self.shape}.")
        return self.standardize(numbers.reshape(len(numbers), -1))

    def decode(self, outputs: Tensor) -> Tensor:
        return (outputs * self.standardize.scale + self.standardize.mean).reshape(-1, *self.shape)

    def score(self, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        error = (self.decode(outputs) - self.decode(targets)).abs().mean()
        return {"r2": r2(outputs, targets), "mean_absolute_error": error.item()}

    def describe(self) -> dict[str, Any]:
        return {"label_shape": list(self.shape)}


def top1(logits: Tensor, classes: Tensor) -> Tensor:
    """For each row, the chance of being right when ties fall at random. The class -1 is always missed."""
    best = logits == logits.amax(1, keepdim=True)
    right = classes.unsqueeze(1) == torch.arange(logits.shape[1])
    return (best & right).sum(1) / best.sum(1).clamp_min(1)


def r2(predictions: Tensor, targets: Tensor) -> float:
    """The mean over columns of each one's R^2, so no constant scores above 0. NaN if no column varies.

    The columns have one scale. Those that hardly vary are left out, since dividing by their rounding gives nonsense.
    """
    errors = (predictions - targets).double().square().mean(0)
    spreads = targets.double().var(0, correction=0)
    least = max(LEAST_SPREAD * spreads.max().sqrt().item(), ROUNDING * targets.abs().max().item())
    return (1 - errors / spreads)[spreads > least**2].mean().item()
