"""What the model sees in views of the shape from all round."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from capsie_hub.errors import CapsIEError
from capsie_hub.pose.cameras.geometry import rigid, rolls
from capsie_hub.pose.target.network import Network
from capsie_hub.pose.target.shape import Rendering, Shape, sphere_directions

TEMPLATES = 72
TEMPLATE_DISTANCE = 10.0  # in the shape's radii
BATCH = 12
PARTS = 64  # kept of each template
ROLL_STEP = 2 * np.pi * (np.sqrt(2) - 1)  # from one template to the next, so that neighbouring views differ in roll


class Templates(NamedTuple):
    rotations: Tensor  # (T, 3, 3), from the shape to each template's window
    poses: Tensor  # (T, C, 4, 4)
    part_points: Tensor  # (T, PARTS, 3) on the shape
    descriptors: Tensor  # (T, PARTS, 48)
    token_points: Tensor  # (T, tokens, 3)
    tokens: Tensor  # (T, tokens, channels) float16
    cover: Tensor  # (T, tokens): the share of each token that shows the shape


def upright_views(count: int) -> np.ndarray:
    """(count, 3, 3) object-to-camera rotations from all over the sphere, each with the z axis up in the picture."""
    forward = -sphere_directions(count)
    right = np.cross(forward, [0, 0, 1])
    right /= np.linalg.norm(right, axis=1, keepdims=True)
    return np.stack([right, np.cross(forward, right), forward], axis=1)


def draw_template(shape: Shape, rotation: np.ndarray) -> Rendering:
    camera_from_shape = rigid(rotation, (0, 0, TEMPLATE_DISTANCE))
    return shape.draw(camera_from_shape, shape.window(camera_from_shape))


def make_templates(network: Network, shape: Shape, count: int) -> Templates:
    views = rolls(ROLL_STEP * np.arange(count)) @ upright_views(count)
    each = [_templates(network, shape, views[start : start + BATCH]) for start in range(0, count, BATCH)]
    templates = Templates._make(torch.cat(field) for field in zip(*each, strict=True))
    if not templates.cover.any():
        raise CapsIEError("The mesh is empty: nothing of it can be seen. Check its faces and their transparency.")
    return templates


def _templates(network: Network, shape: Shape, views: np.ndarray) -> Templates:
    renderings = [draw_template(shape, view) for view in views]
    features = network.features(np.stack([render.picture(network.size) for render in renderings]))
    part_cover, part_points = map(np.stack, zip(*(render.cells(network.cells) for render in renderings), strict=True))
    cover, token_points = map(np.stack, zip(*(render.cells(network.side) for render in renderings), strict=True))
    kept = np.arange(len(views))[:, None], np.stack([spread_cells(shares, PARTS) for shares in part_cover])
    return Templates(
        torch.from_numpy(np.stack([render.window.turn for render in renderings]) @ views),
        features.poses,
        torch.from_numpy(part_points[kept]).float(),
        features.descriptors[kept],
        torch.from_numpy(token_points).float(),
        features.tokens.flatten(1, 2).half(),
        torch.from_numpy(cover),
    )


def spread_cells(cover: np.ndarray, count: int) -> np.ndarray:
    """`count` cells on the shape, with repeats if it has fewer."""
    cells = np.flatnonzero(cover >= 0.5 * cover.max())
    return cells[np.linspace(0, len(cells) - 1, count).round().astype(int)]
