"""The features that a head can read."""

from collections.abc import Collection

from torch import Tensor

from capsie_hub.layers.encoders.backbones import Features
from capsie_hub.model import CapsIE

INVARIANT = "invariant"  # the projector's invariant output, from capsules or an MLP


def read_features(model: CapsIE, batch: Tensor, wanted: Collection[str]) -> dict[str, Tensor]:
    """Those of the wanted features that the model has, from one pass of the encoder. All but the grids are (N, D)."""
    return features_from(model, model.features(batch, embed="embedding" in wanted), wanted)


def features_from(model: CapsIE, features: Features, wanted: Collection[str]) -> dict[str, Tensor]:
    """The same, from what the encoder has already given."""
    found = features._asdict() | model.projector.inner_features(*features, wanted)
    if "activations" in wanted or "poses" in wanted or INVARIANT in wanted:
        invariant, poses = model.head(features)
        if invariant is not None:
            found[INVARIANT] = invariant
        if model.config.has_capsules:
            found["activations"] = invariant
        if poses is not None:
            found["poses"] = poses.flatten(1)
    return {name: found[name] for name in wanted if name in found}
