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


class Evidence(NamedTuple):
    agreement: float  # of the drawing's tokens with the photograph's
    support: float  # of the outline by the photograph's edges
    pixels: float  # of the photograph, across the window

    @property
    def quality(self) -> float:
        """For choosing between poses in one photograph."""
        return self.agreement + SUPPORT_WEIGHT * self.support


def score(seen: CloseUp, drawn: Rendering) -> Evidence:
    return Evidence(
        agreement(drawn.drawing, drawn.tokens, seen.tokens),
        edge_support(seen.picture, drawn.drawing),
        seen.photograph.pixels_across(seen.window),
    )


def confidence(evidence: Evidence) -> float:
    logit = AGREEMENT_SLOPE * evidence.agreement + SUPPORT_SLOPE * evidence.support + BIAS
    return float(expit(logit + FEW_PIXELS_SLOPE * math.log(np.clip(evidence.pixels / FEW_PIXELS, 0.01, 1))))
