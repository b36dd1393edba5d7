"""Whether `uncertainty` tells which relative rotations are wrong."""

from typing import cast

import torch
from torch import nn

from capsie_hub import CapsIE
from capsie_hub.rotation_search import RotationModes, search_rotations
from capsie_hub.rotations import angle_between, relative
from capsie_hub.uncertainty import COVERAGE, Seen, error_bounds, picture_contrast
from capsie_train.evaluation.features import Features
from capsie_train.evaluation.metrics import area_under_curve
from capsie_train.evaluation.tasks.retrieval import observed_poses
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
    a, b = (
        Seen(observed_poses(model, features, rows), features.take("activations", rows), contrast[rows])
        for rows in pairs.unbind(1)
    )
    found = search_rotations(cast(nn.Module, model.predictor), a.poses.to(model.device), b.poses.to(model.device))
    best = RotationModes(*(values.cpu() for values in found))
    first, second = features.take("rotations", pairs).unbind(1)
    errors = angle_between(best.rotations[:, 0], relative(first, second, "camera"))
    bounds = error_bounds(model.config, a, b, best)
    return {
        "auc": Score(area_under_curve(bounds, errors > WRONG_DEGREES), 0.5),
        "coverage": Score((errors <= bounds).float().mean().item(), COVERAGE),
    }
