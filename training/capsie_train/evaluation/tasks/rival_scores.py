"""The rivals' scores on the photographs, over the same pairs and gallery as the model's.

A rival has no predictor, so it is given something that the model is not: the true rotations of all the other objects'
views. It takes each picture's orientation from the most similar of those, which presumes that the objects are aligned.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from capsie_hub import CapsIEError
from capsie_hub.rotations import angle_between, relative, turn
from capsie_train.data.views.view_set import ViewSet
from capsie_train.evaluation.features.extraction import Features
from capsie_train.evaluation.features.rivals import CLASS_TOKEN, PATCHES, rival_features
from capsie_train.evaluation.metrics import rank_scores
from capsie_train.evaluation.tasks.invariance import one_shot_identity
from capsie_train.evaluation.tasks.retrieval import moderate_turns
from capsie_train.evaluation.tasks.scores import Unsupported

MOST_VIEWS = 10_000  # their patch tokens take 2 GB

TaskScores = dict[str, dict[str, float]]


def check_rivals_fit(views: ViewSet) -> None:
    if len(views) < 2 or views.view_counts.sum() > MOST_VIEWS:
        raise CapsIEError(f"--rivals needs photographs of two objects or more, and at most {MOST_VIEWS:,} in all.")


def score_rivals(views: ViewSet, gallery_views: Tensor) -> dict[str, TaskScores]:
    seen = [views.read(index) for index in range(len(views))]
    rotations = np.concatenate([one.rotations for one in seen])
    scores = {}
    for name, places in rival_features(np.concatenate([one.images for one in seen])).items():
        if name != CLASS_TOKEN:
            places = places - places.mean((0, 1))
        vectors = normalize((normalize(places, dim=2) if name in PATCHES else places).flatten(1))
        scores[name] = score_vectors(
            Features(views, {"embedding": vectors.numpy(), "rotations": rotations}), gallery_views
        )
    return scores


def score_vectors(features: Features, gallery_views: Tensor) -> TaskScores:
    """The scores of unit vectors that are compared by their cosine."""
    identity = one_shot_identity(features, "embedding", gallery_views)
    scores = {"photographs/identity/embedding": {"top1": identity["top1"].value}}
    try:
        pairs = moderate_turns(features)
    except Unsupported:
        return scores
    vectors, rotations = (torch.from_numpy(features.arrays[name]) for name in ("embedding", "rotations"))
    is_own = features.owners.unsqueeze(1) == features.owners
    guessed = rotations[(vectors @ vectors.T).masked_fill_(is_own, -2).argmax(1)]
    ranks = []
    errors = []
    for index in features.owners[pairs[:, 0]].unique().tolist():
        own_pairs = pairs[features.owners[pairs[:, 0]] == index]
        first, second = own_pairs.unbind(1)
        turns = relative(rotations[first], rotations[second], "camera")
        errors.append(angle_between(relative(guessed[first], guessed[second], "camera"), turns))
        expected = turn(guessed[first], turns, "camera")
        distances = angle_between(expected.unsqueeze(1), guessed[features.rows_of(index)])
        ranks.append(rank_scores(-distances, features.view_numbers[second]))
    return scores | {
        "photographs/retrieval": {name: torch.cat([part[name] for part in ranks]).mean().item() for name in ranks[0]},
        "photographs/relative-rotation": {"median_degrees": torch.cat(errors).quantile(0.5).item()},
    }
