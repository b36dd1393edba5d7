"""Capsules whose votes are geometric.

Each part of the picture estimates where it lies on the object and which way it faces, and votes with the spherical
harmonics of both. What the part looks like decides only which capsules get its vote. The sums therefore turn with the
object exactly as the Wigner predictor expects, and nothing about rotation has to be learned.
"""

from collections.abc import Collection
from typing import Any, NamedTuple, cast

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn.functional import normalize

from capsie_hub.config import NECK_HEAD_WIDTH, ModelConfig
from capsie_hub.layers.pairs import PairStage
from capsie_hub.layers.precision import at_least_float32, no_autocast
from capsie_hub.layers.predictors import harmonics
from capsie_hub.layers.projector import CAPSULE_GRID, CELLS, PRIMARY, Projector

CELLS_A_SIDE = 2  # each position of the feature map is divided into 2 x 2 cells
DESCRIPTOR_SIZE = 48
DEGREE_SIZES = [1, 3, 5, 7]  # how many of a pose's 16 values each degree has
INVARIANT_GAIN = 0.1  # of degree 0, which says nothing about the view. Left to learn, it swamps the others
EVEN_SHARE = 0.3  # a capsule with less than this part of an even share of the votes has a short pose
ACTIVATION_CONTRAST = 0.5  # the root mean square of an image's activation logits
PLAIN_ATTENTION_TOKENS = 300  # with fewer, plain attention trains faster than the fused kernel on a CPU
TINY = 1e-6


class Parts(NamedTuple):
    """The primary capsules: one for each cell, row by row. Vectors have the camera's axes."""

    foreground: Tensor  # (N, cells): the logit of showing the object
    confidence: Tensor  # (N, cells) in 0..1: the weight of the cell's vote
    descriptors: Tensor  # (N, cells, 48), of unit length: alike for one surface point in any view
    positions: Tensor  # (N, cells, 3): from the object's centre, in half widths of the picture
    normals: Tensor  # (N, cells, 3), shorter where unsure
    learned_votes: Tensor  # (N, cells, 16): for what geometry does not say, such as which way is the front
    appearance: Tensor  # (N, D): the features of the whole object

    def packed(self) -> Tensor:
        """(N, cells, 56): what the pair stage reads."""
        weights = torch.stack([self.foreground.sigmoid(), self.confidence], dim=2)
        return torch.cat([weights, self.positions, self.normals, self.descriptors], dim=2)


class GeometricProjector(Projector):
    finds_object = True

    def __init__(self, config: ModelConfig, map_shape: torch.Size, embedding_size: int) -> None:
        super().__init__()
        channels, height, width = map_shape
        hidden = config.projector_width
        self.pose_shape = (config.capsules, 4, 4)
        self.grid = (CELLS_A_SIDE * height, CELLS_A_SIDE * width)
        self.input_norm = nn.BatchNorm1d(channels, affine=False)
        self.reduce = nn.Linear(channels, hidden)
        self.position_embedding = nn.Parameter(0.1 * torch.randn(height * width, hidden))
        layers = [Block(hidden, hidden // NECK_HEAD_WIDTH, 2.0, qkv_bias=True) for _ in range(config.neck_layers)]
        self.neck = nn.Sequential(*layers, nn.LayerNorm(hidden))
        self.cells = nn.Linear(hidden, CELLS_A_SIDE**2 * (8 + 16 + DESCRIPTOR_SIZE))
        self.route_weight = nn.Parameter(1.5 * torch.randn(config.capsules, DESCRIPTOR_SIZE))
        vote_gains = torch.tensor([[1.0], [0.5], [0.5]])
        self.vote_gains = nn.Parameter(vote_gains.repeat(config.capsules, 1, 4))  # (C, votes, degrees)
        # Uncertain depths are predicted too flat, which would make every turn look smaller than it is.
        self.axis_gains = nn.Buffer(torch.tensor([1, 1, 1.3]), persistent=False)
        self.pose_norm = nn.BatchNorm1d(config.capsules * 16, affine=False)
        self.pose_gains = nn.Parameter(torch.tensor([0.5, 1.0, 1.1]).view(3, 1, 1).repeat(1, config.capsules, 1))
        self.mixing = nn.Parameter(torch.zeros(3, config.capsules, config.capsules))  # for degrees 1 to 3
        self.identity = nn.Linear(channels + hidden, config.capsules, bias=False)
        self.identity_norm = nn.BatchNorm1d(config.capsules, affine=False)
        rows, columns = ((2 * torch.arange(count) + 1) / count - 1 for count in self.grid)
        places = torch.stack(torch.meshgrid(columns, rows, torch.zeros(1), indexing="xy"), dim=-1)
        self.places = nn.Buffer(places.view(-1, 3), persistent=False)
        degrees = [degree for degree, size in enumerate(DEGREE_SIZES) for _ in range(size)]
        self.degrees = nn.Buffer(torch.tensor(degrees), persistent=False)
        self.routed_activations = config.routed_activations
        if config.routed_activations:
            self.prior_gain = nn.Parameter(torch.tensor(1.5))
        self.shared_layers = ("input_norm", "reduce", "position_embedding", "neck", "cells")
        if config.pair_layers:
            self.pairs = PairStage(
                config.pair_layers, self.places, config.uncertainty_margin, ranks=config.ranks_rotations
            )
            self.shared_layers += ("pairs",)
        self.train()

    def train(self, mode: bool = True) -> "GeometricProjector":
        for layer in self.neck[:-1]:
            cast(Any, layer.attn).fused_attn = not mode or len(self.position_embedding) >= PLAIN_ATTENTION_TOKENS
        return super().train(mode)

    def forward(self, maps: Tensor, embedding: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self.route(self.parts(maps))

    def _decode(self, maps: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The normalised tokens, the neck's output, and the (N, tokens, 2, 2, values) of each token's cells."""
        tokens = maps.permute(0, 2, 3, 1).flatten(1, 2)
        tokens = self.input_norm(tokens.flatten(0, 1)).view_as(tokens)
        hidden = self.neck(self.reduce(tokens) + positions)
        return tokens, hidden, self.cells(hidden).unflatten(2, (CELLS_A_SIDE, CELLS_A_SIDE, -1))

    def parts(self, maps: Tensor) -> Parts:
        tokens, hidden, cells = self._decode(maps, self.position_embedding)
        seen = at_least_float32(cells[..., 0]).detach().sigmoid().sum((2, 3))
        weights = _shares(seen).unsqueeze(1).to(hidden.dtype)
        appearance = torch.cat([weights @ tokens, weights @ hidden], dim=2).squeeze(1)

        cells = at_least_float32(cells.unflatten(1, maps.shape[2:]).transpose(2, 3).flatten(1, 4))
        logits, offsets, normals, learned, descriptors = cells.split([2, 3, 3, 16, DESCRIPTOR_SIZE], dim=2)
        foreground, confidence = logits.unbind(2)
        # Offsets count from the outline's centre and in units of its radius, so that the framing does not matter.
        shares = _shares(foreground.detach().sigmoid()).unsqueeze(2)
        centred = self.places - (shares * self.places).sum(1, keepdim=True)
        positions = centred + 0.5 * _radius(centred, shares) * offsets
        return Parts(
            foreground, confidence.sigmoid(), normalize(descriptors, dim=2), positions, normals, learned, appearance
        )

    def route(self, parts: Parts) -> tuple[Tensor, Tensor]:
        """Activations (N, C) and poses (N, C, 4, 4)."""
        dtype = self.route_weight.dtype
        logits = self._identity_logits(parts)
        with no_autocast(logits.device):
            seen = parts.foreground.sigmoid()
            positions = parts.positions * self.axis_gains
            positions = positions / _radius(positions, _shares(seen).unsqueeze(2))
            shares = _shares(seen * parts.confidence).unsqueeze(2)
            votes = torch.cat(
                [_vote(positions), _vote(parts.normals), parts.learned_votes, torch.ones_like(shares)], dim=2
            )
            sums, routed = (self._couplings(parts, logits).mT @ (shares * votes)).split([3 * 16, 1], dim=2)
            activations = routed[..., 0] if self.routed_activations else logits.softmax(1)
            poses = (sums.unflatten(2, (-1, 16)) * self.vote_gains[..., self.degrees]).sum(2)
            poses = poses * (routed + EVEN_SHARE / len(self.route_weight)).rsqrt()
            poses = self._mixed(self.pose_norm(poses.flatten(1).to(dtype)).view_as(poses))
        return activations.to(dtype), poses.unflatten(2, (4, 4))

    def routed_weights(self, parts: Parts) -> Tensor:
        """(N, cells, C): the weight that each cell routes to each capsule. Those of one picture sum to 1."""
        logits = self._identity_logits(parts)
        with no_autocast(logits.device):
            return _shares(parts.foreground.sigmoid() * parts.confidence).unsqueeze(2) * self._couplings(parts, logits)

    def _identity_logits(self, parts: Parts) -> Tensor:
        logits = at_least_float32(self.identity_norm(self.identity(parts.appearance)))
        return ACTIVATION_CONTRAST * nn.functional.layer_norm(logits, logits.shape[1:])

    def _couplings(self, parts: Parts, identity_logits: Tensor) -> Tensor:
        """(N, cells, C). With routed activations, what the whole object looks like is a prior for all its parts."""
        logits = parts.descriptors @ at_least_float32(self.route_weight).T
        if self.routed_activations:
            logits = logits + self.prior_gain * identity_logits.unsqueeze(1)
        return logits.softmax(2)

    def _mixed(self, poses: Tensor) -> Tensor:
        """A weighted sum of capsules within one degree still turns as that degree does."""
        invariant, *turning = poses.split(DEGREE_SIZES, dim=2)
        scaled = [gains * values for gains, values in zip(self.pose_gains, turning, strict=True)]
        mixed = [values + mixing @ values for mixing, values in zip(self.mixing, scaled, strict=True)]
        return torch.cat([INVARIANT_GAIN * invariant, *mixed], dim=2)

    def capsule_maps(self, maps: Tensor) -> Tensor:
        """(N, C, h, w): `routed_weights` on the grid of cells."""
        return self.routed_weights(self.parts(maps)).mT.unflatten(2, self.grid)

    def masks(self, maps: Tensor) -> Tensor:
        """(N, 2 h, 2 w). The maps may be smaller than in training."""
        positions = self.position_embedding.T.unflatten(1, [side // CELLS_A_SIDE for side in self.grid])
        positions = nn.functional.interpolate(positions.unsqueeze(0), maps.shape[2:], mode="bilinear")
        logits = at_least_float32(self._decode(maps, positions.flatten(2).mT)[2][..., 0])
        return logits.unflatten(1, maps.shape[2:]).transpose(2, 3).flatten(3).flatten(1, 2).sigmoid()

    def for_pairs(self, maps: Tensor, embedding: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        parts = self.parts(maps)
        return *self.route(parts), parts.packed()

    def inner_features(self, maps: Tensor, embedding: Tensor, wanted: Collection[str]) -> dict[str, Tensor]:
        if not any(name in wanted for name in (PRIMARY, CAPSULE_GRID, CELLS)):
            return {}
        parts = self.parts(maps)
        seen = parts.foreground.sigmoid()
        values = torch.cat([parts.descriptors, parts.positions, parts.normals], dim=2)
        pooled = (_shares(seen).unsqueeze(2) * values).sum(1)
        found = {PRIMARY: pooled, CAPSULE_GRID: torch.cat([seen.unsqueeze(2), values], dim=2)}
        return found | ({CELLS: parts.packed()} if hasattr(self, "pairs") else {})


def _shares(weights: Tensor) -> Tensor:
    return (weights + TINY) / (weights + TINY).sum(1, keepdim=True)


def _radius(vectors: Tensor, shares: Tensor) -> Tensor:
    """(N, 1, 1): the weighted root mean square length."""
    return ((shares * vectors.square()).sum((1, 2), keepdim=True) + 1e-3).sqrt()


def _vote(vectors: Tensor) -> Tensor:
    """(N, cells, 3) to (N, cells, 16): the harmonics of the direction, times the length."""
    lengths = (vectors.square().sum(2, keepdim=True) + 1e-4).sqrt()
    return lengths * harmonics((vectors / lengths).mT).mT
