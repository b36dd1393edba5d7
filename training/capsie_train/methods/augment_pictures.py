"""Random zooms, shifts, rolls, flips and colours of labelled pictures, with their labels moved to match."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from capsie_hub.rotations import multiply
from capsie_train.data.views.view_set import NORMAL, POSITION

ROLL = math.radians(14)
LOG_ZOOM = 0.1
SHIFT = 0.08  # in half widths of the picture
LOG_GAIN = 0.2
LOG_SATURATION = 0.3


class Warp(NamedTuple):
    """For each of (objects, pictures): a flip from left to right, and then a roll, a zoom and a shift."""

    flips: Tensor  # -1 where the picture is flipped, and otherwise 1
    rolls: Tensor  # radians, about the camera's z axis
    zooms: Tensor
    shifts: Tensor  # (objects, pictures, 2)

    @classmethod
    def random(cls, objects: int, pictures: int, device: torch.device, *, mirror: bool, moves: bool = True) -> "Warp":
        """All the pictures of one object are flipped or none, so that they still show one object."""
        noise = moves * (2 * torch.rand(objects, pictures, 5, device=device) - 1)
        flips = torch.where((noise[:, :1, 0] < 0) & mirror, -1.0, 1.0).expand(-1, pictures)
        return cls(flips, ROLL * noise[..., 1], (LOG_ZOOM * noise[..., 2]).exp(), SHIFT * noise[..., 3:])

    def of(self, pictures: slice) -> "Warp":
        return Warp._make(values[:, pictures] for values in self)

    def maps(self, maps: Tensor, grid: tuple[int, int]) -> Tensor:
        """(objects, pictures, h, w, channels) to (objects, pictures, rows, columns, channels)."""
        samples = max(1, round(maps.shape[2] / grid[0]))  # along a cell's side, so that a reduction does not alias
        inverse = self._turns().mT / self.zooms[..., None, None]
        matrices = torch.cat([inverse, -inverse @ self.shifts.unsqueeze(3)], dim=3).flatten(0, 1)
        maps = maps.flatten(0, 1).permute(0, 3, 1, 2).float()
        size = [len(maps), 1, samples * grid[0], samples * grid[1]]
        places = functional.affine_grid(matrices, size, align_corners=False)
        edge = 1 - 1 / maps.shape[2]  # the centres of the outer pixels, since MPS cannot pad with the border
        sampled = functional.grid_sample(maps, places.clamp(-edge, edge), align_corners=False)
        return functional.avg_pool2d(sampled, samples).permute(0, 2, 3, 1).unflatten(0, self.rolls.shape)

    def geometry(self, geometry: Tensor, grid: tuple[int, int]) -> Tensor:
        """As `maps`, for channels that begin as those of `Views.geometry` do. The cells come out in one row."""
        cells = self.maps(geometry, grid).flatten(2, 3)
        for vectors in (cells[..., POSITION], cells[..., NORMAL]):
            vectors[..., :2] = vectors[..., :2] @ self._turns().mT
        cells[..., POSITION] *= self.zooms[..., None, None]
        return cells

    def rotations(self, rotations: Tensor) -> Tensor:
        """With M = diag(-1, 1, 1), a flip makes M R M of R, which describes the object's mirror image."""
        x, y, z, w = rotations.unbind(2)
        zeros = torch.zeros_like(x)
        rolls = torch.stack([zeros, zeros, (self.rolls / 2).sin(), (self.rolls / 2).cos()], dim=2)
        return multiply(rolls, torch.stack([x, self.flips * y, self.flips * z, w], dim=2))

    def _turns(self) -> Tensor:
        """(objects, pictures, 2, 2): the flip and the roll."""
        cos, sin = self.rolls.cos(), self.rolls.sin()
        return torch.stack([self.flips * cos, -sin, self.flips * sin, cos], dim=2).unflatten(2, (2, 2))


def recoloured(pictures: Tensor) -> Tensor:
    """Floats (objects, pictures, S, S, 3) from 0 to 255, to uint8 with a random gain and saturation."""
    noise = 2 * torch.rand(2, *pictures.shape[:2], 1, 1, 1, device=pictures.device) - 1
    saturated = pictures.mean(4, keepdim=True).lerp(pictures, (LOG_SATURATION * noise[0]).exp())
    return saturated.mul_((LOG_GAIN * noise[1]).exp()).round_().clamp_(0, 255).to(torch.uint8)
