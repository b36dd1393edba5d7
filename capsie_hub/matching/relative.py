"""The rotation between two views: the capsules' answer, and its correction by a pair stage if the model has one."""

from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor, nn

from capsie_hub.layers.architecture import Architecture
from capsie_hub.matching.running import in_eval_mode, run_batches
from capsie_hub.matching.uncertainty import RelativeRotations, Seen, error_bounds, likeness, picture_contrast
from capsie_hub.rotation_search import RotationModes, search_rotations

CORRECTIONS_AT_ONCE = 32


def look_at(model: Architecture, batches: Iterable[Tensor]) -> Seen:
    def look(model: Architecture, batch: Tensor) -> Seen:
        invariant, poses, cells = model.projector.for_pairs(*model.features(batch, embed=False))
        return Seen(poses, poses if invariant is None else invariant, picture_contrast(batch), cells)

    return Seen._make(run_batches(model, batches, look))


def capsule_rotations(model: Architecture, a: Tensor, b: Tensor, modes: int = 1) -> RotationModes:
    """From two views' poses alone."""
    predictor = in_eval_mode(cast(nn.Module, model.predictor))
    found = search_rotations(predictor, *(model.comparable(poses).to(model.device) for poses in (a, b)), modes=modes)
    return RotationModes(*(values.cpu() for values in found))


@torch.no_grad()
def rotations_between(
    model: Architecture, a: Seen, b: Seen, modes: int = 1, *, bounded: bool = True
) -> RelativeRotations:
    """`a` and `b` hold equally many views. Without `bounded`, the result may lack its uncertainty."""
    found = RelativeRotations(*capsule_rotations(model, a.poses, b.poses, modes))
    if a.cells is None or b.cells is None or not len(a.poses):
        if bounded:
            found.uncertainty = error_bounds(model.config, a, b, found)
        return found

    stage = in_eval_mode(model.projector.pairs)
    like = model.pixel_mean
    alike = likeness(a.activations, b.activations)
    is_peak = found.scores.isfinite()
    bounds = torch.zeros_like(found.scores)
    for chunk in is_peak.nonzero().split(CORRECTIONS_AT_ONCE):
        rows, peaks = chunk.unbind(1)
        cues = torch.stack([found.scores[rows, peaks], alike[rows]], dim=1)
        inputs = (a.cells[rows], b.cells[rows], found.rotations[rows, peaks], cues)
        rotations, degrees = stage.both_ways(*(values.to(like) for values in inputs))
        found.rotations[rows, peaks] = rotations.to(found.rotations)
        bounds[rows, peaks] = degrees.to(bounds)
    found = RelativeRotations(found.rotations.where(is_peak.unsqueeze(2), found.rotations[:, :1]), found.scores)
    found.uncertainty = bounds[:, 0]
    return found
