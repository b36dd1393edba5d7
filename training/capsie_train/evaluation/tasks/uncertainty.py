"""Whether `uncertainty` tells which relative rotations are wrong."""

import torch

from capsie_hub import CapsIE
from capsie_hub.matching.relative import rotations_between
from capsie_hub.matching.uncertainty import COVERAGE, picture_contrast
from capsie_hub.rotations import angle_between, relative
from capsie_train.evaluation.features import Features
from capsie_train.evaluation.metrics import area_under_curve
from capsie_train.evaluation.tasks.retrieval import seen_pairs
from capsie_train.evaluation.tasks.scores import Score, Scores, Unsupported

WRONG_DEGREES = 30
MOST_PAIRS = 8000


def error_detection(model: CapsIE, features: Features) -> Scores:
    """Over random pairs of one object's views, however far apart."""
    if model.config.predictor != "wigner":
        raise Unsupported("the model has no uncertainty, which needs the Wigner predictor")
    pairs = torch.cat([torch.combinations(features.rows_of(index)) for index in range(len(features.counts))])
    if not len(pairs):
        raise Unsupported("no object has two views")
    pairs = pairs[torch.randperm(len(pairs), generator=torch.Generator().manual_seed(0))[:MOST_PAIRS]]
    images = (torch.tensor(features.views.read(index).images) for index in range(len(features.counts)))
    contrast = torch.cat([picture_contrast(model.normalize(pixels)).cpu() for pixels in images])
    found = [rotations_between(model, a, b) for a, b in seen_pairs(model, features, pairs, contrast)]
    first, second = features.take("rotations", pairs).unbind(1)
    errors = angle_between(torch.cat([block.rotations[:, 0] for block in found]), relative(first, second, "camera"))
    bounds = torch.cat([block.uncertainty for block in found])
    return {
        "auc": Score(area_under_curve(bounds, errors > WRONG_DEGREES), 0.5),
        "coverage": Score((errors <= bounds).float().mean().item(), COVERAGE),
    }
