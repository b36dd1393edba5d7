"""What the predictor can do: retrieve the turned view (MRR, H@k, PRE)."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import normalize

from capsie_hub import CapsIE
from capsie_hub.rotations import angle_between, relative
from capsie_train.evaluation.features.extraction import Features
from capsie_train.evaluation.metrics import Score, Scores, Unsupported, nearest_payoff, rank_scores

PHOTOGRAPH_DEGREES = (20, 60)
GALLERY_BLOCK = 1024
CPU_QUERY_BLOCK = 2048  # each block of queries reads the whole gallery
GPU_QUERY_BLOCK = 65536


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
    return rank_views(features, pairs, partial(view_similarities, model, features))


def rank_views(features: Features, pairs: Tensor, similarities_of: Callable[[Tensor], Tensor]) -> Scores:
    """The second view of each pair, ranked among all of its object's views. Each object's pairs are asked at once."""
    if features.counts.max() < 2:
        raise Unsupported("no object has two views")
    found = []
    chance = []
    for part in pairs.split(features.owners[pairs[:, 0]].unique_consecutive(return_counts=True)[1].tolist()):
        similarities = similarities_of(part)
        targets = features.view_numbers[part[:, 1]]
        found.append(rank_scores(similarities, targets))
        chance.append(rank_scores(torch.zeros_like(similarities), targets))
    return {
        name: Score(*(torch.cat([scores[name] for scores in each]).mean().item() for each in (found, chance)))
        for name in found[0]
    }


def retrieval_error(model: CapsIE, source: Features, galleries: Sequence[Features]) -> Scores:
    """How far the rotation of each prediction's nearest neighbour, among all objects' views, is from the target's."""

    def gallery() -> Iterator[tuple[Tensor, Tensor]]:
        for features in galleries:
            for rows in torch.arange(len(features.owners)).split(GALLERY_BLOCK):
                yield observed_poses(model, features, rows).flatten(1), features.take("rotations", rows)

    errors = []
    device = model.device
    for pairs in from_first_view(source).split(CPU_QUERY_BLOCK if device.type == "cpu" else GPU_QUERY_BLOCK):
        distances = partial(_rotation_distances, source.take("rotations", pairs[:, 1]).to(device))
        errors.append(nearest_payoff(predicted_poses(model, source, pairs).flatten(1).to(device), gallery(), distances))
    targets, *entries = (torch.tensor(features.arrays["rotations"]).double() for features in (source, *galleries))
    moments = [values.T @ values / len(values) for values in (targets, torch.cat(entries))]
    chance = 1 - (moments[0] * moments[1]).sum().item()  # the mean of all the distances, without forming them
    return {"pre": Score(torch.cat(errors).mean().item(), chance)}


def _rotation_distances(first: Tensor, second: Tensor) -> Tensor:
    """1 - <q, q'>^2 for every pair of unit quaternions: (N, M)."""
    return (first @ second.T).square_().neg_().add_(1)
