"""Self-routing (Hahn, Pyeon and Kim, 2019): equations 2 and 3 of the CapsIE paper."""

import torch
from torch import Tensor, nn

from capsie_hub.layers.precision import at_least_float32
from capsie_hub.layers.routing.base import TINY, Capsules, Router
from capsie_hub.layers.routing.votes import sum_votes


class SelfRouting(Router):
    """Each input capsule decides from its own pose where its vote goes, so there is nothing to iterate."""

    def __init__(self, inputs: int, outputs: int, pose_values: int = 16) -> None:
        super().__init__(inputs, outputs, pose_values)
        self.route_weight = nn.Parameter(torch.zeros(inputs, outputs, pose_values))
        self.route_bias = nn.Parameter(torch.zeros(inputs, outputs))
        self.pose_weight = nn.Parameter(torch.empty(inputs, outputs, pose_values, pose_values))
        nn.init.kaiming_normal_(self.pose_weight)

    def route(self, activations: Tensor, poses: Tensor) -> Capsules:
        route_weight, route_bias, pose_weight = map(
            at_least_float32, (self.route_weight, self.route_bias, self.pose_weight)
        )
        activations = (activations / activations.sum(1, keepdim=True)).T.contiguous()  # (I, N)
        poses = poses.permute(1, 2, 0).contiguous()  # (I, C, N)
        routed, votes = sum_votes(route_weight, route_bias, pose_weight, activations, poses)
        routed_poses = votes / routed.clamp_min(TINY).unsqueeze(1)
        return routed.T.contiguous(), routed_poses.permute(2, 0, 1).contiguous()

    def vote_shares(self, activations: Tensor, poses: Tensor) -> Tensor:
        logits = torch.einsum("ijc,nic->nji", self.route_weight.to(poses), poses) + self.route_bias.T
        return activations.unsqueeze(1) * logits.softmax(1)
