"""Self-routing (Hahn, Pyeon and Kim, 2019): equations 2 and 3 of the CapsIE paper, without holding all the votes.

Input capsule i votes `weight[i, j] @ poses[i]` for output capsule j. All votes together are gigabytes, and moving them
costs ten times their arithmetic. So votes and couplings are made a few input capsules at a time, used while still in
cache, and made again for the backward pass. The batch is the last axis throughout, which keeps inner loops contiguous.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from capsie_hub.layers.precision import at_least_float32, no_autocast
from capsie_hub.layers.routing.base import TINY, Capsules, Router

# Votes held at once. A CPU wants them in cache; a GPU wants few, large kernels.
CPU_CHUNK_VOTES = 1 << 20
GPU_CHUNK_VOTES = 1 << 26


class SelfRouting(Router):
    """Each input capsule decides from its own pose where its vote goes, so there is nothing to iterate."""

    def __init__(self, inputs: int, outputs: int, pose_values: int = 16) -> None:
        super().__init__(inputs, outputs, pose_values)
        self.route_weight = nn.Parameter(torch.zeros(inputs, outputs, pose_values))
        self.route_bias = nn.Parameter(torch.zeros(inputs, outputs))
        self.pose_weight = nn.Parameter(torch.empty(inputs, outputs, pose_values, pose_values))
        nn.init.kaiming_normal_(self.pose_weight)

    def route(self, activations: Tensor, poses: Tensor) -> Capsules:
        route_weight, route_bias, weight = map(at_least_float32, (self.route_weight, self.route_bias, self.pose_weight))
        activations = (activations / activations.sum(1, keepdim=True)).T.contiguous()  # (I, N)
        poses = poses.permute(1, 2, 0).contiguous()  # (I, C, N)
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or poses.is_meta:
            # A compiler fuses this; a loop it would unroll.
            shares = _couplings(route_weight, route_bias, poses) * activations.unsqueeze(1)
            routed, votes = shares.sum(0), (_votes(weight, poses) * shares.unsqueeze(2)).sum(0)
        else:
            routed, votes = _ChunkedSums.apply(route_weight, route_bias, weight, activations, poses)
        routed_poses = votes / routed.clamp_min(TINY).unsqueeze(1)
        return routed.T.contiguous(), routed_poses.permute(2, 0, 1).contiguous()

    def vote_shares(self, activations: Tensor, poses: Tensor) -> Tensor:
        logits = torch.einsum("ijc,nic->nji", self.route_weight.to(poses), poses) + self.route_bias.T
        return activations.unsqueeze(1) * logits.softmax(1)


def _couplings(route_weight: Tensor, route_bias: Tensor, poses: Tensor) -> Tensor:
    return torch.baddbmm(route_bias.unsqueeze(2), route_weight, poses).softmax(dim=1)  # (I, J, N)


def _votes(weight: Tensor, poses: Tensor) -> Tensor:
    return torch.bmm(weight.flatten(1, 2), poses).unflatten(1, weight.shape[1:3])  # (I, J, D, N)


def _chunks(weight: Tensor, poses: Tensor) -> Iterator[slice]:
    inputs, outputs, pose_values, _ = weight.shape
    budget = CPU_CHUNK_VOTES if poses.is_cpu else GPU_CHUNK_VOTES
    step = max(2, budget // max(1, outputs * pose_values * poses.shape[2]))
    return (slice(start, start + step) for start in range(0, inputs, step))


class _ChunkedSums(torch.autograd.Function):
    """Over i, the sums of shares[i, j] = activations[i] * couplings[i, j], and of shares[i, j] * votes[i, j].

    From (I, J, C), (I, J), (I, J, D, C), (I, N) and (I, C, N), to (J, N) and (J, D, N).
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*inputs)
        route_weight, route_bias, weight, activations, poses = inputs
        total = poses.new_zeros(*weight.shape[1:3], poses.shape[2])
        routed = poses.new_zeros(weight.shape[1], poses.shape[2])
        for part in _chunks(weight, poses):
            shares = _couplings(route_weight[part], route_bias[part], poses[part]).mul_(activations[part].unsqueeze(1))
            routed += shares.sum(0)
            total += _votes(weight[part], poses[part]).mul_(shares.unsqueeze(2)).sum(0)
        return routed, total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, routed_grad: Tensor, total_grad: Tensor) -> tuple[Tensor, ...]:
        route_weight, route_bias, weight, activations, poses = inputs = ctx.saved_tensors
        grads = tuple(tensor.new_empty(tensor.shape) for tensor in inputs)
        route_grad, bias_grad, weight_grad, activations_grad, poses_grad = grads
        routed_grad, total_grad = routed_grad.contiguous(), total_grad.contiguous()
        with no_autocast(poses.device):
            for part in _chunks(weight, poses):
                couplings = _couplings(route_weight[part], route_bias[part], poses[part])
                shares = couplings * activations[part].unsqueeze(1)
                votes = _votes(weight[part], poses[part])
                shares_grad = votes.mul_(total_grad).sum(2).add_(routed_grad)
                votes_grad = torch.mul(shares.unsqueeze(2), total_grad, out=votes).flatten(1, 2)
                torch.bmm(votes_grad, poses[part].mT, out=weight_grad[part].flatten(1, 2))
                torch.bmm(weight[part].flatten(1, 2).mT, votes_grad, out=poses_grad[part])

                torch.sum(couplings.mul_(shares_grad), dim=1, out=activations_grad[part])
                logits_grad = shares_grad.sub_(activations_grad[part].unsqueeze(1)).mul_(shares)  # through the softmax
                torch.sum(logits_grad, dim=2, out=bias_grad[part])
                torch.bmm(logits_grad, poses[part].mT, out=route_grad[part])
                poses_grad[part].baddbmm_(route_weight[part].mT, logits_grad)
        return grads
