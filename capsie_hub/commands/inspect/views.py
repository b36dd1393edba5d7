"""What a model makes of the pictures to inspect."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from capsie_hub.commands.bulk import printable
from capsie_hub.errors import CapsIEError
from capsie_hub.images.batches import image_batches
from capsie_hub.matching.running import model_batches, run_batches
from capsie_hub.model import CapsIE

PICTURE_SIZE = 224
BATCH = 16


@dataclass(frozen=True)
class Views:
    names: list[str]
    pictures: Tensor  # (N, S, S, 3) uint8: what the model was shown, at any size
    maps: Tensor  # (N, C, h, w)
    activations: Tensor  # (N, C)
    poses: Tensor  # (N, D)
    surfaces: dict[str, Tensor]  # each (N, h, w, values), from the projector's `surface_maps`

    @property
    def routed(self) -> Tensor:
        """(N, C): each capsule's share of a view's routed weight."""
        return self.maps.sum((2, 3))

    @property
    def routing_gives_activations(self) -> bool:
        return torch.allclose(self.routed, self.activations, atol=1e-4)

    def busiest(self, count: int) -> list[int]:
        """By routed weight, since a capsule's activation need not depend on what its map shows."""
        return self.routed.mean(0).argsort(descending=True, stable=True)[:count].tolist()


def read_views(model: CapsIE, files: Sequence[Path], *, crop: bool) -> Views:
    if not model.config.has_capsules:
        raise CapsIEError("This model has no capsules to inspect. Use one like capsie-dino.")

    surface_names: list[str] = []

    def outputs(model: CapsIE, batch: Tensor) -> list[Tensor]:
        features = model.features(batch, embed=False)
        activations, poses = model.head(features)
        surfaces = model.projector.surface_maps(features.maps)
        surface_names[:] = surfaces
        maps = model.projector.capsule_maps(features.maps)
        return [maps, activations, model.comparable(poses).flatten(1), *surfaces.values()]

    inputs = [batch.pixels for batch in model_batches(model, files, batch_size=BATCH, crop=crop)]
    sharper = inputs if crop else [batch.pixels for batch in image_batches(files, PICTURE_SIZE, model.config.resize)]
    names = [printable(file.name) for file in files]
    maps, activations, poses, *surfaces = cast(list[Tensor], run_batches(model, inputs, outputs))
    return Views(names, torch.cat(sharper), maps, activations, poses, dict(zip(surface_names, surfaces, strict=True)))
