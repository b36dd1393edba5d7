"""Whether features tell objects apart however they are turned, and whether they have collapsed."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import normalize

from capsie_train.evaluation.features.extraction import Features
from capsie_train.evaluation.metrics import Score, Scores, Unsupported, capsule_usage, nearest_payoff

IDENTITY_VIEWS = 10
BLOCK = 2048
COLLAPSE_ROWS = 20_000  # enough to judge by


def identity(features: Features, name: str, gallery_views: Tensor | None = None) -> Scores:
    """How often a view's nearest other one shows its object: among the first 10 of each, or its one gallery view."""
    owners = features.owners
    if gallery_views is None:
        gallery = (features.view_numbers < IDENTITY_VIEWS).nonzero()[:, 0]
        own_places = (features.counts[owners[gallery]] > 1).nonzero()[:, 0]
        queries = gallery[own_places]
    else:
        in_gallery = features.view_numbers == gallery_views[owners]
        gallery, queries, own_places = in_gallery.nonzero()[:, 0], (~in_gallery).nonzero()[:, 0], None
    if len(features.counts) < 2 or not len(queries):
        raise Unsupported("it takes two objects, and two views of one of them")
    hits = []
    for part in torch.arange(len(queries)).split(BLOCK):
        blocks = ((features.take(name, rows), owners[rows]) for rows in gallery.split(BLOCK))
        same_object = partial(torch.eq, owners[queries[part]].unsqueeze(1))
        places = None if own_places is None else own_places[part]
        hits.append(nearest_payoff(features.take(name, queries[part]), blocks, same_object, own_places=places))
    itself = int(own_places is not None)
    chance = (owners[gallery].bincount()[owners[queries]] - itself) / (len(gallery) - itself)
    return {"top1": Score(torch.cat(hits).mean().item(), chance.mean().item())}


def capsules_in_use(features: Features) -> Scores:
    activations = torch.tensor(features.arrays["activations"])
    return {name: Score(value, activations.shape[1]) for name, value in capsule_usage(activations).items()}


def collapse_warnings(features: Features) -> list[str]:
    stride = math.ceil(len(features.owners) / COLLAPSE_ROWS)  # the first objects alone may be all of one class
    rows = (features.owners % stride == 0).nonzero()[:, 0]
    owners = features.owners[rows] // stride
    warnings = []
    if owners[-1] > 0 and "activations" in features.arrays:
        activations = features.take("activations", rows)
        moved = (activations - activations.mean(0)).abs().sum(1).mean() / 2  # the share of activation that moves
        if activations.shape[1] > 1 and (moved < 0.01 or capsule_usage(activations)["in_use"] == 1):
            warnings.append("the activations have collapsed: they hardly depend on the image, or one capsule wins all.")
    if len(rows) > owners[-1] + 1 and "poses" in features.arrays:
        poses = normalize(features.take("poses", rows))
        sums = poses.new_zeros(int(owners[-1]) + 1, poses.shape[1]).index_add_(0, owners, poses)
        within = (poses - sums[owners] / owners.bincount()[owners, None]).square().sum(1).mean()
        overall = poses.var(0, correction=0).sum()
        if overall < 1e-3:
            warnings.append("the poses have collapsed: they are nearly the same for every image.")
        elif within < 0.01 * overall:
            warnings.append("the poses have collapsed to invariance: they hardly change when an object turns.")
    return warnings
