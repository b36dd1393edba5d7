"""Between object-to-camera rotations and azimuth, elevation and roll, for an object with Z up and +Y in front."""

import torch
from torch import Tensor

from capsie_hub.rotations import canonical, inverse, multiply, to_matrix

FRONT_VIEW = (0.0, 0.5**0.5, -(0.5**0.5), 0.0)  # a level camera on the +Y axis, which looks at the origin


def about_axis(axis: Tensor, degrees: Tensor) -> Tensor:
    """(..., 4): turns about a unit vector."""
    half = degrees.deg2rad().unsqueeze(-1) / 2
    return torch.cat([axis * half.sin(), half.cos()], dim=-1)


def from_viewpoints(azimuth: Tensor, elevation: Tensor) -> Tensor:
    """The rotations of level cameras, from degrees. The azimuth grows anticlockwise seen from above."""
    x, _, z = torch.eye(3).to(azimuth)
    turned = multiply(about_axis(x, -elevation), about_axis(z, -azimuth))
    return canonical(multiply(azimuth.new_tensor(FRONT_VIEW), turned))


def to_viewpoints(rotations: Tensor) -> Tensor:
    """(N, 3) degrees: the azimuth from 0 to 360, the elevation, and the clockwise roll of the picture."""
    x, y, z = to_matrix(rotations.double())[:, 2].unbind(1)  # the direction in which the camera looks
    azimuth = torch.atan2(x, -y).rad2deg() % 360
    elevation = torch.atan2(-z, x.hypot(y)).rad2deg()
    rest = canonical(multiply(rotations.double(), inverse(from_viewpoints(azimuth, elevation))))
    roll = 2 * torch.atan2(rest[:, 2], rest[:, 3]).rad2deg()
    return torch.stack([azimuth, elevation, roll], dim=1).float()
