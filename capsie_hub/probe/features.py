"""The features that a head can read."""

from collections.abc import Collection

from torch import Tensor

from capsie_hub.model import CapsIE

CAPSULE_GRID = "capsule-grid"  # (N, positions * types, 1 + pose values): each primary capsule's activation and pose
CELLS = "cells"  # (N, cells, values): what a pair stage reads


def read_features(model: CapsIE, batch: Tensor, wanted: Collection[str]) -> dict[str, Tensor]:
    """Those of the wanted features that the model has, from one pass of the encoder. All but the grids are (N, D)."""
    features = model.features(batch, embed="embedding" in wanted)
    found = {"embedding": features.embedding}
    if "activations" in wanted or "poses" in wanted:
        activations, poses = model.head(features)
        if model.config.has_capsules:
            found["activations"] = activations
        if poses is not None:
            found["poses"] = poses.flatten(1)
    if model.config.has_capsules and ("primary" in wanted or CAPSULE_GRID in wanted):
        found["primary"], found[CAPSULE_GRID] = model.projector.primary_features(features.maps)
    if model.config.pair_layers and CELLS in wanted:
        found[CELLS] = model.projector.parts(features.maps).packed()
    return {name: found[name] for name in wanted if name in found}
