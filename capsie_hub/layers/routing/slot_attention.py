"""Slot attention (Locatello et al., 2020) as a layer of capsules."""

import math

import torch
from torch import Tensor, nn

from capsie_hub.layers.routing.agreement import LEAST_SUPPORT, Agreement, as_shares
from capsie_hub.layers.routing.base import Capsules, Router
from capsie_hub.layers.routing.dense import LayerNorm, Linear, perceptron


class SlotAttentionRouting(Router):
    """Slots compete for the inputs by attention, and a GRU and an MLP update each from the mean of what it won.

    Checked against the authors' code (google-research, slot_attention). Departures: each slot has a learned start and
    not a random one, since output j must mean the same in every image; the position embedding is a learned vector for
    each input; activations weight the attention; and an output's activation is its share of the last attention.
    """

    def __init__(self, inputs: int, outputs: int, pose_values: int = 16, *, iterations: int = 3) -> None:
        super().__init__(inputs, outputs, pose_values, iterations=iterations)
        self.iterations = iterations
        self.first_slots = nn.Parameter(torch.randn(outputs, pose_values))
        self.positions = nn.Parameter(torch.zeros(inputs, pose_values))
        self.input_norm = LayerNorm(pose_values)
        self.mlp_norm = LayerNorm(pose_values)
        self.slot_norm = LayerNorm(pose_values, bias=False)  # a shift of all queries cancels in the softmax
        self.query, self.key, self.value = (Linear(pose_values, pose_values, bias=False) for _ in range(3))
        self.gru_input, self.gru_state = (Linear(pose_values, 3 * pose_values) for _ in range(2))
        self.mlp = perceptron(pose_values, 2 * pose_values)

    def route(self, activations: Tensor, poses: Tensor) -> Capsules:
        return self._attend(activations, poses)[:2]

    def vote_shares(self, activations: Tensor, poses: Tensor) -> Tensor:
        return self._attend(activations, poses)[2]

    def _attend(self, activations: Tensor, poses: Tensor) -> Agreement:
        features = self.input_norm(poses + self.positions)
        presence = as_shares(activations)
        keys, values = self.key(features) / math.sqrt(self.pose_values), self.value(features)
        slots = self.first_slots.to(poses).expand(poses.shape[0], -1, -1)
        for _ in range(self.iterations):
            shares = presence * (self.query(self.slot_norm(slots)) @ keys.mT).softmax(1)  # (N, J, I)
            support = shares.sum(2)
            slots = self._gru(shares @ values / (support.unsqueeze(2) + LEAST_SUPPORT), slots)
            slots = slots + self.mlp(self.mlp_norm(slots))
        return support, slots, shares

    def _gru(self, updates: Tensor, slots: Tensor) -> Tensor:
        """nn.GRUCell, which could not compute in more precision than its weights have."""
        reset, keep, new = self.gru_input(updates).chunk(3, dim=2)
        state_reset, state_keep, state_new = self.gru_state(slots).chunk(3, dim=2)
        candidate = (new + (reset + state_reset).sigmoid() * state_new).tanh()
        return candidate + (keep + state_keep).sigmoid() * (slots - candidate)
