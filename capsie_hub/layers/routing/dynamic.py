"""Dynamic routing (Sabour, Frosst and Hinton, 2017)."""

import math

import torch
from torch import Tensor, nn

from capsie_hub.layers.routing.agreement import Agreement, AgreementRouter, dot, vector_votes, weighted_sum
from capsie_hub.layers.routing.base import TINY


class DynamicRouting(AgreementRouter):
    """An input's coupling to an output grows with the dot product of its vote and that output's squashed sum.

    Checked against the authors' code (Sarasra/models, research/capsules). There a capsule is one vector, whose length
    is its activation. So here an input's pose is scaled to the length of its activation, and the outputs' lengths are
    divided by their sum. The code's bias on the sum is left out, as in equation 4 of the survey of Ribeiro et al.
    """

    def __init__(self, inputs: int, outputs: int, pose_values: int = 16, *, iterations: int = 3) -> None:
        super().__init__(inputs, outputs, pose_values, iterations=iterations)
        self.iterations = iterations
        spread = outputs / math.sqrt(inputs * pose_values) / 4  # the sums start short, at any size of layer
        self.pose_weight = nn.Parameter(spread * torch.randn(inputs, outputs, pose_values, pose_values))

    def agree(self, activations: Tensor, poses: Tensor) -> Agreement:
        votes = vector_votes(self.pose_weight, poses * (activations.unsqueeze(2) / _length(poses)))
        logits = torch.zeros_like(votes[:, :, 0])
        for iteration in range(1, self.iterations + 1):
            couplings = logits.softmax(1)
            total = weighted_sum(couplings, votes)
            length = _length(total)
            squashed_length = length.square() / (1 + length.square())
            routed = total * (squashed_length / length)
            if iteration < self.iterations:
                logits = logits + dot(votes, routed)
        return (squashed_length / squashed_length.sum(1, keepdim=True)).squeeze(2), routed, couplings

    def vote_shares(self, activations: Tensor, poses: Tensor) -> Tensor:
        return activations.unsqueeze(1) * self.agree(activations, poses)[2]  # here the votes carry the activations


def _length(vectors: Tensor) -> Tensor:
    return vectors.square().sum(2, keepdim=True).clamp_min(TINY).sqrt()
