"""From a rough pose to a precise one, at twice the model's picture size, and how far the result can be trusted."""

import math

import numpy as np
from scipy.special import expit
from torch import Tensor

from capsie_hub.pose.camera import Photograph, Window, moved
from capsie_hub.pose.network import Network
from capsie_hub.pose.search.fitting import Matches, robust_fit
from capsie_hub.pose.search.matching import agreement, token_matches
from capsie_hub.pose.search.outline import Edges, edge_support
from capsie_hub.pose.shape import Drawing, Shape

MARGIN = 1.25
STRIDES = (0.027, 0.018, 0.013)  # of the search for edges, in half widths of the window
TOKEN_TOLERANCES = (0.3, 0.2, 0.12, 0.08, 0.08)
TOKEN_SHARE = 0.1  # of the tokens' matches beside the outline's
SUPPORT_WEIGHT = 0.2  # of the edges' support beside the tokens' agreement, in choosing between poses

# The confidence's logit. The values follow a logistic fit to right poses, wrong ones and absent objects.
AGREEMENT_SLOPE = 15
SUPPORT_SLOPE = 9
BIAS = -9.3
FEW_PIXELS = 48  # across the window. Below that, any blob of the right colour fits
FEW_PIXELS_SLOPE = 4


class Refinement:
    """One round of refining, and a drawing of its result, which both judges it and starts the second round."""

    def __init__(self, network: Network, shape: Shape, photograph: Photograph, rough: np.ndarray) -> None:
        self._network = network
        self._shape = shape
        self._photograph = photograph
        self.window = Window.around(moved(rough, shape.extremes), MARGIN)
        self._size = 2 * network.size
        self._detail = photograph.pixels_across(self.window)
        picture = photograph.crop(self.window, self._size)
        self._seen = self._tokens(picture)
        self.matched, pose = self._round(*self._drawn(rough))
        self._drawing, self._drawn_tokens = self._drawn(pose)
        self._agreement = agreement(self._drawing, self._drawn_tokens, self._seen)
        self._support = edge_support(picture, self._drawing)
        self.score = self._agreement + SUPPORT_WEIGHT * self._support

    def final_pose(self) -> np.ndarray:
        return self._round(self._drawing, self._drawn_tokens)[1]

    def confidence(self, shortfall: float = 0) -> float:
        """Of this pose, or of another whose agreement is lower by `shortfall`."""
        logit = AGREEMENT_SLOPE * (self._agreement - shortfall) + SUPPORT_SLOPE * self._support + BIAS
        return float(expit(logit + FEW_PIXELS_SLOPE * math.log(np.clip(self._detail / FEW_PIXELS, 0.01, 1))))

    def _round(self, drawing: Drawing, drawn: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """The pose after matching tokens, and after fitting the outline too."""
        matches = token_matches(drawing, drawn, self._seen)
        matched = robust_fit(drawing.pose, matches, self.window, TOKEN_TOLERANCES)
        return matched, outlined(self._shape, self._photograph, matched, self.window, matches)

    def _drawn(self, pose: np.ndarray) -> tuple[Drawing, Tensor]:
        drawing = self._shape.draw(pose, self.window)
        return drawing, self._tokens(drawing.picture(self._size, detail=self._detail))

    def _tokens(self, picture: np.ndarray) -> Tensor:
        return self._network.tokens(picture[None], early=True)[0]


def outlined(
    shape: Shape, photograph: Photograph, pose: np.ndarray, window: Window, tokens: Matches | None = None
) -> np.ndarray:
    """The tokens' matches hold what the outline leaves free, such as the turn of a printed can."""
    edges = None
    for stride in STRIDES:
        drawing = shape.draw(pose, window)
        edges = edges or Edges(photograph, window, drawing.mask)
        matches = edges.matches(drawing, stride)
        if tokens is not None:
            share = TOKEN_SHARE * len(matches.points) / (tokens.weights.sum() + 1e-9)
            matches = matches.joined(tokens.scaled(share))
        pose = robust_fit(pose, matches, window, (0.08, 0.04, 0.04))
    return pose
