"""Inverted dot-product attention routing (Tsai, Srivastava, Goh and Salakhutdinov, 2020)."""

import math

from torch import Tensor

from capsie_hub.layers.routing.agreement import (
    Agreement,
    AgreementRouter,
    as_shares,
    dot,
    matrix_votes,
    matrix_weight,
    weighted_sum,
)
from capsie_hub.layers.routing.dense import LayerNorm


class InvertedAttentionRouting(AgreementRouter):
    """Outputs compete for each input by scaled dot products with its votes. A layer norm takes the place of squashing.

    Checked against the authors' code (apple/ml-capsules-inverted-attention-routing), in its form with matrix poses.
    That has no activations. Here an input's activation weights its votes, and an output's is the share of the inputs'
    that its final pose attracts. Concurrent routing, which needs several layers, is left out.
    """

    def __init__(self, inputs: int, outputs: int, pose_values: int = 16, *, iterations: int = 3) -> None:
        super().__init__(inputs, outputs, pose_values, iterations=iterations)
        self.iterations = iterations
        self.pose_weight = matrix_weight(inputs, outputs, pose_values, gain=math.sqrt(outputs / inputs))
        self.norm = LayerNorm(pose_values)

    def agree(self, activations: Tensor, poses: Tensor) -> Agreement:
        votes = matrix_votes(self.pose_weight, poses)
        couplings = votes.new_full((1, self.outputs, 1), 1 / self.outputs)
        for _ in range(self.iterations):
            routed = self.norm(weighted_sum(couplings * activations.unsqueeze(1), votes))
            couplings = dot(votes, routed / math.sqrt(self.pose_values)).softmax(1)
        shares = couplings * as_shares(activations)
        return shares.sum(2), routed, shares
