"""One orientation from the estimates that several references give."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from capsie_hub.rotations import angle_between, canonical

ROUNDS = 3
OUTLIER_BOUNDS = 2  # an estimate loses its weight beyond this many times its own uncertainty


def fuse_orientations(estimates: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
    """A robust mean of (N, k, 4) estimates with (N, k) uncertainties: the (N, 4) rotations, and their uncertainty.

    It starts from the estimate that the others support most. Its uncertainty is the least of theirs, widened by how
    much they disagree, since their errors are too alike to average out.
    """
    bounds = bounds.clamp_min(1)
    scales = OUTLIER_BOUNDS * bounds
    apart = angle_between(estimates.unsqueeze(1), estimates.unsqueeze(2))
    support = (bounds.unsqueeze(1) ** -2 / (1 + (apart / scales.unsqueeze(1)) ** 2)).sum(2)
    fused = estimates[torch.arange(len(estimates)), support.argmax(1)]
    for _ in range(ROUNDS):
        distances = angle_between(estimates, fused.unsqueeze(1))
        weights = (bounds * (1 + (distances / scales) ** 2)) ** -2
        signs = (estimates * fused.unsqueeze(1)).sum(2).sign()  # q and -q are one rotation
        fused = normalize((estimates * (signs * weights).unsqueeze(2)).sum(1))
    disagreement = (normalize(bounds**-3, p=1) * distances).sum(1)
    return canonical(fused), bounds.amin(1).hypot(disagreement)
