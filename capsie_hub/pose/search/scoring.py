"""How well a pose explains the photograph, and how far it can be trusted."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from capsie_hub.pose.search.matching import agreement
from capsie_hub.pose.search.outline import edge_support
from capsie_hub.pose.search.refining import CloseUp, Rendering

SUPPORT_WEIGHT = 0.2  # of the edges' support beside the tokens' agreement, in choosing between poses

# The confidence's logit. The values follow a logistic fit to right poses, wrong ones and absent objects.
AGREEMENT_SLOPE = 15
SUPPORT_SLOPE = 9
BIAS = -9.3
FEW_PIXELS = 48  # across the window. Below that, any blob of the right colour fits
FEW_PIXELS_SLOPE = 4
# A thin object looks alike tilted and near, or flat and far. Only its width tells which, and edges are 2 pixels vague.
THIN = 20  # pixels


class Evidence(NamedTuple):
    agreement: float  # of the drawing's tokens with the photograph's
    support: float  # of the outline by the photograph's edges
    pixels: float  # of the photograph, across the window
    width: float  # of the drawing at its narrowest, in pixels of the photograph or of the drawing, whichever are fewer
    is_allowed: bool  # by the range of distances

    @property
    def quality(self) -> float:
        """For choosing between poses in one photograph."""
        return self.agreement + SUPPORT_WEIGHT * self.support if self.is_allowed else -math.inf


def score(seen: CloseUp, drawn: Rendering) -> Evidence:
    mask = drawn.drawing.mask
    pixels = seen.photograph.pixels_across(seen.window)
    return Evidence(
        agreement(drawn.drawing, drawn.tokens, seen.tokens),
        edge_support(seen.picture, drawn.drawing),
        pixels,
        _width(mask) * min(pixels / len(mask), 1),
        seen.photograph.allows(drawn.drawing.camera_from_shape),
    )


def confidence(evidence: Evidence) -> float:
    logit = AGREEMENT_SLOPE * evidence.agreement + SUPPORT_SLOPE * evidence.support + BIAS
    logit += FEW_PIXELS_SLOPE * math.log(np.clip(evidence.pixels / FEW_PIXELS, 0.01, 1))
    settled = -math.expm1(-((evidence.width / THIN) ** 2))
    return float(expit(logit)) * settled * evidence.is_allowed


def _width(mask: np.ndarray) -> float:
    """The shorter axis of the ellipse that has the mask's moments."""
    pixels = np.argwhere(mask)
    return 4 * math.sqrt(abs(np.linalg.eigvalsh(np.cov(pixels.T))[0])) if len(pixels) > 1 else 0.0
