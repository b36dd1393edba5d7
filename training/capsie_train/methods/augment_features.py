"""An augmentation of features that makes a rendered object look more like a photographed one."""

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

MAX_STRENGTH = 1.5  # the most that an object takes on of a background's features
CENTRE_SPREAD = 0.86  # in half widths: a photograph's subject is usually near its middle


def augment_features(maps: Tensor, masks: Tensor, mean: Tensor) -> Tensor:
    """Adds to each object's features, in all its views, those by which some background differs from their `mean`.

    Only the backgrounds are photographs, so the head would otherwise learn that whatever looks real is background.
    `maps` is (objects * views, channels, h, w), and `masks` is (objects, views, rows, columns) on any grid.
    """
    objects, views = masks.shape[:2]
    height, width = maps.shape[2:]
    tokens = maps.flatten(2).mT
    cover = adaptive_avg_pool2d(masks.to(maps.dtype), (height, width)).view(len(maps), -1)
    rows, columns = (torch.linspace(-1, 1, count, device=maps.device) / CENTRE_SPREAD for count in (height, width))
    weights = (cover < 0.01) * (-(rows[:, None].square() + columns.square()) / 2).exp().flatten() + 1e-6
    shares = (weights / weights.sum(1, keepdim=True)).to(maps.dtype)
    backgrounds = (shares.unsqueeze(1) @ tokens.detach()).squeeze(1) - mean
    strengths = backgrounds.float().square().sum(1).nan_to_num(0, 0)  # a step that is not finite is skipped later
    chosen = torch.multinomial(strengths + 1e-12, objects)  # plain ones would teach nothing
    offsets = MAX_STRENGTH * torch.rand(objects, 1, device=maps.device) * backgrounds[chosen]
    tokens = torch.addcmul(tokens, (3 * cover).clamp_max(1).unsqueeze(2), offsets.repeat_interleave(views, 0)[:, None])
    return tokens.mT.unflatten(2, (height, width))
