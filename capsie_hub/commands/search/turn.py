"""The turn that a search's flags ask for."""

import math

import torch
from torch import Tensor

from capsie_hub.commands.bulk import note
from capsie_hub.errors import CapsIEError
from capsie_hub.rotations import angle_between, as_quaternions

Four = tuple[float, float, float, float]

NO_TURN = (0.0, 0.0, 0.0, 1.0)
LENGTH_TOLERANCE = 0.05  # admits a unit quaternion typed with one or two decimals


def requested_turn(by: str | None, rotation: Four | None, axis_angle: Four | None) -> Tensor | None:
    """(1, 4) xyzw, or None for a search by object. What was understood goes to stderr."""
    if rotation and axis_angle:
        raise CapsIEError("--rotation and --axis-angle are two ways to give one turn. Use one of them.")
    given = _from_axis_angle(axis_angle) if axis_angle else rotation
    if given is None:
        return as_quaternions(NO_TURN) if by == "pose" else None
    if by == "object":
        raise CapsIEError("--by object finds the object at any angle, so it takes no turn. Leave one of them out.")
    turn = as_quaternions(given, name="--rotation")
    degrees = angle_between(turn[0], torch.tensor(NO_TURN))
    x, y, z = torch.nn.functional.normalize(turn[0, :3], dim=0).tolist()
    wanted = f"after a turn of {degrees:.1f} degrees about the axis {x:.2f} {y:.2f} {z:.2f}" if degrees else "as it is"
    note(f"Searching for each query's pose {wanted}.")
    if abs((length := math.hypot(*given)) - 1) > LENGTH_TOLERANCE:
        note(
            f"Warning: --rotation is a quaternion x y z w, whose length is usually 1, and this one's is {length:.3g}. "
            "For an axis and degrees, use --axis-angle."
        )
    return turn


def _from_axis_angle(values: Four) -> Four:
    x, y, z, degrees = values
    if not all(map(math.isfinite, values)) or not (x or y or z):
        raise CapsIEError("--axis-angle takes an axis x y z that is not all zeros, then degrees, such as 0 1 0 30.")
    half = math.radians(degrees) / 2
    scale = math.sin(half) / math.hypot(x, y, z)
    return x * scale, y * scale, z * scale, math.cos(half)
