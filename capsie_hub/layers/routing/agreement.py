"""Votes and their statistics, for the routers that must see all of an image's votes at once.

Votes are (N, J, D, I) and shares (N, J, I). The inputs come last because they are many, which makes inner loops long.
"""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from capsie_hub.errors import CapsIEError
from capsie_hub.layers.routing.base import Capsules, Router

# Votes held at once. The backward pass keeps some ten tensors of that size.
CPU_CHUNK_VOTES = 1 << 22
GPU_CHUNK_VOTES = 1 << 26
LEAST_SUPPORT = 1e-8  # for an output that no input chose
LEAST_VARIANCE = 5e-4  # for an output whose votes are all alike
UNIT_ENTROPY = math.log(2 * math.pi * math.e) / 2  # of a Gaussian of variance 1

Route = TypeVar("Route", bound=Callable[..., Capsules])
Agreement = tuple[Tensor, Tensor, Tensor]  # the outputs' activations and poses, and the last shares


def in_chunks(route: Route) -> Route:
    """Run a router's method on a few images at a time, and again for the backward pass, so as not to hold all votes."""

    @functools.wraps(route)
    def chunked(router: Router, activations: Tensor, poses: Tensor, *shared: Any) -> Capsules:
        budget = CPU_CHUNK_VOTES if poses.is_cpu else GPU_CHUNK_VOTES
        images = max(1, budget // (router.inputs * router.outputs * router.pose_values))
        # A traced loop would fix the size of the batch.
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or poses.is_meta or len(poses) <= images:
            return route(router, activations, poses, *shared)
        run = functools.partial(checkpoint, route, use_reentrant=False) if torch.is_grad_enabled() else route
        parts = zip(activations.split(images), poses.split(images), strict=True)
        routed, routed_poses = zip(*(run(router, *part, *shared) for part in parts), strict=True)
        return torch.cat(routed), torch.cat(routed_poses)

    return cast(Route, chunked)


class AgreementRouter(Router):
    """A router whose shares depend on the votes, so that both come from one pass."""

    @abstractmethod
    def agree(self, activations: Tensor, poses: Tensor) -> Agreement: ...

    @in_chunks
    def route(self, activations: Tensor, poses: Tensor) -> Capsules:
        return self.agree(activations, poses)[:2]

    def vote_shares(self, activations: Tensor, poses: Tensor) -> Tensor:
        return self.agree(activations, poses)[2]


def vector_votes(weight: Tensor, poses: Tensor) -> Tensor:
    """weight[i, j] @ poses[i], from (I, J, D, D) and (N, I, D)."""
    return torch.einsum("ijdc,nic->njdi", weight.to(poses), poses).contiguous()


def matrix_votes(weight: Tensor, poses: Tensor) -> Tensor:
    """poses[i] @ weight[i, j] with each pose as a P x P matrix, from (I, J, P, P) and (N, I, P * P)."""
    matrices = poses.unflatten(2, weight.shape[2:])
    return torch.einsum("niab,ijbc->njaci", matrices, weight.to(poses)).flatten(2, 3).contiguous()


def matrix_weight(inputs: int, outputs: int, pose_values: int, *, gain: float) -> nn.Parameter:
    """For `matrix_votes`. Votes start `gain` times as large as the poses."""
    side = math.isqrt(pose_values)
    if side * side != pose_values:
        raise CapsIEError(f"pose_values is {pose_values}, but this router's poses are square. Choose 4, 9, 16, ...")
    return nn.Parameter(torch.randn(inputs, outputs, side, side) * (gain / math.sqrt(side)))


def as_shares(activations: Tensor) -> Tensor:
    """(N, I) to (N, 1, I), summing to 1."""
    return (activations / activations.sum(1, keepdim=True)).unsqueeze(1)


def weighted_sum(shares: Tensor, votes: Tensor) -> Tensor:
    """Over the inputs: (N, J, D)."""
    return (shares.unsqueeze(2) @ votes.mT).squeeze(2)


def dot(votes: Tensor, poses: Tensor) -> Tensor:
    """Of each vote with its output's (N, J, D) pose: (N, J, I)."""
    return (poses.unsqueeze(2) @ votes).squeeze(2)


def fit_gaussians(shares: Tensor, votes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each output's mean and variance, (N, J, D), and the votes' squared deviations from that mean."""
    weights = shares / (shares.sum(2, keepdim=True) + LEAST_SUPPORT)
    mean = weighted_sum(weights, votes)
    squares = (votes - mean.unsqueeze(3)).square()
    return mean, weighted_sum(weights, squares) + LEAST_VARIANCE, squares


def normalized_logistic(logits: Tensor) -> Tensor:
    """sigmoid(logits) over its row's sum, even where every sigmoid underflows."""
    return (-nn.functional.softplus(-logits)).softmax(1)
