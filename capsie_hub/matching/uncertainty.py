"""How far off a relative rotation is likely to be.

The uncertainty is an angle that the error stays below in 68% of the cases, as it would below one standard deviation.
Rare half turns would rule a mean. The pair stage learns that angle, by comparing the two views' parts.
"""

import torch
from torch import Tensor

COVERAGE = 0.68
RELIABLE_DEGREES = 30  # an answer with a lower uncertainty is called reliable
NARROWEST_WIDE_BOUND = 50


def wide_bounds(scores: Tensor) -> Tensor:
    """The uncertainty without a pair stage: it grows as the poses fit worse, and is never low enough to be reliable.

    On photographs, the poses of opposite sides often fit as well as those of near views.
    """
    return (NARROWEST_WIDE_BOUND + 1.5 * torch.rad2deg(scores.clamp(-1, 1).acos())).clamp_max(180)


def likeness(activations_a: Tensor, activations_b: Tensor) -> Tensor:
    """(N,): near 1 for two views of one object."""
    even = 1 / activations_a.shape[1]
    return torch.cosine_similarity(activations_a - even, activations_b - even)
