"""Muon (Jordan et al., 2024) for weight matrices, beside Adam for the rest.

torch's and timm's versions always orthogonalise in bfloat16, which most CPUs only emulate, many times more slowly.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # the published coefficients, for five steps
UPDATE_SIZE = 0.2  # the root mean square of an update, about Adam's, so that one learning rate serves both


class MuonAndAdam(torch.optim.AdamW):
    """Like a fused optimiser, it changes nothing where `found_inf` is 1, and does not wait to read that."""

    def __init__(
        self, groups: Any, matrices: Sequence[nn.Parameter], rate: float, decay: float, bf16: bool = False
    ) -> None:
        super().__init__(groups, rate, betas=(0.9, 0.98), weight_decay=decay, fused=True)
        self.matrices = set(matrices)
        self.bf16 = bf16

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        skips = getattr(self, "found_inf", self.param_groups[0]["params"][0].new_zeros(()))
        takes = 1 - skips
        for group in self.param_groups:
            for weight in group["params"]:
                if weight in self.matrices and weight.grad is not None:
                    if not self.state[weight]:  # Adam's loader expects a step in every weight's state
                        self.state[weight] = {"step": torch.zeros(()), "momentum": torch.zeros_like(weight)}
                    average = self.state[weight]["momentum"]
                    gradient = torch.where(skips > 0, average, weight.grad)  # which leaves the average as it is
                    average.lerp_(gradient, 1 - MOMENTUM)
                    ahead = gradient.lerp(average, MOMENTUM)
                    update = orthogonalised(ahead.bfloat16() if self.bf16 else ahead)
                    weight.mul_(1 - takes * group["lr"] * group["weight_decay"])
                    weight.addcmul_(update, takes, value=-group["lr"] * UPDATE_SIZE * math.sqrt(max(weight.shape)))
                    weight.grad = None  # so that Adam passes it over
        super().step()


def orthogonalised(matrix: Tensor) -> Tensor:
    """About the nearest matrix whose singular values are all 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    a, b, c = NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix
