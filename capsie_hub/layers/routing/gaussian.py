"""Routers that fit a Gaussian to each output's votes."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributions import Dirichlet, kl_divergence

from capsie_hub.layers.precision import at_least_float32
from capsie_hub.layers.routing.agreement import (
    MIN_SUPPORT,
    Agreement,
    AgreementRouter,
    as_shares,
    dot,
    matrix_votes,
    matrix_weight,
    normalized_logistic,
    weighted_sum,
)

MIN_VARIANCE = 5e-4  # for an output whose votes are all alike
UNIT_ENTROPY = math.log(2 * math.pi * math.e) / 2  # of a Gaussian of variance 1
INITIAL_CONCENTRATION = 10.0  # at the prior's 1, a connection's noise is as large as its mean


class EMRouting(AgreementRouter):
    """EM routing (Hinton, Sabour and Frosst, 2018).

    Fits a diagonal Gaussian to each output's votes. An output is active if they are cheap to describe by it.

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
            mean, variance, squares = _fit_gaussians(shares, votes)
            log_std = variance.log() / 2
            cost = self.outputs * shares.sum(2) * (self.cost_bias + log_std.mean(2))
            logits = (1 - 0.95**iteration) / (1 - 0.95**self.iterations) * (self.activation_bias - cost)
            if iteration < self.iterations:
                log_peak = -nn.functional.softplus(-logits) - log_std.sum(2)
                shares = presence * (log_peak.unsqueeze(2) - dot(squares, 0.5 / variance)).softmax(1)
        return normalized_logistic(logits), mean, shares


class VariationalBayesRouting(AgreementRouter):
    """Routing by variational Bayes (Ribeiro, Leontidis and Kollias, 2020).

    EM with priors on the mixture, which keep a variance from collapsing. Low posterior entropy activates an output.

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
            dof = values + count  # the Wishart's degrees of freedom
            mean = weighted_sum(shares, votes) / count
            squares = (votes - mean.unsqueeze(3)).square()
            # Taken about the posterior mean, the scatter needs no division by a support that may be 0.
            scatter = 1 + weighted_sum(shares, squares) + mean.square()
            log_precision = (_digamma((dof - ranks) / 2) + math.log(2) - scatter.log()).sum(2, keepdim=True)
            log_mixing = _digamma(count) - _digamma(count.sum(1, keepdim=True))
            if iteration < self.iterations:
                distances = values / count + dot(squares, dof / scatter)
                shares = presence * (log_mixing + (log_precision - distances) / 2).softmax(1)
        entropy = values * UNIT_ENTROPY - log_precision / 2
        return normalized_logistic(self.activation_bias - (log_mixing.exp() * entropy).squeeze(2)), mean, shares


class UncertaintyRouting(AgreementRouter):
    """Routing with uncertainty (Ribeiro, Leontidis and Kollias, 2020).

    Each input's connections are a latent variable with a learned Dirichlet posterior, so nothing iterates.

    Training draws one set of connections for a rank's batch, and eval mode takes their mean. Add `penalty()` to the
    loss. Follows section 3.5 of the survey of Ribeiro et al.; the paper's own equations were not checked. Our choices:
    a flat prior, the posterior's start, a floor under the variance, and activations divided by their sum.
    """

    def __init__(self, inputs: int, outputs: int, pose_values: int = 16) -> None:
        super().__init__(inputs, outputs, pose_values)
        self.pose_weight = matrix_weight(inputs, outputs, pose_values, gain=0.1)
        self.log_concentration = nn.Parameter(torch.full((inputs, outputs), math.log(INITIAL_CONCENTRATION)))

    def _agree_with_draws(self) -> Callable[[Tensor, Tensor], Agreement]:
        device = self.pose_weight.device
        drawn_on = "cpu" if self.pose_weight.is_mps else device  # MPS in torch 2.6 cannot draw from a Dirichlet
        connections = self._posterior(drawn_on).rsample().to(device) if self.training else None
        return partial(self.agree, connections=connections)

    def agree(self, activations: Tensor, poses: Tensor, connections: Tensor | None = None) -> Agreement:
        if connections is None:
            connections = self.log_concentration.to(poses).softmax(1)
        shares = as_shares(activations) * connections.T
        mean, variance, _ = _fit_gaussians(shares, matrix_votes(self.pose_weight, poses))
        entropy = UNIT_ENTROPY + variance.log().mean(2) / 2
        return normalized_logistic(-self.outputs * shares.sum(2) * entropy), mean, shares

    def penalty(self) -> Tensor:
        """KL(posterior || prior), as a mean over the inputs."""
        posterior = self._posterior(self.pose_weight.device)
        return kl_divergence(posterior, Dirichlet(torch.ones_like(posterior.concentration), validate_args=False)).mean()

    def _posterior(self, device: torch.device | str) -> Dirichlet:
        concentration = at_least_float32(self.log_concentration).exp().to(device)
        return Dirichlet(concentration, validate_args=False)  # checks wait for a GPU


def _fit_gaussians(shares: Tensor, votes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each output's mean and variance, (N, J, D), and the votes' squared deviations from that mean."""
    weights = shares / (shares.sum(2, keepdim=True) + MIN_SUPPORT)
    mean = weighted_sum(weights, votes)
    squares = (votes - mean.unsqueeze(3)).square()
    return mean, weighted_sum(weights, squares) + MIN_VARIANCE, squares


def _digamma(x: Tensor) -> Tensor:
    """To 1e-9 for x >= 1, by six steps of the recurrence and then the asymptotic series. ONNX has no such operator."""
    far = x + 6
    inverse_square = far.square().reciprocal()
    series = inverse_square * (1 / 12 - inverse_square * (1 / 120 - inverse_square * (1 / 252 - inverse_square / 240)))
    return far.log() - 0.5 / far - series - (x.unsqueeze(-1) + torch.arange(6, device=x.device)).reciprocal().sum(-1)
