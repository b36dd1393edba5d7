"""From images, or their encoding, to the features that a head reads."""

import math
from collections.abc import Collection, Iterable
from typing import TypeAlias, cast

import torch
from torch import Tensor
from tqdm import tqdm

from capsie_hub.errors import CapsIEError
from capsie_hub.layers.encoders.backbones import Features
from capsie_hub.layers.projector import CAPSULE_GRID
from capsie_hub.matching.features import ViewFeatures
from capsie_hub.matching.provenance import check_origin
from capsie_hub.matching.running import model_batches, run_batches
from capsie_hub.model import CapsIE, Encoding, Views

BATCH = 64
INVARIANT = "invariant"  # the projector's invariant output, from capsules or an MLP
PRIMARY_FEATURES = ("primary", CAPSULE_GRID)

Extracted: TypeAlias = Encoding | ViewFeatures
Side: TypeAlias = Iterable[Tensor] | Extracted  # one view of every example: batches of pixels, or their features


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


def read_sides(model: CapsIE, images: Views, second: Views | None, crop: bool | None, *, finder: CapsIE) -> list[Side]:
    def read(side: Views) -> Side:
        if not isinstance(side, Extracted):
            return (batch.pixels for batch in model_batches(finder, side, crop=bool(crop)))
        check_origin(side.embedding, model, crop, "probe")
        return side

    return [read(side) for side in (images, second) if side is not None]


def extract(
    model: CapsIE, feature: str, sides: Iterable[Side], labels: int | None = None, progress: bool = False
) -> Tensor:
    """(N, views, ...): the feature of each side's images."""

    def read(model: CapsIE, batch: Tensor) -> list[Tensor]:
        if not (found := read_features(model, batch, [feature])):
            raise _lacks("primary capsules" if feature in PRIMARY_FEATURES else feature)
        return [found[feature]]

    views = []
    for side in sides:
        if isinstance(side, Extracted):
            views.append(_from_encoding(model, feature, side))
        else:
            batches = math.ceil((labels or 0) / BATCH)
            shown = tqdm(side, "Encoding", batches, leave=False, unit="batch", disable=None if progress else True)
            views.append(cast(Tensor, run_batches(model, shown, read)[0]))
        if len(views[-1]) != len(views[0]):
            raise CapsIEError(f"images holds {len(views[0])} images and second {len(views[-1])}. Pass equally many.")
        if labels not in (None, len(views[0])):
            raise CapsIEError(f"There are {len(views[0])} images and {labels} labels. Give one label for each image.")
    return torch.stack(views, dim=1)


def _from_encoding(model: CapsIE, feature: str, encoding: Extracted) -> Tensor:
    if feature in PRIMARY_FEATURES:
        raise CapsIEError("An encoding does not hold the primary capsules. Give the images, or use other features.")
    if (values := getattr(encoding, feature)) is None:
        raise _lacks(feature)
    values = torch.as_tensor(values).detach().to("cpu", torch.float32)
    widths = {"embedding": model.embedding_size, "activations": model.config.capsules}
    shape = (widths[feature],) if feature in widths else model.projector.pose_shape
    if values.shape[1:] != shape:
        raise CapsIEError(
            f"The encoding's {feature} has shape {tuple(values.shape)}, but this model gives {shape} for each image. "
            "Use the probe's own model to encode, and keep the batch axis."
        )
    if not values.isfinite().all():
        raise CapsIEError(f"The encoding's {feature} holds NaN or infinity. Encode the images again.")
    return values.flatten(1)


def _lacks(feature: str) -> CapsIEError:
    return CapsIEError(f"This model has no {feature}. Use features='embedding' with a linear or MLP head.")
