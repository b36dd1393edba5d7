"""The features that a head can read."""

from collections.abc import Collection

from torch import Tensor

from capsie_hub.layers.encoders.backbones import Features
from capsie_hub.layers.projectors import MLPProjector
from capsie_hub.model import CapsIE

CAPSULE_GRID = "capsule-grid"  # (N, positions * types, 1 + pose values): each primary capsule's activation and pose
CELLS = "cells"  # (N, cells, values): what a pair stage reads
INVARIANT = "invariant"  # the projector's invariant output, from capsules or an MLP
HIDDEN = ("invariant-hidden", "equivariant-hidden")  # the first layers of the baselines' MLPs


def read_features(model: CapsIE, batch: Tensor, wanted: Collection[str]) -> dict[str, Tensor]:
    """Those of the wanted features that the model has, from one pass of the encoder. All but the grids are (N, D)."""
    return features_from(model, model.features(batch, embed="embedding" in wanted), wanted)


def features_from(model: CapsIE, features: Features, wanted: Collection[str]) -> dict[str, Tensor]:
    """The same, from what the encoder has already given."""
    found = features._asdict()  # maps and embedding
    if "activations" in wanted or "poses" in wanted or INVARIANT in wanted:
        invariant, poses = model.head(features)
        if invariant is not None:
            found[INVARIANT] = invariant
        if model.config.has_capsules:
            found["activations"] = invariant
        if poses is not None:
            found["poses"] = poses.flatten(1)
    if model.config.has_capsules and ("primary" in wanted or CAPSULE_GRID in wanted):
        found["primary"], found[CAPSULE_GRID] = model.projector.primary_features(features.maps)
    if model.config.pair_layers and CELLS in wanted:
        found[CELLS] = model.projector.parts(features.maps).packed()
    if isinstance(model.projector, MLPProjector) and any(name in wanted for name in HIDDEN):
        layers = zip(HIDDEN, model.projector.first_layers(*features), strict=True)
        found |= {name: values for name, values in layers if values is not None}
    return {name: found[name] for name in wanted if name in found}
