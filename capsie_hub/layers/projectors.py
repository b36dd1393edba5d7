"""The paper's projector and the baselines', and the table of all projectors."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from capsie_hub.config import ModelConfig
from capsie_hub.layers.geometric import GeometricProjector
from capsie_hub.layers.mlp import mlp
from capsie_hub.layers.primary import PrimaryCapsules
from capsie_hub.layers.projector import CAPSULE_GRID, HIDDEN, PRIMARY, Projector
from capsie_hub.layers.routing import create_router


class CapsuleProjector(Projector):
    def __init__(self, config: ModelConfig, map_shape: torch.Size, embedding_size: int) -> None:
        super().__init__()
        channels, height, width = map_shape
        values = config.pose_size**2
        self.pose_shape = (config.capsules, config.pose_size, config.pose_size)
        self.primary = PrimaryCapsules(channels, config.capsules, values, kernel=config.primary_kernel)
        inputs = height * width * config.capsules
        self.routing = create_router(config.routing, inputs, config.capsules, values, config.routing_settings)
        self.pose_norm = (
            nn.BatchNorm1d(config.capsules * values, affine=False) if config.standardize_poses else nn.Identity()
        )

    def forward(self, maps: Tensor, embedding: Tensor | None = None) -> tuple[Tensor, Tensor]:
        activations, poses = self.routing(*self.primary(maps))
        dtype = self.primary.pose_conv.weight.dtype
        return activations.to(dtype), self.pose_norm(poses.flatten(1).to(dtype)).unflatten(1, self.pose_shape)

    def capsule_maps(self, maps: Tensor) -> Tensor:
        """(N, C, h, w): the weight that the primary capsules of each position route to each output capsule."""
        grid = maps.shape[2:]
        activations, poses = self.primary(maps)
        return self.routing.routed_weights(activations, poses, grid.numel()).mT.unflatten(2, grid)

    def inner_features(self, maps: Tensor, embedding: Tensor, wanted: Collection[str]) -> dict[str, Tensor]:
        if PRIMARY not in wanted and CAPSULE_GRID not in wanted:
            return {}
        activations, poses = self.primary(maps)
        pooled = poses.reshape(len(poses), maps.shape[2] * maps.shape[3], -1).mean(1)
        return {PRIMARY: pooled, CAPSULE_GRID: torch.cat([activations.unsqueeze(2), poses], dim=2)}


class MLPProjector(Projector):
    """The baselines': an invariant MLP, an equivariant one, both or neither, on the embedding or the map."""

    def __init__(self, config: ModelConfig, map_shape: torch.Size, embedding_size: int) -> None:
        super().__init__()
        width = config.projector_width
        has_equivariant = config.predictor != "none"
        has_invariant = not has_equivariant if config.projector == "mlp" else config.projector != "none"
        self.pose_shape = (width,)
        self.reads_map = bool(config.map_size)
        inputs = map_shape.numel() if self.reads_map else embedding_size
        self.equivariant_start = inputs // 2 if config.projector == "split" else 0
        self.invariant_end = self.equivariant_start or inputs
        self.invariant = mlp(self.invariant_end, width) if has_invariant else None
        self.equivariant = mlp(inputs - self.equivariant_start, width) if has_equivariant else None

    def forward(self, maps: Tensor, embedding: Tensor | None = None) -> tuple[Tensor | None, Tensor | None]:
        return self._through(slice(None), maps, embedding)

    def inner_features(self, maps: Tensor, embedding: Tensor, wanted: Collection[str]) -> dict[str, Tensor]:
        if not any(name in wanted for name in HIDDEN):
            return {}
        layers = zip(HIDDEN, self._through(slice(3), maps, embedding), strict=True)  # up to the first ReLU
        return {name: values for name, values in layers if values is not None}

    def _through(self, layers: slice, maps: Tensor, embedding: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        if self.reads_map:
            embedding = maps.flatten(1)
        elif embedding is None:
            embedding = maps.mean((2, 3))
        return (
            None if self.invariant is None else self.invariant[layers](embedding[:, : self.invariant_end]),
            None if self.equivariant is None else self.equivariant[layers](embedding[:, self.equivariant_start :]),
        )


PROJECTORS: dict[str, Callable[[ModelConfig, torch.Size, int], Any]] = {
    "capsule": CapsuleProjector,
    "geometric": GeometricProjector,
    **dict.fromkeys(("mlp", "split", "dual", "none"), MLPProjector),
}
