"""Bars of the capsules' activations, and the path of their poses."""

import torch
from PIL import Image, ImageDraw
from torch import Tensor

from capsie_hub.commands.inspect.tiles import SIZE, Tile, principal_components
from capsie_hub.images.sheet import caption_font

SIDE = 4 * SIZE  # Pillow draws no smooth edges, so the sheet reduces a larger picture
PANEL = "#f3f5f7"
ACCENT = "#d9541e"
PLAIN = "#8296ad"
HIGHLIGHTED = 3  # as in figure 6 of the paper
STILL = 1e-4  # of the poses' length: a path shorter than this is rounding


def draw_bars(activations: Tensor, most: float) -> Tile:
    """A bar for each capsule, on a scale from 0 to `most`. The highest are coloured."""
    picture = Image.new("RGB", (SIDE, SIDE), PANEL)
    draw = ImageDraw.Draw(picture)
    step = SIDE / len(activations)
    highest = activations.argsort(descending=True, stable=True)[:HIGHLIGHTED].tolist()
    for number, value in enumerate(activations.tolist()):
        bar = (number + 0.1) * step, SIDE * (1 - 0.95 * value / most), (number + 0.9) * step, SIDE
        draw.rectangle(bar, ACCENT if number in highest else PLAIN)
    return Tile(picture, f"Activations, up to {activations.max():.1%}\nhighest: {', '.join(map(str, highest))}")


def pose_path(poses: Tensor) -> tuple[Tensor, float]:
    """(N, 2): the poses along their first two principal components; and the share of the variance that those hold."""
    centred = poses - poses.mean(0)
    if centred.norm() <= STILL * poses.norm():
        return torch.zeros(len(poses), 2), 1.0
    path = principal_components(poses, 2, poses)
    return path, float(path.square().sum() / centred.square().sum())


def draw_path(path: Tensor, share: float, marked: int) -> Tile:
    """Both axes have one scale. The view that is `marked` has its number."""
    picture = Image.new("RGB", (SIDE, SIDE), PANEL)
    draw = ImageDraw.Draw(picture)
    low, high = path.aminmax(dim=0)
    placed = SIDE * (0.5 + 0.85 * (path - (low + high) / 2) / (high - low).max().clamp_min(1e-12))
    points = [(x, y) for x, y in placed.tolist()]
    draw.line(points, PLAIN, 5, joint="curve")
    for x, y in points:
        draw.ellipse((x - 10, y - 10, x + 10, y + 10), PLAIN)
    x, y = points[marked]
    draw.ellipse((x - 48, y - 48, x + 48, y + 48), ACCENT)
    draw.text((x, y), str(marked + 1), "white", caption_font(46), "mm")
    return Tile(picture, f"Path of the poses\ntwo components, {share:.0%} of the variance")
