"""Comparing the tokens of a rendering with those of the photograph, through the same window.

Tokens are (side, side, channels).
"""

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import softmax
from torch import Tensor
from torch.nn.functional import normalize

from capsie_hub.pose.alignment.fitting import Matches
from capsie_hub.pose.cameras.geometry import cell_places
from capsie_hub.pose.target.shape import Rendering

LEAST_COVER = 0.2  # of a token that is matched
REACH = 2  # in tokens
SHIFT_PENALTY = 0.005  # off the cosine for each squared token of movement, which breaks ties
GAIN = 1.4  # tokens also encode their place, so that a match covers only part of the way
TEMPERATURE = 0.15
LEAST_VARIANCE = 0.15  # of a match's place, in square tokens
NEIGHBOURS = np.stack(np.meshgrid([-1, 0, 1], [-1, 0, 1]), axis=2).reshape(9, 2)  # across and down


def agreement(render: Rendering, drawn: Tensor, seen: Tensor) -> float:
    """The mean squared cosine between the tokens that the shape covers, after subtracting the rendering's mean token.

    Negative cosines count as zero. With the squares, a good fit that is partly hidden beats a fair fit of the whole.
    """
    weights = _weights(render.cells(len(seen))[0])
    mean = weights @ drawn.flatten(0, 1)
    return float(weights @ torch.cosine_similarity(drawn - mean, seen - mean, dim=2).flatten().relu().square())


def share_in_place(render: Rendering, drawn: Tensor, seen: Tensor) -> float:
    """The share of the shape's tokens whose best match in all of the window is at most a token away."""
    side = len(seen)
    weights = _weights(render.cells(side)[0])
    places = cell_places(side)
    steps = np.abs(places[_cosines(drawn, seen, weights).argmax(1)] - places).max(1) * side / 2
    return float(weights.numpy() @ (steps < 1.5))


def token_matches(render: Rendering, drawn: Tensor, seen: Tensor) -> Matches:
    """Where each token on the shape is in the photograph, to a fraction of a token."""
    side = len(seen)
    cover, points = render.cells(side)
    cells = np.flatnonzero(cover >= LEAST_COVER * cover.max())
    volume = _by_shift(_cosines(drawn, seen, _weights(cover)), cells, side)
    shifts = np.arange(-REACH, REACH + 1)
    inner = volume[:, 1:-1, 1:-1] - SHIFT_PENALTY * (shifts[:, None] ** 2 + shifts**2)
    rows, columns = np.divmod(inner.reshape(len(cells), -1).argmax(1), len(shifts))
    around = sliding_window_view(volume, (3, 3), axis=(1, 2))[np.arange(len(cells)), rows, columns].reshape(-1, 9)

    peak = around[:, [4]]
    before, after = around[:, [3, 1]], around[:, [5, 7]]
    fractions = (after - before) / (2 * np.maximum(peak - np.minimum(before, after), 1e-3))  # the tip of a V
    flow = np.stack([shifts[columns], shifts[rows]], axis=1) + fractions.clip(-0.5, 0.5)
    shares = softmax(np.minimum(around - peak, 0) / TEMPERATURE, axis=1)
    spread = NEIGHBOURS - (shares @ NEIGHBOURS)[:, None]
    covariances = (shares[:, :, None] * spread).swapaxes(1, 2) @ spread + LEAST_VARIANCE * np.eye(2)
    matches = Matches(points[cells], cell_places(side)[cells] + GAIN * flow * 2 / side, np.linalg.inv(covariances))
    return matches.scaled(cover[cells] * np.maximum(peak[:, 0], 0))


def _cosines(drawn: Tensor, seen: Tensor, weights: Tensor) -> np.ndarray:
    """(drawn tokens, seen tokens), after subtracting each picture's own mean over the shape."""
    drawn, seen = (normalize(tokens - weights @ tokens) for tokens in (drawn.flatten(0, 1), seen.flatten(0, 1)))
    return (drawn @ seen.T).numpy()


def _weights(cover: np.ndarray) -> Tensor:
    return normalize(torch.tensor(cover), p=1, dim=0)


def _by_shift(cosines: np.ndarray, cells: np.ndarray, side: int) -> np.ndarray:
    """(cells, shift down, shift across): the mean of looking from the rendering and of looking from the photograph.

    Tokens on the outline resemble their inner neighbours more than their outer ones. Matched one way only, they all
    move inwards, and the object comes out too far away. Between the two ways this cancels.
    """
    indices = np.pad(np.arange(side**2).reshape(side, side), REACH + 1, "reflect")
    shifted = sliding_window_view(indices, (2 * REACH + 3,) * 2)[np.divmod(cells, side)]
    own = cells[:, None, None]
    return np.asarray((cosines[own, shifted] + cosines[shifted[:, ::-1, ::-1], own]) / 2)
