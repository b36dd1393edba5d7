"""The rotation between two views: the capsules' answer, and its correction by a pair stage if the model has one."""

from collections.abc import Iterator
from itertools import chain, zip_longest
from typing import cast

import torch
from torch import Tensor, nn

from capsie_hub.errors import CapsIEError
from capsie_hub.layers.architecture import Architecture
from capsie_hub.layers.pairs import PairStage
from capsie_hub.matching.features import ViewFeatures
from capsie_hub.matching.running import in_eval_mode
from capsie_hub.matching.uncertainty import likeness, wide_bounds
from capsie_hub.rotation_search import RotationModes, check_search, find_modes

PAIRS_AT_ONCE = 64


class RelativeRotations(RotationModes):
    """Unpacks as `rotations, scores`."""

    uncertainty: Tensor  # (N,): degrees, a 68% bound on the best rotation's error


@torch.no_grad()
def match_batches(
    model: Architecture, a: Iterator[ViewFeatures], b: Iterator[ViewFeatures], modes: int = 1
) -> RelativeRotations:
    """Matches two streams of equal batches, of which only the last is short. Either may be a single view."""
    model = in_eval_mode(model)
    results = []
    for first, second in _paired(a, b):
        check_search(first.poses, second.poses, modes)
        results.append([values.to("cpu", torch.float32) for values in match_pairs(model, first, second, modes)])
    rotations, scores, uncertainty = map(torch.cat, zip(*results, strict=True))
    found = RelativeRotations(rotations, scores)
    found.uncertainty = uncertainty
    return found


def _paired(a: Iterator[ViewFeatures], b: Iterator[ViewFeatures]) -> Iterator[tuple[ViewFeatures, ViewFeatures]]:
    first_a = next(a)
    first_b = next(b)
    for batch_a, batch_b in chain([(first_a, first_b)], zip_longest(a, b, fillvalue=first_a[:0])):
        if len(first_a) == 1:
            yield first_a[[0] * len(batch_b)], batch_b
        elif len(first_b) == 1:
            yield batch_a, first_b[[0] * len(batch_a)]
        elif len(batch_a) == len(batch_b):
            yield batch_a, batch_b
        else:
            more, fewer = "ab" if len(batch_a) > len(batch_b) else "ba"
            raise CapsIEError(f"{more} holds more images than {fewer}. Pass equally many, or one of either.")


def match_pairs(model: Architecture, a: ViewFeatures, b: ViewFeatures, modes: int) -> tuple[Tensor, Tensor, Tensor]:
    """The rotations, scores and uncertainty of a batch of pairs. The ONNX export traces this, and all that it calls."""
    poses_a, poses_b = (model.comparable(views.poses).to(model.device) for views in (a, b))
    found = find_modes(cast(nn.Module, model.predictor), poses_a, poses_b, modes)
    if model.config.pair_layers and len(a):
        cells_a, cells_b = a.cells, b.cells
        if cells_a is not None and cells_b is not None:
            cells_a, cells_b, alike = (
                values.to(model.pixel_mean) for values in (cells_a, cells_b, likeness(a.activations, b.activations))
            )
            return _correct_modes(cast(PairStage, model.projector.pairs), cells_a, cells_b, alike, found)
    return *found, wide_bounds(found.scores[:, 0])


def _correct_modes(
    stage: PairStage, cells_a: Tensor, cells_b: Tensor, alike: Tensor, found: RotationModes
) -> tuple[Tensor, Tensor, Tensor]:
    """Runs the pair stage on each of the capsules' modes, and keeps their order."""
    scores = found.scores.where(found.scores > -torch.inf, found.scores[:, :1])  # such a mode repeats the best
    answers = [
        stage.both_ways(cells_a, cells_b, rotation.to(alike), torch.stack([score.to(alike), alike], dim=1))
        for rotation, score in zip(found.rotations.unbind(1), scores.unbind(1), strict=True)
    ]
    rotations, bounds = (torch.stack(values, dim=1) for values in zip(*answers, strict=True))
    return rotations, found.scores, bounds[:, 0]
