"""ProtoCaps (Everett, Zhong and Leontidis, 2023)."""

import torch
from torch import Tensor, nn

from capsie_hub.layers.routing.agreement import LEAST_SUPPORT, as_shares
from capsie_hub.layers.routing.base import Capsules, Router
from capsie_hub.layers.routing.dense import perceptron


class ProtoCapsRouting(Router):
    """One MLP projects every pose into a shared space, where each output has a prototype. An input casts one vote.

    That much follows the paper's abstract and section 3.8 of the survey of Ribeiro et al.; the paper's own equations
    were not checked. Our choices: the MLP's size, couplings as the softmax of dot products with the prototypes, and
    activations and poses formed from the couplings as in self-routing.
    """

    def __init__(self, inputs: int, outputs: int, pose_values: int = 16) -> None:
        super().__init__(inputs, outputs, pose_values)
        self.project = perceptron(pose_values, 4 * pose_values)
        self.prototypes = nn.Parameter(torch.randn(outputs, pose_values))

    def route(self, activations: Tensor, poses: Tensor) -> Capsules:
        votes = self.project(poses)  # (N, I, D)
        shares = self._shares(activations, votes)
        support = shares.sum(2)
        return support, shares @ votes / (support.unsqueeze(2) + LEAST_SUPPORT)

    def vote_shares(self, activations: Tensor, poses: Tensor) -> Tensor:
        return self._shares(activations, self.project(poses))

    def _shares(self, activations: Tensor, votes: Tensor) -> Tensor:
        return as_shares(activations) * (self.prototypes.to(votes) @ votes.mT).softmax(1)
