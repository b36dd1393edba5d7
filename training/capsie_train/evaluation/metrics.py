"""The metrics, as functions of tensors. Ties count as if they fell at random, so a collapsed model gets chance."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from capsie_hub.rotations import angle_between

TIE = 1e-6  # cosines closer than this are rounding noise


class Score(NamedTuple):
    value: float
    chance: float  # what features that hold no information get


Scores = dict[str, Score]


class Unsupported(Exception):
    """The model or the data cannot support a task. The message is the reason."""


def r2_paper(predictions: Tensor, targets: Tensor) -> float:
    """With one mean for all components, as in the papers. A constant quaternion scores 0.23 on 3DIEBench."""
    return (1 - (predictions - targets).double().square().mean() / targets.double().var(correction=0)).item()


def median_degrees(predictions: Tensor, targets: Tensor) -> float:
    """Quaternions of any length and sign. A zero, which is no rotation at all, is off by 180 degrees."""
    errors = angle_between(predictions, targets)
    return errors.where(predictions.any(-1), 180).quantile(0.5).item()


def rank_scores(similarities: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """For each row of (queries, candidates): its target's reciprocal rank, and whether it is in the top 1 and 5."""
    lead = similarities - similarities.gather(1, targets.unsqueeze(1))
    above, tied = (lead > TIE).sum(1, keepdim=True), (lead.abs() <= TIE).sum(1, keepdim=True)
    ranks = torch.arange(1, similarities.shape[1] + 1)
    chances = ((ranks > above) & (ranks <= above + tied)) / tied.clamp_min(1)
    return {"mrr": (chances / ranks).sum(1), "h@1": chances[:, :1].sum(1), "h@5": chances[:, :5].sum(1)}


def nearest_payoff(
    queries: Tensor,
    gallery: Iterable[tuple[Tensor, Tensor]],
    payoff: Callable[[Tensor], Tensor],
    *,
    own_places: Tensor | None = None,
) -> Tensor:
    """For each query, the mean payoff of its nearest entries by cosine, other than the one at its own place.

    The gallery comes in blocks of vectors and their tags. `payoff` turns a block's tags into (queries, entries).
    """
    queries = normalize(queries)
    start = 0
    best = queries.new_full((len(queries),), -2)
    total = torch.zeros_like(best)
    count = torch.zeros_like(best)
    for vectors, tags in gallery:
        cosines = queries @ normalize(vectors.to(queries)).T
        if own_places is not None:
            places = torch.arange(start, start + len(vectors), device=queries.device)
            cosines.masked_fill_(own_places.to(queries.device).unsqueeze(1) == places, -torch.inf)
        start += len(vectors)
        block_best = cosines.amax(1)
        still_tied = block_best <= best + TIE
        best = best.where(still_tied, block_best)
        tied = cosines.ge_(best.unsqueeze(1) - TIE)
        count = count * still_tied + tied.sum(1)
        total = total * still_tied + tied.mul_(payoff(tags.to(queries.device))).sum(1)
    return (total / count).cpu()


def area_under_curve(scores: Tensor, is_positive: Tensor) -> float:
    """The chance that a positive scores above a negative, with ties at half. NaN if either kind is missing."""
    negatives = scores[~is_positive].sort().values
    below, at_most = (torch.searchsorted(negatives, scores[is_positive], right=right) for right in (False, True))
    return ((below + at_most).double().mean() / (2 * len(negatives))).item()


def capsule_usage(activations: Tensor) -> dict[str, float]:
    """By which capsule is the most active: the mean activation would call uniform rows fully used."""
    shares = activations.argmax(1).bincount(minlength=activations.shape[1]) / len(activations)
    return {"in_use": (shares >= 0.1 / len(shares)).sum().item(), "effective": shares.pow(-shares).prod().item()}
