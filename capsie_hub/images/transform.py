"""The model's preprocessing as a callable for a torch Dataset."""

from dataclasses import dataclass

import torch

from capsie_hub.errors import CapsIEError
from capsie_hub.images.batches import Images, image_batches
from capsie_hub.images.fit import Resize


@dataclass(frozen=True)
class Transform:
    """One image of any form to a normalised (3, S, S) tensor. It holds no weights, so workers can share it."""

    size: int
    resize: Resize
    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    def __call__(self, image: Images) -> torch.Tensor:
        batch = next(image_batches(image, self.size, self.resize, batch_size=2), None)
        if batch is None or len(batch.pixels) != 1:
            raise CapsIEError("transform takes exactly one image. For a folder or a batch, call it on each image.")
        mean, std = (255 * torch.tensor(values).view(3, 1, 1) for values in (self.mean, self.std))
        return (batch.pixels[0].permute(2, 0, 1) - mean) / std
