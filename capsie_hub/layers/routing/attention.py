"""Routers that assign inputs to outputs by attention."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from capsie_hub.layers.routing.agreement import (
    MIN_SUPPORT,
    Agreement,
    AgreementRouter,
    as_shares,
    dot,
    matrix_votes,
    matrix_weight,
    normalized_logistic,
    vector_votes,
    weighted_sum,
)

INITIAL_GATE_LOGIT = 3.0  # nineteen routes in twenty start open
MIN_ATTENTION = 1e-6  # for an output whose open routes have inactive inputs


class InvertedAttentionRouting(AgreementRouter):
    """Inverted dot-product attention routing (Tsai, Srivastava, Goh and Salakhutdinov, 2020).

    Outputs compete for each input by scaled dot products with its votes. A layer norm takes the place of squashing.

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


class SlotAttentionRouting(AgreementRouter):
    """Slot attention (Locatello et al., 2020) as a layer of capsules.

    Slots compete for the inputs by attention, and a GRU and an MLP update each from the mean of what it won.

    Checked against the authors' code (google-research, slot_attention). Departures: each slot has a learned start and
    not a random one, since output j must mean the same in every image; the position embedding is a learned vector for
    each input; activations weight the attention; and an output's activation is its share of the last attention.
    """

    is_chunked = False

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
        self.mlp = _mlp(pose_values, 2 * pose_values)

    def agree(self, activations: Tensor, poses: Tensor) -> Agreement:
        features = self.input_norm(poses + self.positions)
        presence = as_shares(activations)
        keys, values = self.key(features) / math.sqrt(self.pose_values), self.value(features)
        slots = self.first_slots.to(poses).expand(poses.shape[0], -1, -1)
        for _ in range(self.iterations):
            shares = presence * (self.query(self.slot_norm(slots)) @ keys.mT).softmax(1)  # (N, J, I)
            support = shares.sum(2)
            slots = self._gru(shares @ values / (support.unsqueeze(2) + MIN_SUPPORT), slots)
            slots = slots + self.mlp(self.mlp_norm(slots))
        return support, slots, shares

    def _gru(self, updates: Tensor, slots: Tensor) -> Tensor:
        """nn.GRUCell, which could not compute in more precision than its weights have."""
        reset, keep, new = self.gru_input(updates).chunk(3, dim=2)
        state_reset, state_keep, state_new = self.gru_state(slots).chunk(3, dim=2)
        candidate = (new + (reset + state_reset).sigmoid() * state_new).tanh()
        return candidate + (keep + state_keep).sigmoid() * (slots - candidate)


class StarCapsRouting(AgreementRouter):
    """STAR-Caps: straight-through attentive routing (Ahmed and Torresani, 2019).

    Each route has an attention matrix over its input's one pre-vote, and a gate that opens or closes it outright.

    Gates are drawn in training, with the gradient of a Gumbel softmax, and take their likelier state in eval mode.
    Follows the paper's abstract and section 3.9 of the survey of Ribeiro et al.; the paper's own equations were not
    checked. Our choices: the attention estimator and the gate are one linear layer each, attention is weighted by the
    input's activation and normalised over the open routes, and activations are divided by their sum.
    """

    def __init__(self, inputs: int, outputs: int, pose_values: int = 16) -> None:
        super().__init__(inputs, outputs, pose_values)
        self.pose_weight = matrix_weight(inputs, 1, pose_values, gain=1.0)
        self.attention_weight = nn.Parameter(torch.randn(inputs, outputs, pose_values, pose_values) / pose_values**0.5)
        self.gate_weight = nn.Parameter(torch.zeros(outputs, pose_values, inputs))
        self.gate_bias = nn.Parameter(torch.full((outputs, inputs), INITIAL_GATE_LOGIT))

    def agree(self, activations: Tensor, poses: Tensor) -> Agreement:
        pre_votes = matrix_votes(self.pose_weight, poses)  # (N, 1, D, I)
        attention = vector_votes(self.attention_weight, pre_votes[:, 0].mT).sigmoid()  # (N, J, D, I)
        shares = as_shares(activations) * self._gates((attention * self.gate_weight).sum(2) + self.gate_bias)
        total = weighted_sum(shares, attention)
        # With every route closed the pose is 0 whatever divides it, and a tiny divisor would only blow up the gradient.
        routed = weighted_sum(shares, attention * pre_votes) / (total + MIN_ATTENTION).where(total > 0, 1)
        return normalized_logistic(routed.mean(2)), routed, shares

    def _gates(self, logits: Tensor) -> Tensor:
        if self.training:
            logits = logits + torch.rand_like(logits).logit(eps=1e-6)  # the difference of two Gumbel draws
        soft = logits.sigmoid()
        return (logits > 0).to(soft) + (soft - soft.detach())


class ProtoCapsRouting(AgreementRouter):
    """ProtoCaps (Everett, Zhong and Leontidis, 2023).

    One MLP projects every pose into a shared space, where each output has a prototype. An input casts one vote.

    That much follows the paper's abstract and section 3.8 of the survey of Ribeiro et al.; the paper's own equations
    were not checked. Our choices: the MLP's size, couplings as the softmax of dot products with the prototypes, and
    activations and poses formed from the couplings as in self-routing.
    """

    is_chunked = False

    def __init__(self, inputs: int, outputs: int, pose_values: int = 16) -> None:
        super().__init__(inputs, outputs, pose_values)
        self.project = _mlp(pose_values, 4 * pose_values)
        self.prototypes = nn.Parameter(torch.randn(outputs, pose_values))

    def agree(self, activations: Tensor, poses: Tensor) -> Agreement:
        votes = self.project(poses)  # (N, I, D)
        shares = as_shares(activations) * (self.prototypes.to(votes) @ votes.mT).softmax(1)
        support = shares.sum(2)
        return support, shares @ votes / (support.unsqueeze(2) + MIN_SUPPORT), shares


# These layers compute in their input's precision, so that routing stays in fp32 when a model's weights are halved.
class Linear(nn.Linear):
    def forward(self, values: Tensor) -> Tensor:
        return functional.linear(values, self.weight.to(values), None if self.bias is None else self.bias.to(values))


class LayerNorm(nn.LayerNorm):
    def forward(self, values: Tensor) -> Tensor:
        weight, bias = self.weight.to(values), None if self.bias is None else self.bias.to(values)
        return functional.layer_norm(values, self.normalized_shape, weight, bias, self.eps)


def _mlp(width: int, hidden: int) -> nn.Module:
    return nn.Sequential(Linear(width, hidden), nn.ReLU(), Linear(hidden, width))
