"""The model's preprocessing as a callable for a torch Dataset."""

from dataclasses import dataclass

import torch

from capsie_hub.images.batches import fit_source
from capsie_hub.images.fit import Resize
from capsie_hub.images.read import ImageSource


@dataclass(frozen=True)
class Transform:
    """One image of any form to a normalised (3, S, S) tensor. It holds no weights, so workers can share it."""

    size: int
    resize: Resize
    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    def __call__(self, image: ImageSource) -> torch.Tensor:
        pixels = torch.from_numpy(fit_source(image, self.size, self.resize)).permute(2, 0, 1)
        mean, std = (255 * torch.tensor(values).view(3, 1, 1) for values in (self.mean, self.std))
        return (pixels - mean) / std
