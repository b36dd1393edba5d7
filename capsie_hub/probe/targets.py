"""What a probe predicts: classes, numbers or angles, each with its way to and from a head's outputs."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from capsie_hub.errors import CapsIEError
from capsie_hub.probe.heads import Standardize
from capsie_hub.probe.labels import as_numbers, distinct_classes, to_json

# A column counts in R^2 if its standard deviation is above these shares of the largest one, and of the largest value.
LEAST_SPREAD = 0.02
ROUNDING = 1e-6
LEAST_ANGULAR_SPREAD = 1e-10  # of angles that differ only by rounding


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
        return self.standardize(as_numbers(labels, self.shape).reshape(len(labels), -1))

    def decode(self, outputs: Tensor) -> Tensor:
        return (outputs * self.standardize.scale + self.standardize.mean).reshape(-1, *self.shape)

    def score(self, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        error = (self.decode(outputs) - self.decode(targets)).abs().mean()
        return {"r2": r2(outputs, targets), "mean_absolute_error": error.item()}

    def describe(self) -> dict[str, Any]:
        return {"label_shape": list(self.shape)}


class Angles(nn.Module):
    """Learned as a cosine and a sine. Predictions run from 0 to `period` or, if `signed`, lie around 0."""

    def __init__(self, shape: tuple[int, ...], period: float, signed: bool) -> None:
        super().__init__()
        if isinstance(period, bool) or not isinstance(period, int | float | np.number) or not 0 < period < math.inf:
            raise CapsIEError(f"period is {period!r}. Give the length of a whole turn, such as 360 for degrees.")
        self.shape = shape
        self.period = float(period)
        self.signed = signed
        self.outputs = 2 * math.prod(shape)
        self.points = Numbers((self.outputs,))

    @classmethod
    def of(cls, labels: list[Any], period: float) -> "Angles":
        numbers = as_numbers(labels)
        targets = cls(tuple(numbers.shape[1:]), period, signed=bool((numbers < 0).any()))
        targets.points = Numbers.of(targets._on_circle(labels))
        return targets

    def encode(self, labels: list[Any]) -> Tensor:
        as_numbers(labels, self.shape)
        return self.points.encode(self._on_circle(labels))

    def decode(self, outputs: Tensor) -> Tensor:
        start = -self.period / 2 if self.signed else 0
        angles = ((self._radians(outputs) * self.period / math.tau - start) % self.period + start).float()
        return angles.where(angles < start + self.period, start).reshape(-1, *self.shape)  # rounding can reach the end

    def score(self, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        """Errors go the short way round. R^2 compares them with those of the best constant angle."""
        true = self._radians(targets)
        cosines = (self._radians(outputs) - true).cos()
        spreads = 1 - true.cos().mean(0).hypot(true.sin().mean(0))
        r2 = (1 - (1 - cosines).mean(0) / spreads)[spreads > LEAST_ANGULAR_SPREAD].mean()
        return {"r2": r2.item(), "mean_absolute_error": cosines.acos().mean().item() * self.period / math.tau}

    def describe(self) -> dict[str, Any]:
        return {"label_shape": list(self.shape), "period": self.period, "signed": self.signed}

    def _on_circle(self, labels: list[Any]) -> list[list[float]]:
        radians = torch.tensor(labels, dtype=torch.float64).reshape(len(labels), -1) * (math.tau / self.period)
        return torch.cat([radians.cos(), radians.sin()], dim=1).round(decimals=7).tolist()  # so that 360 is 0

    def _radians(self, outputs: Tensor) -> Tensor:
        cosines, sines = self.points.decode(outputs).double().chunk(2, dim=1)
        return sines.atan2(cosines)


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
