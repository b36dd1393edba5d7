"""Estimated rotations, between two views or from references, and whether `uncertainty` tells the wrong ones."""

import math
import warnings
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import normalize

from capsie_hub import CapsIE, Gallery
from capsie_hub.layers.projector import CELLS
from capsie_hub.matching.features import ViewFeatures
from capsie_hub.matching.uncertainty import COVERAGE, RELIABLE_DEGREES
from capsie_hub.rotations import angle_between, relative, to_matrix
from capsie_train.evaluation.features.extraction import Features
from capsie_train.evaluation.metrics import Score, Scores, Unsupported, area_under_curve
from capsie_train.evaluation.tasks.retrieval import observed_poses

DEPTH_DEGREES = 10  # a smaller turn in depth would give a ratio of noise
WRONG_DEGREES = 30
FAR_OFF_DEGREES = 45
LARGE_TURN = 90
TURN_BINS = tuple(pairwise((0, 20, 40, 60, 90, 135, 180)))
MOST_PAIRS = 8000
RANDOM_MEDIAN = 132.3  # degrees, between random rotations
OTHER_OBJECTS = 4


def view_features(model: CapsIE, features: Features, *, cells: bool = True) -> ViewFeatures:
    """Every row of the set, without a copy. Without `cells`, a match skips the pair stage."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # the cache's, which is only read
        rows = {name: torch.from_numpy(array) for name, array in features.arrays.items()}
    poses = rows["poses"].unflatten(1, model.projector.pose_shape)
    return ViewFeatures(rows["embedding"], rows.get("activations"), poses, rows.get(CELLS) if cells else None)


def relative_rotations(model: CapsIE, features: Features, pairs: Tensor) -> tuple[Scores, tuple[Tensor, Tensor]]:
    """The scores of `relative_rotation` and, in degrees, how far apart each pair's views are and how far off it is.

    Chance is answering "no rotation".
    """
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    if not len(pairs):
        raise Unsupported("no object has two views")
    first, second = features.take("rotations", pairs).unbind(1)
    truth = relative(first, second, model.config.frame)
    angles = angle_between(first, second)
    is_deep = _depth_degrees(truth) >= DEPTH_DEGREES
    scores = {}
    errors = {}
    for prefix in ("", "capsules_") if model.config.pair_layers else ("",):
        views = view_features(model, features, cells=not prefix)
        rotations = model.relative_rotation(views[pairs[:, 0]], views[pairs[:, 1]])
        errors[prefix] = angle_between(rotations, truth)
        scores[f"{prefix}median_degrees"] = Score(errors[prefix].quantile(0.5).item(), angles.quantile(0.5).item())
        if model.config.frame == "camera" and is_deep.any():
            ratios = _depth_degrees(rotations[is_deep]) / _depth_degrees(truth[is_deep])
            scores[f"{prefix}depth_ratio"] = Score(ratios.quantile(0.5).item(), 0.0)
    return scores, (angles, errors[""])


def _depth_degrees(rotations: Tensor) -> Tensor:
    """How far each rotation turns the camera's axis."""
    return to_matrix(rotations)[:, 2, 2].clamp(-1, 1).acos().rad2deg()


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
