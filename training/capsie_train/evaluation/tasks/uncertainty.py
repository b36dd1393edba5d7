"""Whether `uncertainty` tells which relative rotations are wrong."""

import math
from itertools import pairwise

import torch
from torch import Tensor

from capsie_hub import CapsIE
from capsie_hub.matching.uncertainty import COVERAGE, RELIABLE_DEGREES
from capsie_hub.rotations import angle_between, relative
from capsie_train.evaluation.features.extraction import Features
from capsie_train.evaluation.metrics import area_under_curve
from capsie_train.evaluation.tasks.retrieval import view_features
from capsie_train.evaluation.tasks.scores import Score, Scores, Unsupported

WRONG_DEGREES = 30
FAR_OFF_DEGREES = 45
LARGE_TURN = 90
TURN_BINS = tuple(pairwise((0, 20, 40, 60, 90, 135, 180)))
MOST_PAIRS = 8000


def error_detection(model: CapsIE, features: Features) -> Scores:
    """Over all pairs of one object's views, however far apart, or a random sample if there are too many."""
    pairs = torch.cat([torch.combinations(features.rows_of(index)) for index in range(len(features.counts))])
    if not len(pairs):
        raise Unsupported("no object has two views")
    pairs = pairs[torch.randperm(len(pairs), generator=torch.Generator().manual_seed(0))[:MOST_PAIRS]]
    views = view_features(model, features)
    found = model.relative_rotation(views[pairs[:, 0]], views[pairs[:, 1]], modes=1)
    first, second = features.take("rotations", pairs).unbind(1)
    errors = angle_between(found.rotations[:, 0], relative(first, second, model.config.frame))
    turns = angle_between(first, second)
    scores = {"auc": Score(area_under_curve(found.uncertainty, errors > WRONG_DEGREES), 0.5)}
    scores |= reliability(errors, found.uncertainty)
    scores["large_within_30"] = Score(share(errors[turns > LARGE_TURN] < WRONG_DEGREES), 0.0)
    for low, high in TURN_BINS:
        if (is_inside := (turns > low) & (turns <= high)).any():
            medians = (degrees[is_inside].quantile(0.5).item() for degrees in (errors, turns))
            scores[f"median_degrees_{low}_{high}"] = Score(*medians)
    return scores


def reliability(errors: Tensor, bounds: Tensor) -> Scores:
    """Chance for the share that is far off is that share among all the answers."""
    is_reliable = bounds < RELIABLE_DEGREES
    is_far_off = errors > FAR_OFF_DEGREES
    return {
        "coverage": Score(share(errors <= bounds), COVERAGE),
        "reliable": Score(share(is_reliable), math.nan),
        "wrong_among_reliable": Score(share(is_far_off[is_reliable]), share(is_far_off)),
    }


def share(flags: Tensor) -> float:
    """NaN if there are none."""
    return flags.float().mean().item()
