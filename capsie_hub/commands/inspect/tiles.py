"""Maps as pictures. A place stays a square, since smoothing would show detail that the model does not have."""

from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from capsie_hub.images.cropping import FAINTEST
from capsie_hub.matching.features import ViewFeatures

SIZE = 224
HEAT = [(10, 8, 40), (90, 20, 110), (190, 55, 85), (245, 140, 20), (252, 245, 160)]
NEAR_TO_FAR = [(250, 230, 60), (90, 200, 100), (35, 145, 140), (60, 80, 140), (65, 10, 90)]
MASK_COLOUR = (25, 70, 150)
OUTLIERS = 0.02  # the share of the object's places beyond each end of a range of colours


class Tile(NamedTuple):
    picture: Image.Image
    caption: str


def draw_surfaces(views: ViewFeatures, pictures: Tensor) -> list[list[Tile]]:
    """For each view: its mask, depth, normals and parts, if the model finds them. `pictures` are (N, S, S, 3) uint8."""
    masks, positions, normals, descriptors = views.masks, views.positions, views.normals, views.descriptors
    if masks is None or positions is None or normals is None or descriptors is None:
        return [[] for _ in pictures]
    # All the views share one range of colours, so that a part keeps its colour as the object turns.
    on_object = masks >= 0.5 * masks.max()
    parts = principal_components(descriptors, 3, descriptors[on_object])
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
            tiles[0] = tiles[0]._replace(caption="Mask\nno object found")
        rows.append(tiles)
    return rows


def draw_capsule(number: int, weights: Tensor, picture: Tensor) -> Tile:
    """The (h, w) map is scaled to its own peak."""
    colours = _coloured(weights / weights.max().clamp_min(1e-12), HEAT)
    caption = f"Capsule {number}, yellow at its peak\n{weights.sum():.1%} of the routed weight"
    return _tile(0.3 * _grey(picture) + 0.8 * _enlarged(colours), caption)


def _coloured(values: Tensor, stops: list[tuple[int, int, int]]) -> Tensor:
    """Values from 0 to 1 as RGB from 0 to 255, on a new last axis."""
    levels = np.linspace(0, 1, len(stops))
    return torch.from_numpy(
        np.stack([np.interp(values.numpy(), levels, part) for part in zip(*stops, strict=True)], -1)
    )


def principal_components(values: Tensor, count: int, fitted_to: Tensor) -> Tensor:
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
    return interpolate(values.permute(2, 0, 1)[None], (SIZE, SIZE), mode=mode)[0].permute(1, 2, 0)


def _tile(pixels: Tensor, caption: str) -> Tile:
    return Tile(Image.fromarray(pixels.clamp(0, 255).round().byte().numpy()), caption)
