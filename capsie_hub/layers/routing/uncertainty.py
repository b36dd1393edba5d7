"""Routing with uncertainty (Ribeiro, Leontidis and Kollias, 2020)."""

import math

import torch
from torch import Tensor, nn
from torch.distributions import Dirichlet, kl_divergence

from capsie_hub.layers.precision import at_least_float32
from capsie_hub.layers.routing.agreement import (
    UNIT_ENTROPY,
    as_shares,
    fit_gaussians,
    in_chunks,
    matrix_votes,
    matrix_weight,
    normalized_logistic,
)
from capsie_hub.layers.routing.base import Capsules, Router

FIRST_CONCENTRATION = 10.0  # at the prior's 1, a connection's noise is as large as its mean


class UncertaintyRouting(Router):
    """Each input's connections are a latent variable with a learned Dirichlet posterior, so nothing iterates.

    Training draws one set of connections for a rank's batch, and eval mode takes their mean. Add `penalty()` to the
    loss. Follows section 3.5 of the survey of Ribeiro et al.; the paper's own equations were not checked. Our choices:
    a flat prior, the posterior's start, a floor under the variance, and activations divided by their sum.
    """

    def __init__(self, inputs: int, outputs: int, pose_values: int = 16) -> None:
        super().__init__(inputs, outputs, pose_values)
        self.pose_weight = matrix_weight(inputs, outputs, pose_values, gain=0.1)
        self.log_concentration = nn.Parameter(torch.full((inputs, outputs), math.log(FIRST_CONCENTRATION)))

    def route(self, activations: Tensor, poses: Tensor) -> Capsules:
        connections = self._posterior().rsample() if self.training else self.log_concentration.to(poses).softmax(1)
        return self._route_along(activations, poses, connections)

    def vote_shares(self, activations: Tensor, poses: Tensor) -> Tensor:
        return as_shares(activations) * self.log_concentration.to(poses).softmax(1).T

    def penalty(self) -> Tensor:
        """KL(posterior || prior), as a mean over the inputs."""
        posterior = self._posterior()
        return kl_divergence(posterior, Dirichlet(torch.ones_like(posterior.concentration), validate_args=False)).mean()

    def _posterior(self) -> Dirichlet:
        return Dirichlet(at_least_float32(self.log_concentration).exp(), validate_args=False)  # checks wait for a GPU

    @in_chunks
    def _route_along(self, activations: Tensor, poses: Tensor, connections: Tensor) -> Capsules:
        shares = as_shares(activations) * connections.T
        mean, variance, _ = fit_gaussians(shares, matrix_votes(self.pose_weight, poses))
        entropy = UNIT_ENTROPY + variance.log().mean(2) / 2
        return normalized_logistic(-self.outputs * shares.sum(2) * entropy), mean
