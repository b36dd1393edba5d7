"""Winograd's F(4x4, 3x3) convolution (Lavin and Gray, 2016), as four matrix products that autograd can follow.

A tile of 4x4 outputs takes 36 multiplications for each pair of channels, in place of 144.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

TILE, TAPS = 4, 3
POINTS = (0, 1, -1, 1 / 2, -2)  # with infinity; these round less than the usual 2 and -2
WINDOW = TILE + TAPS - 1


def winograd_conv(features: Tensor, weight: Tensor) -> Tensor:
    """`conv2d(features, weight, padding=1)` of square maps whose side is a small multiple of 4, channels last."""
    count, channels, side, _ = features.shape
    of_pixels, of_taps, to_pixels = (torch.from_numpy(matrix).to(features) for matrix in _transforms(side))
    pixels = features.permute(2, 3, 0, 1).reshape(side * side, count * channels)
    windows = (of_pixels @ pixels).view(WINDOW**2, -1, channels)  # (36, tiles * N, in)
    kernels = (of_taps @ weight.permute(2, 3, 0, 1).reshape(TAPS**2, -1)).view(WINDOW**2, -1, channels)  # (36, out, in)
    outputs = to_pixels @ torch.bmm(windows, kernels.mT).view(len(of_pixels), -1)
    return outputs.view(side, side, count, -1).permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


@cache
def _transforms(side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cutting the padded map into tiles, and joining them again, are folded into the first and the last matrix."""

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(POINTS, terms, increasing=True), np.eye(terms)[-1]])

    def along_both_axes(matrices: list[np.ndarray]) -> np.ndarray:
        stacked = np.stack(matrices, axis=1)  # (point, tile, pixel)
        return np.einsum("ary,bcx->abrcyx", stacked, stacked).reshape(-1, side * side)

    starts = range(0, side, TILE)
    interpolation = np.linalg.inv(evaluation(WINDOW)).T
    of_pixels = along_both_axes([interpolation @ np.eye(WINDOW, side, start - 1) for start in starts])
    to_pixels = along_both_axes([evaluation(TILE) @ np.eye(TILE, side, start) for start in starts]).T
    return of_pixels, np.kron(evaluation(TAPS), evaluation(TAPS)), to_pixels
