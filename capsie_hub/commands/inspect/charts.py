"""Bars of the capsules' activations, and the path of their poses."""

import math

import torch
from torch import Tensor

from capsie_hub.commands.inspect.canvas import ACCENT, INK, PANEL, PLAIN, RULE, Canvas, Point
from capsie_hub.commands.inspect.tiles import principal_components
from capsie_hub.commands.inspect.views import Views

HIGHLIGHTED = 3  # as in figure 6 of the paper
LABEL_ROOM = 17
LABEL_WIDTH = 26
THUMBNAIL = 46
STILL = 1e-4  # of the poses' length: a path shorter than this is rounding


def draw_bars(canvas: Canvas, at: Point, width: float, height: float, values: Tensor, most: float) -> None:
    """A bar for each capsule, on a scale from 0 to `most`. The highest are coloured, and have their number above."""
    step = width / len(values)
    floor = at[1] + height
    highest = values.argsort(descending=True, stable=True)[:HIGHLIGHTED].tolist()
    label_x = -math.inf
    for number, value in enumerate(values.tolist()):
        x, bar = at[0] + (number + 0.5) * step, (height - LABEL_ROOM) * value / most
        canvas.box((x - 0.38 * step, floor - bar), 0.76 * step, bar, ACCENT if number in highest else PLAIN)
        if number in highest:
            label_x = max(x, label_x + LABEL_WIDTH)
            label_y = floor - (height - LABEL_ROOM) * float(values.max()) / most - 5
            canvas.text((label_x, label_y), str(number), 11, ACCENT, "md")
            canvas.line([(label_x, label_y), (x, floor - bar)], ACCENT, 0.5)
    canvas.line([(at[0], floor), (at[0] + width, floor)], RULE)


def draw_numbers(canvas: Canvas, at: Point, width: float, capsules: int) -> None:
    """The axis below `draw_bars`."""
    for number in range(0, capsules, 2 ** max(0, math.ceil(math.log2(30 * capsules / width)))):
        canvas.text((at[0] + (number + 0.5) * width / capsules, at[1] + 3), str(number), 10, anchor="ma")


def pose_path(poses: Tensor) -> tuple[Tensor, float]:
    """(N, 2): the poses along their first two principal components; and the share of the variance that those hold."""
    centred = poses - poses.mean(0)
    if centred.norm() <= STILL * poses.norm():
        return torch.zeros(len(poses), 2), 1.0
    path = principal_components(poses, 2, poses)
    return path, float(path.square().sum() / centred.square().sum())


def draw_path(canvas: Canvas, at: Point, size: Point, path: Tensor, views: Views, shown: list[int]) -> None:
    """Both axes have one scale. The views that are `shown` are marked by their picture and number."""
    canvas.box(at, *size, PANEL)
    low, high = path.aminmax(dim=0)
    scale = ((torch.tensor(size) - 1.7 * THUMBNAIL) / (high - low).clamp_min(1e-12)).min()
    placed = torch.tensor(at) + torch.tensor(size) / 2 + scale * (path - (low + high) / 2)
    points = [(x, y) for x, y in placed.tolist()]
    canvas.line(points, PLAIN, 2)
    for point in points:
        canvas.dot(point, 3.5, INK)
    for view in shown:
        left, top = (value - THUMBNAIL / 2 for value in points[view])
        canvas.box((left - 1.5, top - 1.5), THUMBNAIL + 2.5, THUMBNAIL + 2.5, INK)
        canvas.picture((left, top), THUMBNAIL, THUMBNAIL, views.pictures[view].numpy())
    for view in shown:  # last, so that no picture hides a number
        left, top = (value - THUMBNAIL / 2 for value in points[view])
        canvas.dot((left, top), 10, INK)
        canvas.text((left, top), str(view + 1), 10, "white", "mm")
