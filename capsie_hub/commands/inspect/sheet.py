"""The sheet: for a few views, tiles of their maps, their activations and the path of their poses."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn.functional import interpolate

from capsie_hub.commands.bulk import printable
from capsie_hub.images.batches import image_batches
from capsie_hub.images.cropping import FAINTEST
from capsie_hub.images.sheet import Cell, caption_font, contact_sheet
from capsie_hub.matching.features import ViewFeatures
from capsie_hub.matching.running import model_batches
from capsie_hub.model import CapsIE

SHOWN_VIEWS = 6  # the others are only points on the path of the poses
BATCH = 16
SIZE = 224
HEAT = [(10, 8, 40), (90, 20, 110), (190, 55, 85), (245, 140, 20), (252, 245, 160)]
NEAR_TO_FAR = [(250, 230, 60), (90, 200, 100), (35, 145, 140), (60, 80, 140), (65, 10, 90)]
MASK_COLOUR = (25, 70, 150)
OUTLIERS = 0.02  # the share of the object's places beyond each end of a range of colours
SIDE = 4 * SIZE  # Pillow draws no smooth edges, so the sheet reduces a larger picture
PANEL = "#f3f5f7"
ACCENT = "#d9541e"
PLAIN = "#8296ad"
HIGHLIGHTED = 3  # as in figure 6 of the paper
STILL = 1e-4  # of the poses' length: a path shorter than this is rounding


def draw_sheet(model: CapsIE, files: list[Path], capsules: int, *, crop: bool) -> tuple[Image.Image, dict[int, float]]:
    """The sheet, and the capsules whose maps it shows, with their shares of the routed weight."""
    shown = sorted({row * len(files) // SHOWN_VIEWS for row in range(SHOWN_VIEWS)})
    inputs = torch.cat([batch.pixels for batch in model_batches(model, files, batch_size=BATCH, crop=crop)])
    maps = model.capsule_maps(inputs[shown])
    views = model.extract(inputs, batch_size=BATCH, crop=False)
    sharper = image_batches([files[view] for view in shown], SIZE, model.config.resize)
    pictures = inputs[shown] if crop else torch.cat([batch.pixels for batch in sharper])

    shares = maps.sum((2, 3)).mean(0)  # not the activations, which need not depend on what the maps show
    busiest = shares.argsort(descending=True, stable=True)[:capsules].tolist()
    surfaces = draw_surfaces(views[shown], pictures)
    path, variance = pose_path(model.comparable(views.poses).flatten(1))
    rows: list[Sequence[Cell]] = []
    for row, view in enumerate(shown):
        picture: Cell = pictures[row].numpy(), f"{printable(files[view].name)}\n{printable(str(model.name))}"
        overview = [picture, *surfaces[row], draw_bars(views.activations[view], float(views.activations.max()))]
        routed = [draw_capsule(number, maps[row, number], pictures[row]) for number in busiest]
        rows += [overview, routed] if len(files) == 1 else [[*overview, draw_path(path, variance, view), *routed]]
    return contact_sheet(rows, size=SIZE), {number: float(shares[number]) for number in busiest}


def draw_surfaces(views: ViewFeatures, pictures: Tensor) -> list[list[Cell]]:
    """For each view: its mask, depth, normals and parts, if the model finds them. `pictures` are (N, S, S, 3) uint8."""
    masks, positions, normals, descriptors = views.masks, views.positions, views.normals, views.descriptors
    if masks is None or positions is None or normals is None or descriptors is None:
        return [[] for _ in pictures]
    # All the views share one range of colours, so that a part keeps its colour as the object turns.
    on_object = masks >= 0.5 * masks.max()
    parts = _principal_components(descriptors, 3, descriptors[on_object])
    layers = {
        "Mask\nwhere the object is": torch.tensor(MASK_COLOUR).float().expand_as(normals),
        "Depth\nyellow is near": _coloured(_stretched(positions[..., 2], on_object), NEAR_TO_FAR),
        "Normals\nblue is frontal": 127.5 * (1 + normals * torch.tensor([1, -1, -1])),
        "Parts\ncoloured by likeness": 255 * _stretched(parts, on_object),
    }
    rows = []
    for row, (mask, picture) in enumerate(zip(masks, pictures, strict=True)):
        opacity = _enlarged(mask.unsqueeze(2))
        background = (1 - opacity) * (205 + 0.19 * _grey(picture))
        tiles = [_tile(opacity * _enlarged(colours[row]) + background, caption) for caption, colours in layers.items()]
        if mask.max() < FAINTEST:  # the weights still sum to 1, so the maps then show noise
            tiles[0] = tiles[0][0], "Mask\nno object found"
        rows.append(tiles)
    return rows


def draw_capsule(number: int, weights: Tensor, picture: Tensor) -> Cell:
    """The (h, w) map is scaled to its own peak."""
    colours = _coloured(weights / weights.max().clamp_min(1e-12), HEAT)
    caption = f"Capsule {number}, yellow at its peak\n{weights.sum():.1%} of the routed weight"
    return _tile(0.3 * _grey(picture) + 0.8 * _enlarged(colours), caption)


def draw_bars(activations: Tensor, most: float) -> Cell:
    """A bar for each capsule, on a scale from 0 to `most`. The highest are coloured."""
    picture = Image.new("RGB", (SIDE, SIDE), PANEL)
    draw = ImageDraw.Draw(picture)
    step = SIDE / len(activations)
    highest = activations.argsort(descending=True, stable=True)[:HIGHLIGHTED].tolist()
    for number, value in enumerate(activations.tolist()):
        bar = (number + 0.1) * step, SIDE * (1 - 0.95 * value / most), (number + 0.9) * step, SIDE
        draw.rectangle(bar, ACCENT if number in highest else PLAIN)
    return picture, f"Activations, up to {activations.max():.1%}\nhighest: {', '.join(map(str, highest))}"


def pose_path(poses: Tensor) -> tuple[Tensor, float]:
    """(N, 2): the poses along their first two principal components; and the share of the variance that those hold."""
    centred = poses - poses.mean(0)
    if centred.norm() <= STILL * poses.norm():
        return torch.zeros(len(poses), 2), 1.0
    path = _principal_components(poses, 2, poses)
    return path, float(path.square().sum() / centred.square().sum())


def draw_path(path: Tensor, share: float, marked: int) -> Cell:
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
    return picture, f"Path of the poses\ntwo components, {share:.0%} of the variance"


def _coloured(values: Tensor, stops: list[tuple[int, int, int]]) -> Tensor:
    """Values from 0 to 1 as RGB from 0 to 255, on a new last axis."""
    levels = np.linspace(0, 1, len(stops))
    channels = [np.interp(values.numpy(), levels, part) for part in zip(*stops, strict=True)]
    return torch.from_numpy(np.stack(channels, -1))


def _principal_components(values: Tensor, count: int, fitted_to: Tensor) -> Tensor:
    """(..., D) to (..., count), along the directions in which the rows of `fitted_to` vary most."""
    centre = fitted_to.mean(0)
    axes = torch.linalg.svd(fitted_to - centre, full_matrices=False).Vh[:count]
    axes = axes * axes.gather(1, axes.abs().argmax(1, keepdim=True)).sign()  # the sign differs between libraries
    return torch.nn.functional.pad((values - centre) @ axes.T, (0, count - len(axes)))


def _stretched(values: Tensor, on_object: Tensor) -> Tensor:
    low, high = values[on_object].quantile(torch.tensor([OUTLIERS, 1 - OUTLIERS]), dim=0)
    return ((values - low) / (high - low).clamp_min(1e-6)).clamp(0, 1)


def _grey(picture: Tensor) -> Tensor:
    """With its contrast stretched, to show through the colours."""
    grey = _enlarged(picture.float(), "bicubic").mean(2, keepdim=True)
    return 255 * (grey - grey.min()) / (grey.max() - grey.min()).clamp_min(32)


def _enlarged(values: Tensor, mode: str = "nearest-exact") -> Tensor:
    """A place stays a square, since smoothing would show detail that the model does not have."""
    return interpolate(values.permute(2, 0, 1)[None], (SIZE, SIZE), mode=mode)[0].permute(1, 2, 0)


def _tile(pixels: Tensor, caption: str) -> Cell:
    return Image.fromarray(pixels.clamp(0, 255).round().byte().numpy()), caption
