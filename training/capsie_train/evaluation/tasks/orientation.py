"""`Gallery.orient`: each photograph's orientation from references of its own object."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from capsie_hub import CapsIE, Gallery
from capsie_hub.matching.uncertainty import RELIABLE_DEGREES
from capsie_hub.rotations import angle_between
from capsie_train.evaluation.features.extraction import Features
from capsie_train.evaluation.tasks.retrieval import observed_poses, view_features
from capsie_train.evaluation.tasks.scores import Score, Scores, Unsupported
from capsie_train.evaluation.tasks.uncertainty import reliability, share

RANDOM_MEDIAN = 132.3  # degrees, between random rotations
OTHER_OBJECTS = 4


def orientation_from_references(model: CapsIE, features: Features, is_reference: Tensor, is_query: Tensor) -> Scores:
    """Each object has its own gallery. The baseline copies the rotation of the reference with the nearest poses."""
    views = view_features(model, features)
    results = []
    for index in range(len(features.counts)):
        rows = features.rows_of(index)
        references = rows[is_reference[rows]]
        queries = rows[is_query[rows]]
        if not len(references) or not len(queries):
            continue
        known, truth = (features.take("rotations", part) for part in (references, queries))
        gallery = Gallery(model, views[references], rotations=known)
        found = gallery.orient(views[queries])
        stored, asked = (normalize(observed_poses(model, features, part).flatten(1)) for part in (references, queries))
        copied = known[(asked @ stored.T).argmax(1)]
        others = features.starts.roll(-index)[1 : 1 + OTHER_OBJECTS]
        errors = (angle_between(answers, truth) for answers in (found.rotations, copied))
        results.append((*errors, found.uncertainty, gallery.orient(views[others]).uncertainty))
    if not results:
        raise Unsupported("no object has both a reference and a query")
    fused, nearest, bounds, bounds_of_others = map(torch.cat, zip(*results, strict=True))
    scores = {}
    for prefix, degrees in (("", fused), ("nearest_", nearest)):
        scores[f"{prefix}median_degrees"] = Score(degrees.quantile(0.5).item(), RANDOM_MEDIAN)
        for limit in (15, 30):
            chance = (math.radians(limit) - math.sin(math.radians(limit))) / math.pi
            scores[f"{prefix}within_{limit}"] = Score(share(degrees < limit), chance)
    scores |= reliability(fused, bounds)
    if len(bounds_of_others):
        scores["others_reliable"] = Score(share(bounds_of_others < RELIABLE_DEGREES), scores["reliable"].value)
    return scores
