"""The loss terms of the pair stage, and of any estimate of a rotation's error."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from capsie_hub import CapsIE
from capsie_hub.layers.pairs import RIGHT_DEGREES
from capsie_hub.matching.relative import candidate_rotations, pair_cues
from capsie_hub.matching.uncertainty import COVERAGE
from capsie_hub.rotations import angle_between, relative
from capsie_train.data.views.view_set import MASK
from capsie_train.methods.batches import Batch

GUESS_DEGREES = 150  # the error of an unrelated pair: a random rotation is nearer in 68% of the cases
CORRECTABLE_DEGREES = 75  # a lesser candidate that is further off need only be known as wrong
RIGHT_SOFTNESS = 5  # degrees
SMALL_DEGREES = 10  # added to angles before their logarithm, which keeps rare half turns from ruling a mean


def bound_error(bounds: Tensor, errors: Tensor) -> Tensor:
    """The pinball loss, which is least where `bounds` is the COVERAGE quantile of the errors. Both are in degrees."""
    excess = (errors + SMALL_DEGREES).log() - (bounds + SMALL_DEGREES).log()
    return torch.maximum(COVERAGE * excess, (COVERAGE - 1) * excess)


def pair_errors(
    model: CapsIE, cells: Tensor, activations: Tensor, poses: Tensor, batch: Batch, partners: int
) -> dict[str, Tensor]:
    """For each of this rank's objects, the losses of the corrected rotations, of their bounds and of their ranking.

    Each view is paired with `partners` others. One more pair, with a view of another object, has no right rotation.
    """
    assert batch.objects is not None
    objects, views = batch.rotations.shape[:2]
    first = torch.arange(objects * views, device=cells.device).view(objects, views)
    others = [first.roll(shift + 1, 1) for shift in range(partners)]
    second = torch.cat([*others, first.roll(1, 0)[:, -1:]], dim=1).flatten()
    first = torch.cat([first.repeat(1, partners), first[:, :1]], dim=1).flatten()
    rotations = batch.rotations.flatten(0, 1)
    truth = relative(rotations[first], rotations[second], "camera")
    owners = batch.objects.repeat_interleave(views)
    is_shown = _shows_object(batch).flatten()
    is_related = (owners[first] == owners[second]) & is_shown[first] & is_shown[second]

    ranks = model.config.ranks_rotations
    with torch.no_grad():
        poses = poses.nan_to_num()  # a step that is not finite must reach the trainer, which skips it
        found = candidate_rotations(model, poses[first], poses[second], 3 if ranks else 1, ranks=ranks)
        cues = pair_cues(found.scores, activations[first], activations[second])
        distances = angle_between(found.rotations, truth.unsqueeze(1))
        chosen, weights = _draw_candidates(distances)
        rows = torch.arange(len(chosen), device=chosen.device)
        is_correctable = is_related & ((chosen == 0) | (distances[rows, chosen] < CORRECTABLE_DEGREES))
    a, b = (cells.index_select(0, side) for side in (first, second))
    answer = model.projector.pairs(a, b, *(values[rows, chosen].to(cells.dtype) for values in (found.rotations, cues)))

    errors = angle_between(answer.rotations, truth)
    known = errors.detach().where(is_related, GUESS_DEGREES)
    losses = {
        "pair_rotation": (errors / SMALL_DEGREES).log1p() * is_correctable,
        "pair_bound": weights * bound_error(answer.bounds, known),
    }
    if ranks:
        is_right = ((RIGHT_DEGREES - known) / RIGHT_SOFTNESS).sigmoid()
        losses["pair_rank"] = weights * binary_cross_entropy_with_logits(answer.logits, is_right, reduction="none")
    return {name: loss.view(objects, -1).mean(1) for name, loss in losses.items()}


def _draw_candidates(distances: Tensor) -> tuple[Tensor, Tensor]:
    """One candidate for each pair, which is often the nearest to the truth, and a weight that undoes that bias."""
    places = torch.arange(distances.shape[1], device=distances.device)
    fair = 0.4 * (places == 0) + 0.6 / len(places)
    shares = (fair + (places == distances.argmin(1, keepdim=True))) / 2
    chosen = (shares / -torch.rand_like(shares).log()).argmax(1, keepdim=True)
    return chosen[:, 0], (fair / shares).gather(1, chosen)[:, 0]


def _shows_object(batch: Batch) -> Tensor:
    """(objects, views). Stored images have no mask in any view, and are trusted to show theirs."""
    if batch.geometry is None:
        return batch.rotations.new_ones(batch.rotations.shape[:2], dtype=torch.bool)
    has_mask = batch.geometry[..., MASK].any(2)
    return has_mask | ~has_mask.any(1, keepdim=True)
