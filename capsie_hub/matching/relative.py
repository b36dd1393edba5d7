"""The rotation between two views: the capsules' answer, and its correction by a pair stage if the model has one."""

from collections.abc import Iterator
from itertools import chain, zip_longest
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from capsie_hub.errors import CapsIEError
from capsie_hub.layers.architecture import Architecture
from capsie_hub.layers.pairs import RIGHT_DEGREES, PairStage
from capsie_hub.matching.features import ViewFeatures
from capsie_hub.matching.running import in_eval_mode
from capsie_hub.matching.uncertainty import likeness, wide_bounds
from capsie_hub.rotation_search import RotationModes, check_search, distinct_modes, find_modes
from capsie_hub.rotations import angle_between, canonical

PAIRS_AT_ONCE = 64
CORRECTIONS_AT_ONCE = 32
RANKED_MODES = 2
RIVAL_SHARE = 0.75  # of the best rotation's probability. Another that is more likely than this widens the bound
_UP = torch.tensor([0, -0.927, -0.375])  # as a camera sees it that looks down by 22 degrees, the training's median
_HALF_TURNS = torch.tensor([[110], [180], [-110]]).deg2rad() / 2
WALK_ROUND = canonical(normalize(torch.cat([_HALF_TURNS.sin() * _UP, _HALF_TURNS.cos()], dim=1)))


class RelativeRotations(RotationModes):
    """Unpacks as `rotations, scores`."""

    uncertainty: Tensor  # (N,): degrees, a 68% bound on the best rotation's error


@torch.no_grad()
def match_batches(
    model: Architecture, a: Iterator[ViewFeatures], b: Iterator[ViewFeatures], modes: int = 1, *, are_near: bool = False
) -> RelativeRotations:
    """Matches two streams of equal batches, of which only the last is short. Either may be a single view.

    Views that `are_near` need no ranking of other candidates, which is most of the pair stage's work.
    """
    model = in_eval_mode(model)
    results = []
    for first, second in _paired(a, b):
        check_search(first.poses, second.poses, modes)
        matched = match_pairs(model, first, second, modes, are_near)
        results.append([values.to("cpu", torch.float32) for values in matched])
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


def match_pairs(
    model: Architecture, a: ViewFeatures, b: ViewFeatures, modes: int, are_near: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """The rotations, scores and uncertainty of a batch of pairs. The ONNX export traces this, and all that it calls."""
    poses_a, poses_b = (model.comparable(views.poses).to(model.device) for views in (a, b))
    cells_a, cells_b = (a.cells, b.cells) if model.config.pair_layers and len(a) else (None, None)
    ranks = model.config.ranks_rotations and cells_a is not None and cells_b is not None and not are_near
    found = candidate_rotations(model, poses_a, poses_b, max(modes, RANKED_MODES) if ranks else modes, ranks=ranks)
    if cells_a is None or cells_b is None:
        return *found, wide_bounds(found.scores[:, 0])

    cues = pair_cues(found.scores, a.activations, b.activations)
    cells_a, cells_b, candidates, cues = (
        values.to(model.pixel_mean) for values in (cells_a, cells_b, found.rotations, cues)
    )
    rotations, bounds, logits = _corrected(cast(PairStage, model.projector.pairs), cells_a, cells_b, candidates, cues)
    if not ranks:
        return rotations, found.scores, bounds[:, 0]
    return _ranked(rotations, bounds, logits, modes)


def _corrected(stage: PairStage, cells_a: Tensor, cells_b: Tensor, candidates: Tensor, cues: Tensor) -> list[Tensor]:
    """The pair stage's rotations, bounds and logits for (N, K, 4) candidates."""
    count, each = candidates.shape[:2]
    answers = []
    for rows in torch.arange(count * each, device=candidates.device).split(CORRECTIONS_AT_ONCE):
        pairs, places = rows // each, rows % each
        answers.append(stage.both_ways(cells_a[pairs], cells_b[pairs], candidates[pairs, places], cues[pairs, places]))
    return [torch.cat(values).unflatten(0, (count, each)) for values in zip(*answers, strict=True)]


def candidate_rotations(
    model: Architecture, poses_a: Tensor, poses_b: Tensor, modes: int, *, ranks: bool
) -> RotationModes:
    """The capsules' modes and, for a stage that ranks, the turns of a walk round the object.

    Views from opposite sides share no part, so the capsules' modes seldom include their turn.
    """
    predictor = cast(nn.Module, model.predictor)
    found = find_modes(predictor, poses_a, poses_b, modes)
    if not ranks:
        return found
    turns = WALK_ROUND.to(poses_a.device, non_blocking=True).unsqueeze(1).expand(-1, len(poses_a), -1)
    predicted = torch.stack([predictor(poses_a, turn.to(poses_a.dtype)) for turn in turns.unbind()], dim=1)
    scores = torch.cosine_similarity(predicted.flatten(2), poses_b.flatten(1).unsqueeze(1), dim=2)
    return RotationModes(torch.cat([found.rotations, turns.transpose(0, 1)], 1), torch.cat([found.scores, scores], 1))


def pair_cues(scores: Tensor, activations_a: Tensor, activations_b: Tensor) -> Tensor:
    """(N, candidates, 3): what the pair stage is told about each candidate."""
    scores = scores.where(scores > -torch.inf, scores[:, :1])  # such a mode repeats the best
    alike = likeness(activations_a, activations_b).to(scores).unsqueeze(1).expand_as(scores)
    return torch.stack([scores, alike, scores[:, :1] - scores], dim=2)


def _ranked(rotations: Tensor, bounds: Tensor, logits: Tensor, modes: int) -> tuple[Tensor, Tensor, Tensor]:
    """The likeliest distinct rotations with their probabilities, and a bound that also covers any strong rival."""
    likely, chances = distinct_modes(rotations, logits.sigmoid(), modes)
    distances = angle_between(rotations, likely[:, :1])
    is_rival = (distances > RIGHT_DEGREES) & (logits.sigmoid() > RIVAL_SHARE * chances[:, :1])
    own = bounds.gather(1, logits.argmax(1, keepdim=True))
    return likely, chances, distances.where(is_rival, own).maximum(own).amax(1)
