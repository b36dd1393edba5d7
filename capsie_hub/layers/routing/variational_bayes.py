"""Routing by variational Bayes (Ribeiro, Leontidis and Kollias, 2020)."""

import math

import torch
from torch import Tensor, nn

from capsie_hub.layers.routing.agreement import (
    UNIT_ENTROPY,
    Agreement,
    AgreementRouter,
    dot,
    matrix_votes,
    matrix_weight,
    normalized_logistic,
    weighted_sum,
)


class VariationalBayesRouting(AgreementRouter):
    """EM with priors on the mixture, which keep a variance from collapsing. Low posterior entropy activates an output.

    Checked against the authors' code (fabio-deep/Variational-Capsule-Routing), in its diagonal form, with the priors
    alpha = kappa = 1, m = 0, Psi = I and nu = D + 1. Departures: no batch norm on the outputs, so images stay
    independent; responsibilities include the mixing weights and sum to 1; one bias stands for the code's two, which
    only appear as a difference; and activations are divided by their sum.
    """

    def __init__(self, inputs: int, outputs: int, pose_values: int = 16, *, iterations: int = 3) -> None:
        super().__init__(inputs, outputs, pose_values, iterations=iterations)
        self.iterations = iterations
        # Votes start well inside the prior. Larger ones are assigned almost outright, and then little is learned.
        self.pose_weight = matrix_weight(inputs, outputs, pose_values, gain=0.1)
        self.activation_bias = nn.Parameter(torch.zeros(outputs))

    def agree(self, activations: Tensor, poses: Tensor) -> Agreement:
        votes = matrix_votes(self.pose_weight, poses)
        presence = activations.unsqueeze(1)
        values = self.pose_values
        shares = presence.expand(-1, self.outputs, -1) / self.outputs
        ranks = torch.arange(values, device=poses.device)
        for iteration in range(1, self.iterations + 1):
            count = 1 + shares.sum(2, keepdim=True)  # (N, J, 1): both alpha and kappa
            freedom = values + count
            mean = weighted_sum(shares, votes) / count
            squares = (votes - mean.unsqueeze(3)).square()
            # Taken about the posterior mean, the scatter needs no division by a support that may be 0.
            scatter = 1 + weighted_sum(shares, squares) + mean.square()
            log_precision = (_digamma((freedom - ranks) / 2) + math.log(2) - scatter.log()).sum(2, keepdim=True)
            log_mixing = _digamma(count) - _digamma(count.sum(1, keepdim=True))
            if iteration < self.iterations:
                distances = values / count + dot(squares, freedom / scatter)
                shares = presence * (log_mixing + (log_precision - distances) / 2).softmax(1)
        entropy = values * UNIT_ENTROPY - log_precision / 2
        return normalized_logistic(self.activation_bias - (log_mixing.exp() * entropy).squeeze(2)), mean, shares


def _digamma(x: Tensor) -> Tensor:
    """To 1e-9 for x >= 1, by six steps of the recurrence and then the asymptotic series. ONNX has no such operator."""
    far = x + 6
    inverse_square = far.square().reciprocal()
    series = inverse_square * (1 / 12 - inverse_square * (1 / 120 - inverse_square * (1 / 252 - inverse_square / 240)))
    return far.log() - 0.5 / far - series - (x.unsqueeze(-1) + torch.arange(6, device=x.device)).reciprocal().sum(-1)
