"""Solving small linear systems with plain operators. MPS in torch 2.6 has no solver, nor has ONNX."""

import torch
from torch import Tensor


def solve_positive_definite(matrices: Tensor, targets: Tensor) -> Tensor:
    """For (N, k, k) and (N, k, columns), by Gauss-Jordan elimination, which needs no pivoting for such matrices."""
    size = matrices.shape[1]
    rows = torch.cat([matrices, targets], dim=2)
    for index, unit in enumerate(torch.eye(size, dtype=rows.dtype, device=rows.device)):
        pivot_row = rows[:, index] / rows[:, index, index, None]
        rows = rows - (rows[:, :, index] - unit).unsqueeze(2) * pivot_row.unsqueeze(1)
    return rows[:, :, size:]
