"""What every projector answers for itself."""

from collections.abc import Collection

from torch import Tensor, nn

PRIMARY = "primary"  # (N, D): the primary capsules, averaged over the picture
CAPSULE_GRID = "capsule-grid"  # (N, positions * types, 1 + pose values): each primary capsule's activation and pose
CELLS = "cells"  # (N, cells, values): what a pair stage reads
HIDDEN = ("invariant-hidden", "equivariant-hidden")  # the first layers of the baselines' MLPs


class Projector(nn.Module):
    """`projector(maps, embedding)` gives the invariant and the equivariant output. Either may be None."""

    pose_shape: tuple[int, ...]
    shared_layers: tuple[str, ...] = ()  # those that do not depend on the number of capsules
    finds_object = False  # whether it has `masks`

    def inner_features(self, maps: Tensor, embedding: Tensor, wanted: Collection[str]) -> dict[str, Tensor]:
        """For probes: at least those of the wanted features, named above, that this projector has."""
        return {}

    def for_pairs(self, maps: Tensor, embedding: Tensor) -> tuple[Tensor | None, Tensor, Tensor | None]:
        """Both outputs, and the `CELLS` if the votes are geometric."""
        invariant, poses = self(maps, embedding)
        return invariant, poses, None
