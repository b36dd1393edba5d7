"""The loss terms of the pair stage, and of any estimate of a rotation's error."""

import torch
from torch import Tensor

from capsie_hub import CapsIE
from capsie_hub.matching.uncertainty import COVERAGE, likeness
from capsie_hub.rotation_search import search_rotations
from capsie_hub.rotations import angle_between, relative
from capsie_train.data.views.view_set import MASK
from capsie_train.methods.batches import Batch

GUESS_DEGREES = 150  # the error of an unrelated pair: a random rotation is nearer in 68% of the cases
SMALL_DEGREES = 10  # added to angles before their logarithm, which keeps rare half turns from ruling a mean


def bound_error(bounds: Tensor, errors: Tensor) -> Tensor:
    """The pinball loss, which is least where `bounds` is the COVERAGE quantile of the errors. Both are in degrees."""
    excess = (errors + SMALL_DEGREES).log() - (bounds + SMALL_DEGREES).log()
    return torch.maximum(COVERAGE * excess, (COVERAGE - 1) * excess)


def pair_errors(
    model: CapsIE, cells: Tensor, activations: Tensor, poses: Tensor, batch: Batch
) -> tuple[Tensor, Tensor]:
    """For each of this rank's objects, the loss of the corrected rotations and that of their bounds.

    Each view is paired with two others. One more pair, with a view of another object, only teaches the bound.
    """
    assert model.predictor is not None and batch.objects is not None
    objects, views = batch.rotations.shape[:2]
    first = torch.arange(objects * views, device=cells.device).view(objects, views)
    second = torch.cat([first.roll(1, 1), first.roll(2, 1), first.roll(1, 0)[:, -1:]], dim=1).flatten()
    first = torch.cat([first, first, first[:, :1]], dim=1).flatten()
    poses = poses.detach().nan_to_num()  # a step that is not finite must reach the trainer, which skips it
    found = search_rotations(model.predictor, poses[first], poses[second])
    cues = torch.stack([found.scores[:, 0], likeness(activations[first], activations[second]).detach()], dim=1)
    a, b = (cells.index_select(0, rows) for rows in (first, second))
    corrected, bounds = model.projector.pairs(a, b, found.rotations[:, 0].to(cells.dtype), cues.to(cells.dtype))

    rotations = batch.rotations.flatten(0, 1)
    errors = angle_between(corrected, relative(rotations[first], rotations[second], "camera")).view(objects, -1)
    owners = batch.objects.repeat_interleave(views)
    is_shown = _shows_object(batch).flatten()
    is_related = ((owners[first] == owners[second]) & is_shown[first] & is_shown[second]).view(objects, -1)
    bound_losses = bound_error(bounds.view(objects, -1), errors.detach().where(is_related, GUESS_DEGREES))
    return ((errors / SMALL_DEGREES).log1p() * is_related)[:, :-1].mean(1), bound_losses.mean(1)


def _shows_object(batch: Batch) -> Tensor:
    """(objects, views). Stored images have no mask in any view, and are trusted to show theirs."""
    if batch.geometry is None:
        return batch.rotations.new_ones(batch.rotations.shape[:2], dtype=torch.bool)
    has_mask = batch.geometry[..., MASK].any(2)
    return has_mask | ~has_mask.any(1, keepdim=True)
