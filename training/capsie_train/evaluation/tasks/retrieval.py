"""What the predictor can do: retrieve the turned view (MRR, H@k, PRE), and find the rotation between two views."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import normalize

from capsie_hub import CapsIE
from capsie_hub.layers.projector import CELLS
from capsie_hub.matching.relative import capsule_rotations, rotations_between
from capsie_hub.matching.uncertainty import Seen
from capsie_hub.rotation_search import RotationModes
from capsie_hub.rotations import angle_between, relative, to_matrix
from capsie_train.evaluation.features import Features
from capsie_train.evaluation.metrics import mean_rotation_distance, nearest_payoff, rank_scores, rotation_distances
from capsie_train.evaluation.tasks.scores import Score, Scores, Unsupported

PHOTOGRAPH_DEGREES = (20, 60)
GALLERY_BLOCK = 1024
CPU_QUERY_BLOCK = 2048  # each block of queries reads the whole gallery
GPU_QUERY_BLOCK = 65536
PAIR_BLOCK = 512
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


def seen_pairs(
    model: CapsIE, features: Features, pairs: Tensor, contrast: Tensor | None = None
) -> Iterator[list[Seen]]:
    """Both sides of the pairs, a block at a time. Only the uncertainty reads `contrast`, one value a row."""
    contrast = torch.zeros(len(features.owners)) if contrast is None else contrast
    identity = "activations" if model.config.has_capsules else "poses"

    def seen(rows: Tensor) -> Seen:
        cells = features.take(CELLS, rows) if model.config.pair_layers else None
        return Seen(observed_poses(model, features, rows), features.take(identity, rows), contrast[rows], cells)

    return ([seen(rows) for rows in block.unbind(1)] for block in pairs.split(PAIR_BLOCK))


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
    answers: dict[str, Sequence[RotationModes]] = {
        "": [rotations_between(model, a, b, bounded=False) for a, b in seen_pairs(model, features, pairs)]
    }
    if model.config.pair_layers:
        answers["capsules_"] = [
            capsule_rotations(model, a.poses, b.poses) for a, b in seen_pairs(model, features, pairs)
        ]
    found = {prefix: torch.cat([block.rotations[:, 0] for block in blocks]) for prefix, blocks in answers.items()}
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
