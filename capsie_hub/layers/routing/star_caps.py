"""STAR-Caps: straight-through attentive routing (Ahmed and Torresani, 2019)."""

import torch
from torch import Tensor, nn

from capsie_hub.layers.routing.agreement import (
    Agreement,
    AgreementRouter,
    as_shares,
    matrix_votes,
    matrix_weight,
    normalized_logistic,
    vector_votes,
    weighted_sum,
)

FIRST_GATE_LOGIT = 3.0  # nineteen routes in twenty start open
LEAST_ATTENTION = 1e-6  # for an output whose open routes have silent inputs


class StarCapsRouting(AgreementRouter):
    """Each route has an attention matrix over its input's one pre-vote, and a gate that opens or closes it outright.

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
        self.gate_bias = nn.Parameter(torch.full((outputs, inputs), FIRST_GATE_LOGIT))

    def agree(self, activations: Tensor, poses: Tensor) -> Agreement:
        pre_votes = matrix_votes(self.pose_weight, poses)  # (N, 1, D, I)
        attention = vector_votes(self.attention_weight, pre_votes[:, 0].mT).sigmoid()  # (N, J, D, I)
        shares = as_shares(activations) * self._gates((attention * self.gate_weight).sum(2) + self.gate_bias)
        total = weighted_sum(shares, attention)
        # With every route closed the pose is 0 whatever divides it, and a tiny divisor would only blow up the gradient.
        routed = weighted_sum(shares, attention * pre_votes) / (total + LEAST_ATTENTION).where(total > 0, 1)
        return normalized_logistic(routed.mean(2)), routed, shares

    def _gates(self, logits: Tensor) -> Tensor:
        if self.training:
            logits = logits + torch.rand_like(logits).logit(eps=1e-6)  # the difference of two Gumbel draws
        soft = logits.sigmoid()
        return (logits > 0).to(soft) + (soft - soft.detach())
