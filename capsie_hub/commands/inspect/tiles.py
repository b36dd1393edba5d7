"""Maps as pictures. A place stays a square, since smoothing would show detail that the model does not have."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from capsie_hub.commands.inspect.views import Views
from capsie_hub.images.cropping import FAINTEST

SIZE = 224
HEAT = [(10, 8, 40), (90, 20, 110), (190, 55, 85), (245, 140, 20), (252, 245, 160)]
NEAR_TO_FAR = [(250, 230, 60), (90, 200, 100), (35, 145, 140), (60, 80, 140), (65, 10, 90)]
MASK_COLOUR = (25, 70, 150)
OUTLIERS = 0.02  # the share of the object's places beyond each end of a range of colours


class Tiles(NamedTuple):
    title: str
    captions: list[str]  # one for each view
    pixels: np.ndarray  # (views, SIZE, SIZE, 3) uint8


def draw_tiles(views: Views, shown: list[int], capsules: list[int]) -> list[Tiles]:
    """Each kind of tile for the views that are `shown`. A capsule's map is scaled to its own peak."""
    pictures = _enlarged(views.pictures[shown].float(), "bicubic")
    grey = pictures.mean(3, keepdim=True)
    grey = 255 * (grey - grey.min()) / (grey.max() - grey.min()).clamp_min(32)  # to show through the colours
    tiles = [Tiles("Picture", [views.names[view] for view in shown], _bytes(pictures))]
    if views.surfaces:
        tiles += _surface_tiles(grey, **{name: values[shown] for name, values in views.surfaces.items()})
        for row, mask in enumerate(views.surfaces["mask"][shown]):
            if mask.max() < FAINTEST:  # the weights still sum to 1, so the maps then show noise
                tiles[1].captions[row] = "no object found"
    for number in capsules:
        weights = views.maps[shown, number]
        weights = weights / weights.amax((1, 2), keepdim=True).clamp_min(1e-12)
        captions = [f"{share:.1%} of the weight" for share in views.routed[shown, number]]
        pixels = 0.3 * grey + 0.8 * _enlarged(coloured(weights, HEAT))
        tiles.append(Tiles(f"Capsule {number}", captions, _bytes(pixels)))
    return tiles


def coloured(values: Tensor, stops: list[tuple[int, int, int]]) -> Tensor:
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


def _surface_tiles(grey: Tensor, mask: Tensor, depth: Tensor, normals: Tensor, descriptors: Tensor) -> list[Tiles]:
    # All the views share one range of colours, so that a part keeps its colour as the object turns.
    on_object = mask[..., 0] >= 0.5 * mask.max()
    parts = principal_components(descriptors, 3, descriptors[on_object])
    layers = {
        ("Mask", "where the object is"): torch.tensor(MASK_COLOUR).float().expand_as(normals),
        ("Depth", "yellow is near"): coloured(_stretched(depth, on_object)[..., 0], NEAR_TO_FAR),
        ("Normals", "blue is frontal"): 127.5 * (1 + normals * torch.tensor([1, -1, -1])),
        ("Parts", "coloured by likeness"): 255 * _stretched(parts, on_object),
    }
    opacity = _enlarged(mask)
    background = (1 - opacity) * (205 + 0.19 * grey)
    return [
        Tiles(title, [""] * (len(mask) - 1) + [caption], _bytes(opacity * _enlarged(colours) + background))
        for (title, caption), colours in layers.items()
    ]


def _stretched(values: Tensor, on_object: Tensor) -> Tensor:
    low, high = values[on_object].quantile(torch.tensor([OUTLIERS, 1 - OUTLIERS]), dim=0)
    return ((values - low) / (high - low).clamp_min(1e-6)).clamp(0, 1)


def _enlarged(values: Tensor, mode: str = "nearest-exact") -> Tensor:
    return interpolate(values.permute(0, 3, 1, 2), (SIZE, SIZE), mode=mode).permute(0, 2, 3, 1)


def _bytes(pixels: Tensor) -> np.ndarray:
    return pixels.clamp(0, 255).round().byte().contiguous().numpy()
