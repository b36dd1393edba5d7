"""The features of models that share a frozen encoder, which then runs once for all of them."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import torch

from capsie_hub import CapsIE, ModelConfig
from capsie_hub.layers.encoders import backbones
from capsie_hub.matching.running import in_eval_mode
from capsie_hub.probe.features import features_from
from capsie_train.data.views.view_set import ViewSet
from capsie_train.distributed import World
from capsie_train.evaluation.features.cache import cached_features
from capsie_train.evaluation.features.extraction import Features, stored_rows

MOST_SHARED_BYTES = 1e9  # of the encoder's maps of one set. The heads' features of it are held in memory
ENCODER_FIELDS = ("encoder", "blocks", "image_size", "full_positions", "map_size", "resize", "mean", "std")


def shares_encoder(model: CapsIE, views: ViewSet) -> bool:
    return 4 * model.map_shape.numel() * int(views.view_counts.sum()) <= MOST_SHARED_BYTES


@torch.no_grad()
def from_shared_encoder(
    model: CapsIE, views: ViewSet, names: Collection[str], world: World, *, workers: int = 0
) -> Features:
    """What `cached_features` gives, from the encoder's cached features. Every rank must call this."""
    encoded = cached_features(_encoder_of(model), views, backbones.Features._fields, world, workers=workers)
    if not world.is_first:
        return encoded
    model = in_eval_mode(model)
    arrays = defaultdict(list)
    for index in range(len(views)):
        parts = (encoded.take(name, encoded.rows_of(index)).to(model.device) for name in backbones.Features._fields)
        found = features_from(model, backbones.Features._make(parts), names)
        for name, rows in stored_rows([found], views.names[index]).items():
            arrays[name].append(rows)
    known = {name: encoded.arrays[name] for name in ("rotations", "latents")}
    return Features(views, {name: np.concatenate(rows) for name, rows in arrays.items()} | known)


def _encoder_of(model: CapsIE) -> CapsIE:
    """As a model with no head, whose key in the cache is the same whatever head the encoder had."""
    headless = ModelConfig(projector="none", predictor="none")
    with torch.device("meta"):
        bare = CapsIE(replace(headless, **{name: getattr(model.config, name) for name in ENCODER_FIELDS}))
    for part in ("encoder", "pixel_mean", "pixel_std"):
        setattr(bare, part, getattr(model, part))
    return bare
