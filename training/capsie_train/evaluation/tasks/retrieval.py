"""What the predictor can do: retrieve the turned view (MRR, H@k, PRE), and find the rotation between two views."""

import warnings
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import normalize

from capsie_hub import CapsIE
from capsie_hub.layers.projector import CELLS
from capsie_hub.matching.features import ViewFeatures
from capsie_hub.rotations import angle_between, relative, to_matrix
from capsie_train.evaluation.features.extraction import Features
from capsie_train.evaluation.metrics import mean_rotation_distance, nearest_payoff, rank_scores, rotation_distances
from capsie_train.evaluation.tasks.scores import Score, Scores, Unsupported

PHOTOGRAPH_DEGREES = (20, 60)
GALLERY_BLOCK = 1024
CPU_QUERY_BLOCK = 2048  # each block of queries reads the whole gallery
GPU_QUERY_BLOCK = 65536
DEPTH_DEGREES = 10  # a smaller turn in depth would give a ratio of noise


def from_first_view(features: Features) -> Tensor:
    """(pairs, 2) rows, object after object: from view 0 to every view, itself included, as in the papers."""
    return torch.stack([features.starts[features.owners], torch.arange(len(features.owners))], dim=1)


def moderate_turns(features: Features) -> Tensor:
    """(pairs, 2) rows, object after object: every ordered pair of one object's views 20 to 60 degrees apart."""
    low, high = PHOTOGRAPH_DEGREES
    pairs = []
    for index, start in enumerate(features.starts):
        rotations = features.take("rotations", features.rows_of(index))
        degrees = angle_between(rotations.unsqueeze(1), rotations.unsqueeze(0))
        pairs.append(start + ((degrees > low - 0.01) & (degrees < high + 0.01)).nonzero())
    if not any(map(len, pairs)):
        raise Unsupported(f"no two views of one object are {low} to {high} degrees apart")
    return torch.cat(pairs)


def observed_poses(model: CapsIE, features: Features, rows: Tensor) -> Tensor:
    return model.comparable(features.take("poses", rows).unflatten(1, model.projector.pose_shape))


def predicted_poses(model: CapsIE, features: Features, pairs: Tensor) -> Tensor:
    first, second = features.take("rotations", pairs).unbind(1)
    turns = relative(first, second, model.config.frame)
    return model.comparable(model.predict(observed_poses(model, features, pairs[:, 0]), turns))


def view_similarities(model: CapsIE, features: Features, pairs: Tensor) -> Tensor:
    """For pairs of one object: (pairs, views), the cosine of each prediction to each of that object's views."""
    views = observed_poses(model, features, features.rows_of(int(features.owners[pairs[0, 0]])))
    return normalize(predicted_poses(model, features, pairs).flatten(1)) @ normalize(views.flatten(1)).T


def view_retrieval(model: CapsIE, features: Features, pairs: Tensor) -> Scores:
    """The second view of each pair, ranked among all of its object's views."""
    if features.counts.max() < 2:
        raise Unsupported("no object has two views")
    found = []
    chance = []
    for part in pairs.split(features.owners[pairs[:, 0]].unique_consecutive(return_counts=True)[1].tolist()):
        similarities = view_similarities(model, features, part)
        targets = features.view_numbers[part[:, 1]]
        found.append(rank_scores(similarities, targets))
        chance.append(rank_scores(torch.zeros_like(similarities), targets))
    return {
        name: Score(*(torch.cat([scores[name] for scores in each]).mean().item() for each in (found, chance)))
        for name in found[0]
    }


def prediction_retrieval_error(model: CapsIE, source: Features, galleries: Sequence[Features]) -> Scores:
    """How far the rotation of each prediction's nearest neighbour, among all objects' views, is from the target's."""

    def gallery() -> Iterator[tuple[Tensor, Tensor]]:
        for features in galleries:
            for rows in torch.arange(len(features.owners)).split(GALLERY_BLOCK):
                yield observed_poses(model, features, rows).flatten(1), features.take("rotations", rows)

    errors = []
    device = model.device
    for pairs in from_first_view(source).split(CPU_QUERY_BLOCK if device.type == "cpu" else GPU_QUERY_BLOCK):
        distances = partial(rotation_distances, source.take("rotations", pairs[:, 1]).to(device))
        errors.append(nearest_payoff(predicted_poses(model, source, pairs).flatten(1).to(device), gallery(), distances))
    targets, *entries = (torch.tensor(features.arrays["rotations"]) for features in (source, *galleries))
    return {"pre": Score(torch.cat(errors).mean().item(), mean_rotation_distance(targets, torch.cat(entries)))}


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
    found = {}
    for prefix in ("", "capsules_") if model.config.pair_layers else ("",):
        views = view_features(model, features, cells=not prefix)
        found[prefix] = model.relative_rotation(views[pairs[:, 0]], views[pairs[:, 1]])
    scores = {}
    is_deep = _depth_degrees(truth) >= DEPTH_DEGREES
    for prefix, rotations in found.items():
        median = angle_between(rotations, truth).quantile(0.5).item()
        scores[f"{prefix}median_degrees"] = Score(median, angles.quantile(0.5).item())
        if model.config.frame == "camera" and is_deep.any():
            ratios = _depth_degrees(rotations[is_deep]) / _depth_degrees(truth[is_deep])
            scores[f"{prefix}depth_ratio"] = Score(ratios.quantile(0.5).item(), 0.0)
    return scores, (angles, angle_between(found[""], truth))


def _depth_degrees(rotations: Tensor) -> Tensor:
    """How far each rotation turns the camera's axis."""
    return to_matrix(rotations)[:, 2, 2].clamp(-1, 1).acos().rad2deg()
