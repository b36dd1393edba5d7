"""The pair stage, which corrects the capsules' rotation between two views by matching their parts.

Depth that is guessed from one picture comes out too flat, and with it every turn in depth. How the parts move between
two pictures shows what one picture cannot. Both views are first rolled until the capsules' answer is a turn about the
y axis, so the stage has nothing to learn about roll. A stage that ranks also says how likely each candidate is.
"""

from typing import Any, NamedTuple, cast

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from capsie_hub.config import NECK_HEAD_WIDTH
from capsie_hub.layers.linear_systems import solve_positive_definite
from capsie_hub.rotations import canonical, inverse, multiply, to_matrix

WIDTH = 96
QUERIES = 128  # the cells of the first view that are looked for in the second
FEATURES = 60
MATCH_TEMPERATURE = 0.05
GUIDANCE = 2.0  # a guided match loses this much logit for each square radius from where the capsules expect it
FURTHEST = 9.0  # in square radii; beyond it the softmax would give subnormal numbers, which are slow
SMALL_TURN = 0.02  # the sine of a quarter of the angle: about 5 degrees
CLEAR_MASK = 0.45
RIGHT_DEGREES = 30
GAP_GAIN = 4.0  # brings a difference of cosines to the scale of the other inputs
GOLDEN_RATIO = (5**0.5 - 1) / 2


class Cells(NamedTuple):
    """The parts of some views. Lengths are in radii of the outline, and count from its centre."""

    seen: Tensor  # (N, cells, 1)
    confidence: Tensor  # (N, cells, 1)
    vectors: Tensor  # (N, cells, 3, 3): its place in the picture, its position and its normal
    descriptors: Tensor  # (N, cells, 48)


class Corrections(NamedTuple):
    rotations: Tensor  # (N, 4)
    bounds: Tensor  # (N,): degrees that the errors stay below in two cases of three
    logits: Tensor  # (N,): of an error below RIGHT_DEGREES. All are 0 unless the stage ranks


class PairStage(nn.Module):
    places: Tensor
    order: Tensor

    def __init__(self, layers: int, places: Tensor, margin: float, *, ranks: bool = False) -> None:
        super().__init__()
        self.margin = margin
        self.ranks = ranks
        self.places = nn.Buffer(places, persistent=False)
        # The cells that rank highest in this order lie evenly over any region.
        self.order = nn.Buffer(torch.arange(len(places)) * GOLDEN_RATIO % 1, persistent=False)
        self.trust = nn.Linear(2, 1)
        self.input_norm = nn.BatchNorm1d(FEATURES, affine=False)
        self.embed = nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
        blocks = [Block(WIDTH, WIDTH // NECK_HEAD_WIDTH, 2.0, qkv_bias=True) for _ in range(layers)]
        for block in blocks:  # at this size, plain attention trains faster than the fused kernel on a CPU
            cast(Any, block.attn).fused_attn = False
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(WIDTH))
        self.hidden = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU())
        self.answer = nn.Parameter(torch.zeros(WIDTH + 1, 4))  # with its bias; at first it corrects nothing
        if ranks:  # these start with no effect, so that a trained stage can learn to rank
            self.prior = nn.Parameter(torch.zeros(10, WIDTH))
            self.rank = nn.Parameter(torch.zeros(WIDTH + 1))

    def forward(self, a: Tensor, b: Tensor, rotations: Tensor, cues: Tensor) -> Corrections:
        """`a` and `b` are `Parts.packed`.

        `cues` is (N, 3): how well the poses agree under the rotation, how well the activations agree, and how much
        better the poses agree under their best rotation.
        """
        roll_a, half_turn, roll_b = _rolls_and_half_turn(rotations)
        first, summary_a = self._cells(a, roll_a)
        second, summary_b = self._cells(b, inverse(roll_b))
        chosen = (first.seen[..., 0] + self.order / 2).topk(min(QUERIES, len(self.order))).indices
        first = Cells._make(values[torch.arange(len(a), device=a.device).unsqueeze(1), chosen] for values in first)
        turn = to_matrix(multiply(half_turn, half_turn))

        expected = first.vectors[:, :, 1:] @ turn.mT.unsqueeze(1)
        positions = second.vectors[:, :, 1]
        logits = torch.baddbmm(
            (second.seen + 1e-6).log().mT, first.descriptors / MATCH_TEMPERATURE, second.descriptors.mT
        )
        nearness = torch.baddbmm(-positions.square().sum(2).unsqueeze(1), 2 * expected[:, :, 0], positions.mT)
        nearness.detach().clamp_min_(-FURTHEST)  # so far off, the softmax passes no gradient anyway
        guided_logits = logits.add(nearness, alpha=GUIDANCE)
        free, guided = (_matches(one, first, second, expected) for one in (logits, guided_logits))
        weights = first.seen * self.trust(guided[..., -2:]).sigmoid()
        fit, residuals = _affine_fit(first.vectors, guided[..., :2], weights)

        whole = torch.cat([turn[:, 0, ::2], cues[:, :2], summary_a, summary_b, fit], dim=1)
        own = [first.seen, first.confidence, first.vectors[:, :, 0, :2], first.vectors[:, :, 1:].flatten(2)]
        tokens = torch.cat([*own, free, guided, residuals, whole.unsqueeze(1).expand(-1, chosen.shape[1], -1)], dim=2)
        tokens = self.embed(self.input_norm(tokens.flatten(0, 1)).view_as(tokens))
        if self.ranks:  # people mostly hold the camera upright, which the rolled views no longer show
            plausibility = torch.cat([to_matrix(rotations).flatten(1), GAP_GAIN * cues[:, 2:]], dim=1)
            tokens = tokens + (plausibility @ self.prior).unsqueeze(1)
        hidden = pad(self.hidden((self.blocks(tokens) * _shares(first.seen)).sum(1)), (0, 1), value=1)
        step, logit = (hidden @ self.answer).split([3, 1], dim=1)
        fade = (half_turn[:, 1:2] / SMALL_TURN).clamp_max(1)  # without a turn there is no axis to roll the views to
        correction = normalize(pad(fade * step / 4, (0, 1), value=1))
        corrected = multiply(multiply(roll_b, half_turn), multiply(correction, multiply(half_turn, roll_a)))
        bounds = 180 * (logit[:, 0] - 1).sigmoid()
        return Corrections(corrected, bounds, hidden @ self.rank if self.ranks else torch.zeros_like(bounds))

    def both_ways(self, a: Tensor, b: Tensor, rotations: Tensor, cues: Tensor) -> Corrections:
        """The mean of the answers from a to b and from b to a, so that swapping the views inverts the rotation."""
        there = self(a, b, rotations, cues)
        back = self(b, a, inverse(rotations), cues)
        # Training shows few pictures without an object, so the mask has the last word on them.
        clarity = torch.minimum(_clarity(a[..., :1]), _clarity(b[..., :1]))[:, 0]
        without_object = 180 * (1 - clarity / CLEAR_MASK)
        bounds = (self.margin * (there.bounds * back.bounds).sqrt()).clamp_max(180)
        mean = canonical(normalize(there.rotations + inverse(back.rotations)))
        return Corrections(mean, bounds.maximum(without_object), (there.logits + back.logits) / 2)

    def _cells(self, packed: Tensor, roll: Tensor) -> tuple[Cells, Tensor]:
        """Also (N, 2): the size of the outline, and how clearly there is an object."""
        seen, confidence, vectors, descriptors = packed.split([1, 1, 6, packed.shape[2] - 8], dim=2)
        seen = seen.detach()  # the mask has a loss of its own
        shares = _shares(seen)
        places = self.places - (shares * self.places).sum(1, keepdim=True)
        radius = ((shares * places.square()).sum((1, 2), keepdim=True) + 1e-3).sqrt()
        vectors = torch.stack([places / radius, vectors[..., :3] / radius, vectors[..., 3:]], dim=2)
        rolled = (vectors.flatten(1, 2) @ to_matrix(roll).mT).view_as(vectors)
        summary = torch.cat([radius[:, 0].log(), _clarity(seen)], dim=1)
        return Cells(seen, confidence, rolled, descriptors), summary


def _rolls_and_half_turn(rotations: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Euler's ZYZ angles, as quaternions in the order in which they apply. The turn about y is halved."""
    x, y, z, w = rotations.unbind(1)
    total = torch.atan2(z, w)
    difference = torch.atan2(-x, y)
    turn = 2 * torch.atan2(rotations[:, :2].norm(dim=1), rotations[:, 2:].norm(dim=1))

    def about(axis: int, angles: Tensor) -> Tensor:
        quaternions = torch.zeros_like(rotations)
        quaternions[:, axis] = (angles / 2).sin()
        quaternions[:, 3] = (angles / 2).cos()
        return quaternions

    return about(2, total - difference), about(1, turn / 2), about(2, total + difference)


def _matches(logits: Tensor, first: Cells, second: Cells, expected: Tensor) -> Tensor:
    """(N, queries, 16): each soft match's shift, position and normal, their misfits, its blur and its likeness."""
    places = second.vectors[:, :, 0]
    values = torch.cat([second.vectors.flatten(2), places.square().sum(2, keepdim=True)], dim=2)
    place, surface, square = (logits.softmax(2) @ values).split([3, 6, 1], dim=2)
    blur = (square - place.square().sum(2, keepdim=True)).clamp_min(0).add(0.003).log()
    likeness = (logits.detach().amax(2, keepdim=True) - 1 / MATCH_TEMPERATURE) / 4
    shift = (place - first.vectors[:, :, 0])[..., :2]
    return torch.cat([shift, surface, surface - expected.flatten(2), blur, likeness], dim=2)


def _affine_fit(vectors: Tensor, shifts: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Ridge regression of the shifts on place and depth: its (N, 8) coefficients, and its residuals."""
    inputs = torch.cat([vectors[:, :, 0, :2], vectors[:, :, 1, 2:], torch.ones_like(weights)], dim=2)
    weighted = (inputs * _shares(weights)).mT
    ridge = 0.01 * torch.eye(4, dtype=inputs.dtype, device=inputs.device)
    coefficients = solve_positive_definite(weighted @ inputs + ridge, weighted @ shifts)
    return coefficients.flatten(1), shifts - inputs @ coefficients


def _clarity(seen: Tensor) -> Tensor:
    """(N, 1): near 1 for a sharp mask, and near 0 where no object shows."""
    return (_shares(seen) * seen).sum(1)


def _shares(weights: Tensor) -> Tensor:
    return normalize(weights + 1e-6, p=1)
