"""Targets that wrap round, such as a heading or the hour of the day."""

import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from capsie_hub.errors import CapsIEError
from capsie_hub.probe.labels import as_numbers
from capsie_hub.probe.targets import Numbers

LEAST_SPREAD = 1e-10  # of angles that differ only by rounding
ANGLE_NAMES = re.compile(r"angles?|az|azim|azimuth|bearing|heading|hue|lon|longitude|phi|roll|rotation|theta|yaw")
DEGREE_NAMES = re.compile(r"deg|degrees?|direction|orientation|°")
LEAST_EVEN_STEPS = 8  # with fewer, such as the four sides of an object, classes serve well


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
        if (shape := as_numbers(labels).shape[1:]) != self.shape:
            raise CapsIEError(f"Each label has shape {tuple(shape)}. This probe's have {self.shape}.")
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
        r2 = (1 - (1 - cosines).mean(0) / spreads)[spreads > LEAST_SPREAD].mean()
        return {"r2": r2.item(), "mean_absolute_error": cosines.acos().mean().item() * self.period / math.tau}

    def describe(self) -> dict[str, Any]:
        return {"label_shape": list(self.shape), "period": self.period, "signed": self.signed}

    def _on_circle(self, labels: list[Any]) -> list[list[float]]:
        radians = torch.tensor(labels, dtype=torch.float64).reshape(len(labels), -1) * (math.tau / self.period)
        return torch.cat([radians.cos(), radians.sin()], dim=1).round(decimals=7).tolist()  # so that 360 is 0

    def _radians(self, outputs: Tensor) -> Tensor:
        cosines, sines = self.points.decode(outputs).double().chunk(2, dim=1)
        return sines.atan2(cosines)
