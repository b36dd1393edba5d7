"""Loss terms between the geometric projector's parts and the renderer's geometry.

Tensors are (objects, views, cells, ...), and each term gives one value for each object.
"""

import torch
from torch import Tensor
from torch.nn import functional

CENTRE_WEIGHT = 0.3  # an object's centre is partly hidden, so an error that all its cells share counts less
MATCHED_CELLS = 32  # of each view, or an eighth of them on a finer grid
MATCH_RADIUS = 1.0  # in cell widths: cells whose surface points are further apart do not show the same part


def mask_error(logits: Tensor, mask: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(logits, mask, reduction="none").mean((1, 2))


def vector_error(errors: Tensor, mask: Tensor) -> Tensor:
    """The mean length of the errors over the cells on the object."""
    lengths = (errors.square().sum(3) + 1e-4).sqrt()
    return ((mask * lengths).sum(2) / mask.sum(2).clamp_min(1)).mean(1)


def position_error(errors: Tensor, mask: Tensor) -> Tensor:
    shared = (mask.unsqueeze(3) * errors).sum(2, keepdim=True) / mask.sum(2).clamp_min(1)[..., None, None]
    return vector_error(errors - shared, mask) + CENTRE_WEIGHT * vector_error(errors, mask)


def correspondence_error(descriptors: Tensor, points: Tensor, mask: Tensor, temperature: float) -> Tensor:
    """InfoNCE: cells of each view pick those of the next view that show the same point of the surface."""
    count = min(max(MATCHED_CELLS, mask.shape[2] // 8), mask.shape[2])
    chosen = (mask + 0.5 * torch.rand_like(mask)).topk(count).indices.unsqueeze(3)
    queries, query_points = (values.take_along_dim(chosen, 2) for values in (descriptors, points))
    next_descriptors, next_points, next_mask = (values.roll(1, 1) for values in (descriptors, points, mask))

    # An object shows about two square radii of surface, which gives the width of a cell on it.
    cell_area = 2 / next_mask.sum(2).clamp_min(4)[..., None, None]
    distances = torch.cdist(query_points, next_points).square_().div_(cell_area)
    closeness = (
        (distances < MATCH_RADIUS**2) * (next_mask > 0.4).unsqueeze(2) * distances.mul_(-3).clamp_min_(-9).exp_()
    )
    is_seen_again = (closeness.sum(3) > 0) & (mask.take_along_dim(chosen[..., 0], 2) > 0.4)
    targets = closeness / closeness.sum(3, keepdim=True).clamp_min(1e-9)
    errors = -(targets * ((queries / temperature) @ next_descriptors.mT).log_softmax(3)).sum(3)
    return (errors * is_seen_again).mean((1, 2))
