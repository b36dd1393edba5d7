"""The simple alternatives to a trained head: frozen DINOv2 and raw pixels.

A rival has no predictor, so it is given something that the model is not: the true rotations of all the other objects'
views. It takes each picture's orientation from the most similar of those, which presumes that the objects are aligned.
"""

import functools

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, normalize

from capsie_hub import CapsIE
from capsie_hub.images import image_batches
from capsie_hub.matching.running import run_batches
from capsie_hub.rotations import angle_between, relative, turn
from capsie_train.data.views.view_set import ViewSet
from capsie_train.evaluation.features.extraction import Features
from capsie_train.evaluation.metrics import Unsupported
from capsie_train.evaluation.subjects import timm_encoder
from capsie_train.evaluation.tasks.invariance import identity
from capsie_train.evaluation.tasks.retrieval import moderate_turns, rank_views

RIVAL_SIZE = 112
PIXEL_SIDE = 16
CLASS_TOKEN = "DINOv2 class token"
PATCHES = {"DINOv2 patches, block 6": 6, "DINOv2 patches, block 9": 9}
PIXELS = "Raw pixels"
RIVALS = (CLASS_TOKEN, *PATCHES, PIXELS)

_encoder = functools.cache(timm_encoder)

TaskScores = dict[str, dict[str, float]]


def rival_features(images: np.ndarray | Tensor) -> dict[str, Tensor]:
    """For uint8 (N, S, S, 3) images, each rival's (N, places, values). Places run row by row."""

    def look(model: CapsIE, batch: Tensor) -> list[Tensor]:
        maps, embedding = model.features(batch)
        pixels = adaptive_avg_pool2d(batch, PIXEL_SIDE)
        return [embedding.unsqueeze(1), *(grid.flatten(2).mT for grid in (*maps.chunk(len(PATCHES), dim=1), pixels))]

    dinov2 = _encoder("vit_small_patch14_dinov2.lvd142m", RIVAL_SIZE, tuple(PATCHES.values()))
    batches = (batch.pixels for batch in image_batches(images, RIVAL_SIZE, batch_size=16))
    return dict(zip(RIVALS, run_batches(dinov2, batches, look), strict=True))  # type: ignore[arg-type]


def score_rivals(views: ViewSet, gallery_views: Tensor) -> dict[str, TaskScores]:
    seen = [views.read(index) for index in range(len(views))]
    rotations = np.concatenate([one.rotations for one in seen])
    scores = {}
    for name, places in rival_features(np.concatenate([one.images for one in seen])).items():
        if name != CLASS_TOKEN:
            places = places - places.mean((0, 1))
        vectors = normalize((normalize(places, dim=2) if name in PATCHES else places).flatten(1))
        features = Features(views, {"embedding": vectors.numpy(), "rotations": rotations})
        scores[name] = score_vectors(features, gallery_views)
    return scores


def score_vectors(features: Features, gallery_views: Tensor) -> TaskScores:
    """The scores of unit vectors that are compared by their cosine."""
    scores = {"photographs/identity/embedding": {"top1": identity(features, "embedding", gallery_views)["top1"].value}}
    try:
        pairs = moderate_turns(features)
    except Unsupported:
        return scores
    vectors, rotations = (torch.from_numpy(features.arrays[name]) for name in ("embedding", "rotations"))
    is_own = features.owners.unsqueeze(1) == features.owners
    guessed = rotations[(vectors @ vectors.T).masked_fill_(is_own, -2).argmax(1)]

    def nearness(own_pairs: Tensor) -> Tensor:
        first, second = own_pairs.unbind(1)
        expected = turn(guessed[first], relative(rotations[first], rotations[second], "camera"), "camera")
        return -angle_between(expected.unsqueeze(1), guessed[is_own[first[0]]])

    errors = angle_between(*(relative(each[pairs[:, 0]], each[pairs[:, 1]], "camera") for each in (guessed, rotations)))
    return scores | {
        "photographs/retrieval": {name: score.value for name, score in rank_views(features, pairs, nearness).items()},
        "photographs/relative-rotation": {"median_degrees": errors.quantile(0.5).item()},
    }
