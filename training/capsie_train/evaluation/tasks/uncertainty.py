"""Whether `uncertainty` tells which relative rotations are wrong."""

import torch

from capsie_hub import CapsIE
from capsie_hub.matching.uncertainty import COVERAGE
from capsie_hub.rotations import angle_between, relative
from capsie_train.evaluation.features import Features
from capsie_train.evaluation.metrics import area_under_curve
from capsie_train.evaluation.tasks.retrieval import view_features
from capsie_train.evaluation.tasks.scores import Score, Scores, Unsupported

WRONG_DEGREES = 30
MOST_PAIRS = 8000


def error_detection(model: CapsIE, features: Features) -> Scores:
    """Over random pairs of one object's views, however far apart."""
    pairs = torch.cat([torch.combinations(features.rows_of(index)) for index in range(len(features.counts))])
    if not len(pairs):
        raise Unsupported("no object has two views")
    pairs = pairs[torch.randperm(len(pairs), generator=torch.Generator().manual_seed(0))[:MOST_PAIRS]]
    views = view_features(model, features)
    found = model.relative_rotation(views[pairs[:, 0]], views[pairs[:, 1]], modes=1)
    first, second = features.take("rotations", pairs).unbind(1)
    errors = angle_between(found.rotations[:, 0], relative(first, second, model.config.frame))
    bounds = found.uncertainty
    return {
        "auc": Score(area_under_curve(bounds, errors > WRONG_DEGREES), 0.5),
        "coverage": Score((errors <= bounds).float().mean().item(), COVERAGE),
    }
