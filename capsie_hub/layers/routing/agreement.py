"""What the routers share, apart from self-routing, which never holds all of an image's votes.

Votes are (N, J, D, I) and shares (N, J, I). The inputs come last because they are many, which makes inner loops long.
"""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from capsie_hub.errors import CapsIEError
from capsie_hub.layers.routing.base import Capsules, Router

# Votes held at once. The backward pass keeps some ten tensors of that size.
CPU_CHUNK_VOTES = 1 << 22
GPU_CHUNK_VOTES = 1 << 26
MIN_SUPPORT = 1e-8  # for an output that no input chose

Agreement = tuple[Tensor, Tensor, Tensor]  # the outputs' activations and poses, and the last shares


class AgreementRouter(Router):
    """A router whose shares and outputs come from one pass."""

    is_chunked = True  # False where an input casts one vote for all outputs, which takes little memory

    @abstractmethod
    def agree(self, activations: Tensor, poses: Tensor) -> Agreement: ...

    def vote_shares(self, activations: Tensor, poses: Tensor) -> Tensor:
        return self.agree(activations, poses)[2]

    def _agree_with_draws(self) -> Callable[[Tensor, Tensor], Agreement]:
        """`agree`, bound to any random draws that all chunks of a batch share."""
        return self.agree

    def route(self, activations: Tensor, poses: Tensor) -> Capsules:
        """A few images at a time, and again for the backward pass, so as not to hold all votes."""
        agree = self._agree_with_draws()
        budget = CPU_CHUNK_VOTES if poses.is_cpu else GPU_CHUNK_VOTES
        images = max(1, budget // (self.inputs * self.outputs * self.pose_values))
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()  # a loop would fix the size of the batch
        if not self.is_chunked or is_traced or poses.is_meta or len(poses) <= images:
            return agree(activations, poses)[:2]
        run = functools.partial(checkpoint, agree, use_reentrant=False) if torch.is_grad_enabled() else agree
        chunks = zip(activations.split(images), poses.split(images), strict=True)
        routed, routed_poses = zip(*(run(*chunk)[:2] for chunk in chunks), strict=True)
        return torch.cat(routed), torch.cat(routed_poses)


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


def normalized_logistic(logits: Tensor) -> Tensor:
    """sigmoid(logits) over its row's sum, even where every sigmoid underflows."""
    return (-nn.functional.softplus(-logits)).softmax(1)
