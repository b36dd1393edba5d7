"""The features that a head can read."""

from collections.abc import Collection

import torch
from torch import Tensor

from capsie_hub.layers.encoders.backbones import feature_map
from capsie_hub.model import CapsIE

CAPSULE_GRID = "capsule-grid"  # (N, positions * types, 1 + pose values): each primary capsule's activation and pose


def read_features(model: CapsIE, batch: Tensor, wanted: Collection[str]) -> dict[str, Tensor]:
    """Those of the wanted features that the model has, from one pass of the encoder. All but the grid are (N, D)."""
    maps = feature_map(model.encoder, batch)
    found = {"embedding": maps.mean((2, 3))}
    has_capsules = model.config.projector == "capsule"
    if "activations" in wanted or "poses" in wanted:
        activations, poses = model.projector(maps)
        if has_capsules:
            found["activations"] = activations
        if poses is not None:
            found["poses"] = poses.flatten(1)
    if has_capsules and ("primary" in wanted or CAPSULE_GRID in wanted):
        activations, poses = model.projector.primary(maps)
        found["primary"] = poses.reshape(len(poses), maps.shape[2] * maps.shape[3], -1).mean(1)
        found[CAPSULE_GRID] = torch.cat([activations.unsqueeze(2), poses], dim=2)
    return {name: found[name] for name in wanted if name in found}
