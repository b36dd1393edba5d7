"""Predictors: `predictor(poses, quaternions)` gives the poses expected after each sample's xyzw rotation."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from capsie_hub.config import ModelConfig
from capsie_hub.layers.linear_systems import solve_positive_definite
from capsie_hub.layers.mlp import mlp
from capsie_hub.rotations import canonical, to_matrix


class Predictor(nn.Module):
    """What every predictor answers for itself."""

    def comparable(self, poses: Tensor) -> Tensor:
        """Poses as they should be compared."""
        return poses

    def solve(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor] | None:
        """The (N, 1, 4) rotations that best turn poses a into b, and (N, 1) cosines. None if it takes a search."""
        return None


class Hypernetwork(nn.Module):
    """A linear map from a change q to a matrix, applied as sum_k q_k (W_k z) without building it."""

    def __init__(self, width: int, components: int = 4) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(components, width, width))  # (component, output, input)
        bound = 1 / math.sqrt(len(self.weight))  # as nn.Linear(4, width * width) starts
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(self, poses: Tensor, changes: Tensor) -> Tensor:
        terms = (poses.flatten(1) @ self.weight.flatten(0, 1).T).unflatten(1, self.weight.shape[:2])
        return (terms * changes.unsqueeze(2)).sum(1).reshape(poses.shape)


class HypernetworkPredictor(Hypernetwork, Predictor):
    """The paper's. The map is odd in q, while q and -q are one rotation."""

    def forward(self, poses: Tensor, quaternions: Tensor) -> Tensor:
        return super().forward(poses, canonical(quaternions))

    def solve(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """A prediction linear in q has one peak: the least-squares q, or else on the allowed half's edge, w = 0."""
        terms = (a.flatten(1) @ self.weight.flatten(0, 1).T).view(len(a), 4, -1).cpu().double()
        terms = normalize(terms, dim=(1, 2))  # type: ignore[arg-type]
        target = normalize(b.flatten(1)).cpu().double()
        gram = terms @ terms.mT + 1e-14 * torch.eye(4)
        overlap = terms @ target[..., None]
        free = normalize(solve_positive_definite(gram, overlap)[..., 0])
        axis = normalize(solve_positive_definite(gram[:, :3, :3], overlap[:, :3])[..., 0])
        edge = nn.functional.pad(axis, (0, 1), value=1e-6)  # at exactly w = 0 the predictor might flip the sign
        rotations = normalize(torch.where(free[:, 3:] > 1e-6, free, edge))[:, None]
        scores = (normalize((rotations @ terms)[:, 0]) * target).sum(1, keepdim=True)
        return rotations.to(a), scores.to(a)


class MLPPredictor(Predictor):
    """EquiMod's: an MLP on the quaternion and the poses, concatenated."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = mlp(4 + width, width)

    def forward(self, poses: Tensor, quaternions: Tensor) -> Tensor:
        return self.layers(torch.cat([canonical(quaternions), poses.flatten(1)], dim=1)).reshape(poses.shape)


class MatrixPredictor(Predictor):
    """EquiCaps': a pose P becomes P R or, if it is 4x4, P [[R, t], [0, 1]], in the object's frame. Nothing to learn."""

    def forward(self, poses: Tensor, quaternions: Tensor, translations: Tensor | None = None) -> Tensor:
        axes, rest = poses[..., :3], poses[..., 3:]
        if translations is not None:
            rest = rest + axes @ translations[:, None, :, None]
        return torch.cat([axes @ to_matrix(quaternions).unsqueeze(1), rest], dim=-1)

    def comparable(self, poses: Tensor) -> Tensor:
        """EquiCaps' loss leaves each pose's length free, so it is scaled to 1."""
        return normalize(poses.flatten(-2), dim=-1).reshape(poses.shape)


class WignerPredictor(Predictor):
    """Turns each 16-value pose as the real spherical harmonics of degree 0 to 3 turn (1 + 3 + 5 + 7). No weights."""

    directions: Tensor
    harmonics_inverse: Tensor

    def __init__(self) -> None:
        super().__init__()
        # Harmonics of turned directions are a fixed linear mix of the unturned ones: Y(R p) = D(R) Y(p). Any well
        # spread directions give the same D by least squares; these lie on a golden-angle spiral.
        index = np.arange(24)
        height = 1 - (2 * index + 1) / len(index)
        azimuth = index * np.pi * (3 - np.sqrt(5))
        radius = np.sqrt(1 - height**2)
        directions = torch.from_numpy(np.stack([radius * np.cos(azimuth), radius * np.sin(azimuth), height]))
        self.register_buffer("directions", directions.float(), persistent=False)
        self.register_buffer("harmonics_inverse", torch.linalg.pinv(harmonics(directions)).float(), persistent=False)

    def matrices(self, quaternions: Tensor) -> Tensor:
        """(N, 4) to the orthogonal, block-diagonal (N, 16, 16) that act on a flattened pose."""
        return harmonics(to_matrix(quaternions) @ self.directions) @ self.harmonics_inverse

    def forward(self, poses: Tensor, quaternions: Tensor) -> Tensor:
        return (poses.flatten(2) @ self.matrices(quaternions).mT).reshape(poses.shape)

    @staticmethod
    def correlation(a: Tensor, b: Tensor) -> Tensor:
        """(N, 256) for poses (N or 1, C, ...): its dot product with a flattened matrix of `matrices` is a cosine.

        That is the cosine between `b` and `a` after the matrix's rotation, since the matrices are orthogonal.
        """
        a, b = (normalize(poses.flatten(1)).unflatten(1, (-1, 16)) for poses in (a, b))
        return (b.mT @ a).flatten(1)


def harmonics(directions: Tensor) -> Tensor:
    """Unit vectors (..., 3, P) to real harmonics (..., 16, P), each with a mean square of 1 on the sphere."""
    x, y, z = directions.unbind(-2)
    squared_scales_and_polynomials = [
        (1, torch.ones_like(x)),
        (3, x),
        (3, y),
        (3, z),
        (15, x * y),
        (15, y * z),
        (5 / 4, 3 * z * z - 1),
        (15, x * z),
        (15 / 4, x * x - y * y),
        (35 / 8, y * (3 * x * x - y * y)),
        (105, x * y * z),
        (21 / 8, y * (5 * z * z - 1)),
        (7 / 4, z * (5 * z * z - 3)),
        (21 / 8, x * (5 * z * z - 1)),
        (105 / 4, z * (x * x - y * y)),
        (35 / 8, x * (x * x - 3 * y * y)),
    ]
    return torch.stack([math.sqrt(scale) * polynomial for scale, polynomial in squared_scales_and_polynomials], dim=-2)


def create_predictor(config: ModelConfig, pose_shape: tuple[int, ...]) -> Predictor | None:
    """The predictor of rotations, if the model has one."""
    if config.predictor == "none" or config.transformation != "rotation":
        return None
    if config.predictor == "hypernetwork":
        return HypernetworkPredictor(math.prod(pose_shape))
    if config.predictor == "mlp":
        return MLPPredictor(math.prod(pose_shape))
    return WignerPredictor() if config.predictor == "wigner" else MatrixPredictor()


def create_hue_predictor(config: ModelConfig, pose_shape: tuple[int, ...]) -> nn.Module | None:
    """It takes (N, 2) changes of floor hue and light hue in place of quaternions."""
    return Hypernetwork(math.prod(pose_shape), 2) if config.transformation == "hue" else None
