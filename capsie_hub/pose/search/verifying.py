"""Render and compare: each proposal is fitted to the edges, drawn, and compared with the photograph token by token."""

from typing import NamedTuple

import numpy as np

from capsie_hub.pose.alignment.matching import agreement
from capsie_hub.pose.alignment.outline import Edges
from capsie_hub.pose.alignment.surface import fit_rendering
from capsie_hub.pose.cameras.geometry import Photograph
from capsie_hub.pose.search.proposing import Proposals
from capsie_hub.pose.target.prepared import Target
from capsie_hub.pose.target.shape import DRAWN_SIZE

ROUGH_STRIDES = (0.036, 0.027)  # of the search for edges, in half widths of the window
ROUGH_TOLERANCES = np.array([3.3, 2.2, 2.2])  # in strides
RANK_WEIGHT = 0.15  # of a candidate's score before it was drawn, beside its agreement


class Candidate(NamedTuple):
    camera_from_shape: np.ndarray
    agreement: float = 0
    score: float = 0
    prior: float = 0  # of its place, where there are several
    proposals: Proposals | None = None  # at its place


def verify(target: Target, photograph: Photograph, proposals: Proposals, prior: float = 0) -> list[Candidate]:
    """Best first."""
    shape, window = target.shape, proposals.window
    # A rendering that is 15 degrees off agrees little better than a wrong one, so each is fitted first.
    renderings = [shape.draw(pose, window, DRAWN_SIZE // 2) for pose in proposals.camera_from_shape]
    edges = Edges(photograph, window, np.mean([render.mask for render in renderings], axis=0) > 0.5)
    for stride, drawn_size in zip(ROUGH_STRIDES, (DRAWN_SIZE // 2, DRAWN_SIZE), strict=True):
        tolerances = stride * ROUGH_TOLERANCES
        fitted = [fit_rendering(photograph, render, tolerances, edges.matches(render, stride)) for render in renderings]
        renderings = [shape.draw(pose, window, drawn_size) for pose in fitted]

    size = target.network.in_whole_patches(target.settings.verify_size)
    detail = photograph.pixels_across(window)
    pictures = [*(render.picture(size, detail=detail) for render in renderings), photograph.crop(window, size)]
    *drawn, seen = target.network.tokens(np.stack(pictures))
    candidates = []
    for render, tokens, rank_score in zip(renderings, drawn, proposals.rank_scores.tolist(), strict=True):
        agreeing = agreement(render, tokens.deep, seen.deep)
        score = agreeing + RANK_WEIGHT * rank_score + prior
        candidates.append(Candidate(render.camera_from_shape, agreeing, score, prior, proposals))
    return sorted(candidates, key=lambda candidate: -candidate.score)
