"""Loss terms: tensors in, a scalar out. The first axis is the global batch."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from capsie_hub.layers.predictors import WignerPredictor

SMALLEST_PROBABILITY = 1e-12
VARIANCE_EPSILON = 1e-4
TARGET_SPREAD = 0.15  # an image's spread is the root mean square of C p - 1
SMALLEST_SPREAD = 0.01


def log_sharpened(probabilities: Tensor, temperature: float | Tensor) -> Tensor:
    """The log of p ** (1 / temperature), renormalised."""
    return (probabilities.clamp_min(SMALLEST_PROBABILITY).log() / temperature).log_softmax(-1)


def cross_entropy(targets: Tensor, log_probabilities: Tensor) -> Tensor:
    """H(targets, probabilities), averaged over samples: the first term of equation 6."""
    return -(targets * log_probabilities).sum(-1).mean()


def entropy_deficit(probabilities: Tensor) -> Tensor:
    """log C - H(mean probabilities): 0 when a batch uses all capsules alike. Equation 6 misprints H's sign."""
    mean = probabilities.mean(0)
    return math.log(len(mean)) + (mean * mean.clamp_min(SMALLEST_PROBABILITY).log()).sum()


def variance_hinge(embeddings: Tensor) -> Tensor:
    """V of equation 5."""
    return (1 - (embeddings.flatten(1).var(0) + VARIANCE_EPSILON).sqrt()).relu().mean()


def covariance_penalty(embeddings: Tensor) -> Tensor:
    """C of equation 5."""
    centred = embeddings.flatten(1) - embeddings.flatten(1).mean(0)
    count, width = centred.shape
    gram = centred @ centred.T if count < width else centred.T @ centred  # both have the same sum of squares
    diagonal = centred.square().sum(0)
    return (gram.square().sum() - diagonal.square().sum()) / ((count - 1) ** 2 * width)


def cosine_logits(queries: Tensor, candidates: Tensor, temperature: float) -> Tensor:
    return functional.normalize(queries.flatten(1)) @ functional.normalize(candidates.flatten(1)).T / temperature


def info_nce(
    queries: Tensor, candidates: Tensor, matches: Tensor, temperature: float, log_weights: Tensor | float = 0.0
) -> Tensor:
    """The cross entropy of picking `candidates[matches[i]]` for query i by cosine similarity."""
    return functional.cross_entropy(cosine_logits(queries, candidates, temperature) + log_weights, matches)


def paired_info_nce(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    """SimCLR's: each of the 2N rows picks its partner among all the others."""
    return identity_contrast(torch.stack([first, second], dim=1).flatten(2), first.new_zeros(len(first)), temperature)


def identity_contrast(
    codes: Tensor, scenes: Tensor, temperature: float, earlier: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    """InfoNCE on (objects, views, D): among the other images of its scene, each must pick its object's other views.

    `scenes` has a value for each object. Negatives from another scene would reward telling the scenes apart.
    `earlier` adds negatives: (M, views, D) codes, and (objects, M) for which of them count against each object.
    """
    objects, views, _ = codes.shape
    rows = codes.flatten(0, 1)
    scenes = scenes.repeat_interleave(views)
    hidden = torch.eye(len(rows), dtype=torch.bool, device=rows.device) | (scenes[:, None] != scenes)
    logits = cosine_logits(rows, rows, temperature).masked_fill(hidden, -math.inf)
    if earlier is not None:
        further = cosine_logits(rows, earlier[0].flatten(0, 1), temperature).view(objects, views, -1, views)
        further = further.masked_fill(~earlier[1][:, None, :, None], -math.inf)
        logits = torch.cat([logits, further.view(len(rows), -1)], dim=1)
    picks = logits.log_softmax(1)[:, : len(rows)].masked_fill(hidden, 0)
    return -picks.view(objects, views, objects, views).diagonal(dim1=0, dim2=2).sum() / (len(rows) * (views - 1))


def deviations(probabilities: Tensor) -> Tensor:
    """C p - 1, with a small constant appended: at uniform probabilities the direction would have no gradient."""
    count = probabilities.shape[-1]
    return functional.pad(count * probabilities - 1, (0, 1), value=SMALLEST_SPREAD * math.sqrt(count))


def spread_error(probabilities: Tensor) -> Tensor:
    """Where all deviations have one length, the cosines of the probabilities rank pairs as those of deviations do."""
    spreads = deviations(probabilities).norm(dim=-1) / math.sqrt(probabilities.shape[-1])
    return (spreads / TARGET_SPREAD).log().square().mean()


def scene_entropy_deficit(probabilities: Tensor, scenes: Tensor) -> Tensor:
    """`entropy_deficit` of each scene's (objects, views, C), weighted by the scene's share of the objects."""
    together = (scenes[:, None] == scenes).to(probabilities.dtype)
    means = together @ probabilities.mean(1) / together.sum(1, keepdim=True)  # for each object, its scene's mean
    return math.log(means.shape[1]) + (means * means.clamp_min(SMALLEST_PROBABILITY).log()).sum(1).mean()


def rotation_contrast(first: Tensor, second: Tensor, true: Tensor, negatives: Tensor, temperature: float) -> Tensor:
    """InfoNCE over rotations: of all the ways to turn the `first` poses, the true one must best match the `second`.

    Poses are (N, C, 16), and `true` (N, 16, 16) and `negatives` (R, 16, 16) are Wigner matrices.
    """
    correlations = WignerPredictor.correlation(first, second) / temperature
    right = (correlations * true.flatten(1)).sum(1)
    return (torch.logaddexp((correlations @ negatives.flatten(1).T).logsumexp(1), right) - right).mean()


def ordered_pairs(views: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The source and the target of every pair of distinct views."""
    pair = torch.arange(views * (views - 1), device=device)
    source = pair % views
    return source, (source + 1 + pair // views) % views
