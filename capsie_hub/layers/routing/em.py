"""EM routing (Hinton, Sabour and Frosst, 2018)."""

import torch
from torch import Tensor, nn

from capsie_hub.layers.routing.agreement import (
    Agreement,
    AgreementRouter,
    as_shares,
    dot,
    fit_gaussians,
    matrix_votes,
    matrix_weight,
    normalized_logistic,
)


class EMRouting(AgreementRouter):
    """Fits a diagonal Gaussian to each output's votes. An output is active if they are cheap to describe by it.

    Checked against the authors' code (google-research, capsule_em), which gives the floor under the variance, the
    E-step on logarithms and the schedule 1 - 0.95^t of the inverse temperature. Departures: the cost is a mean over
    pose values, support is relative to an even share, and the schedule ends at 1, so that no constant depends on the
    layer's size. Activations are divided by their sum. The code's damping of the means and its coordinate addition
    are left out.
    """

    def __init__(self, inputs: int, outputs: int, pose_values: int = 16, *, iterations: int = 3) -> None:
        super().__init__(inputs, outputs, pose_values, iterations=iterations)
        self.iterations = iterations
        # Votes start at the variance's floor. Larger ones are assigned almost outright, and then little is learned.
        self.pose_weight = matrix_weight(inputs, outputs, pose_values, gain=0.02)
        self.activation_bias = nn.Parameter(torch.zeros(outputs))  # beta_a
        self.cost_bias = nn.Parameter(torch.zeros(outputs))  # beta_u

    def agree(self, activations: Tensor, poses: Tensor) -> Agreement:
        votes = matrix_votes(self.pose_weight, poses)
        presence = as_shares(activations)
        shares = presence.expand(-1, self.outputs, -1) / self.outputs
        for iteration in range(1, self.iterations + 1):
            mean, variance, squares = fit_gaussians(shares, votes)
            log_spread = variance.log() / 2
            cost = self.outputs * shares.sum(2) * (self.cost_bias + log_spread.mean(2))
            logits = (1 - 0.95**iteration) / (1 - 0.95**self.iterations) * (self.activation_bias - cost)
            if iteration < self.iterations:
                log_peak = -nn.functional.softplus(-logits) - log_spread.sum(2)
                shares = presence * (log_peak.unsqueeze(2) - dot(squares, 0.5 / variance)).softmax(1)
        return normalized_logistic(logits), mean, shares
