"""The stages in order: from a box, from a whole frame, or from a rough pose."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from capsie_hub.pose.cameras.geometry import Photograph, Place, Window, degrees_between
from capsie_hub.pose.search.locating import FrameTokens, box_objects
from capsie_hub.pose.search.proposing import SEPARATION, propose
from capsie_hub.pose.search.refining import EncodedCrop
from capsie_hub.pose.search.scoring import Evidence, score
from capsie_hub.pose.search.verifying import Candidate, verify
from capsie_hub.pose.target.prepared import Target

WIDER_MARGIN = 1.9
MORE_CANDIDATES = 2  # at a second look, whose best rotations are often those of the first
ODDS_WEIGHT = 0.008  # of a place's log odds, beside the agreement of its candidates
ALTERNATIVE_SHARE = 0.8  # of the best candidate's agreement
FOUND = 0.25  # an agreement that ends the search of a frame
LARGER = 1.4  # the least ratio of a whole's size to its part's
RIVAL_GAP = 0.03  # below the best score
RIVAL_DEGREES = 10
RIVAL_OFFSET = 1  # in the shape's radii


class Hypothesis(NamedTuple):
    camera_from_shape: np.ndarray
    confidence: float
    alternatives: Sequence["Hypothesis"] = ()
    stages: Mapping[str, np.ndarray] = {}  # the best pose after each of the earlier ones
    evidence: Evidence | None = None  # by the picture alone


def find_in_box(target: Target, photograph: Photograph, place: Place) -> Hypothesis:
    proposals = propose(target, photograph, place, target.settings.candidates)
    return refine_best(target, photograph, verify(target, photograph, proposals))


def find_among(target: Target, frame: FrameTokens, located: Sequence[tuple[Place, float]]) -> Hypothesis:
    photograph = frame.photograph
    count = target.settings.place_candidates
    untried = list(located)
    candidates = []
    for _ in located[: target.settings.places]:
        place, odds = untried.pop(0)
        proposals = propose(target, photograph, place, count, is_guess=True)
        first, *others = verify(target, photograph, proposals, ODDS_WEIGHT * odds)
        candidates += [first, *others]
        if first.agreement > FOUND and photograph.allows(first.camera_from_shape):
            break
    # A corner of a near object can pass for all of a far one, and a region may be only a part of the object. So the
    # best pose has to beat one for the likeliest region that holds it, and one for its place as seen from further back.
    best = _ranked(photograph, candidates)[0]
    own = target.shape.window(best.camera_from_shape)
    holders = [place for place, _ in untried if _holds(place, own)]
    wider, _ = box_objects(target, frame, [target.shape.window(best.camera_from_shape, WIDER_MARGIN)])
    wholes = holders[:1] + wider
    # Where the object fills the frame, its many parts can take every place, and the likeliest holder is a part too.
    largest = max(holders, key=lambda place: place.window.tan_half_fov, default=None)
    if largest is not None and largest is not holders[0] and best.agreement < FOUND:
        wholes.append(largest)
    for place in wholes:
        proposals = propose(target, photograph, place, count + MORE_CANDIDATES, is_guess=True)
        candidates += verify(target, photograph, proposals, best.prior)
    return refine_best(target, photograph, candidates)


def _holds(place: Place, part: Window) -> bool:
    is_inside = (np.abs(place.window.project(part.turn[2])) < place.sides / 2).all()
    return bool(is_inside and place.window.tan_half_fov > LARGER * part.tan_half_fov)


def refine_best(target: Target, photograph: Photograph, candidates: Sequence[Candidate]) -> Hypothesis:
    """Refined poses are told apart far better than rough ones, so a close runner-up is refined too."""
    first, *others = _ranked(photograph, candidates)
    finalists = []
    for candidate in [first, *(other for other in others if _is_rival(other, first))][: target.settings.finalists]:
        seen = EncodedCrop(target, photograph, candidate.camera_from_shape)
        drawn = seen.draw(seen.refine(seen.draw(candidate.camera_from_shape)))
        finalists.append((score(seen, drawn), candidate, seen, drawn))
    evidence, best, seen, drawn = max(finalists, key=lambda finalist: finalist[0].log_odds)
    camera_from_shape = drawn.render.camera_from_shape
    for done in range(1, target.settings.rounds):
        refined = seen.refine(drawn if done == 1 else seen.draw(camera_from_shape))
        if photograph.allows(refined) == evidence.is_allowed:  # or the evidence would no longer be this pose's
            camera_from_shape = refined

    at_place = [candidate for candidate in candidates if candidate.proposals is best.proposals]
    alternatives: list[Hypothesis] = []
    for other in at_place:
        if other is best or other.agreement <= ALTERNATIVE_SHARE * best.agreement:
            continue
        fitted = seen.fit_outline(other.camera_from_shape)
        known = np.stack([camera_from_shape, *(earlier.camera_from_shape for earlier in alternatives)])
        if degrees_between(known, fitted).min() > SEPARATION and photograph.allows(fitted):
            cues = evidence.cues._replace(agreement=evidence.cues.agreement - max(best.agreement - other.agreement, 0))
            alternatives.append(Hypothesis(fitted, evidence._replace(cues=cues).confidence))
    stages = best.proposals.stages | {"verified": at_place[0].camera_from_shape} if best.proposals else {}
    return Hypothesis(camera_from_shape, evidence.confidence, alternatives, stages, evidence)


def _ranked(photograph: Photograph, candidates: Sequence[Candidate]) -> list[Candidate]:
    """Best first. Those at an impossible distance are left out, unless there are no others."""
    allowed = [candidate for candidate in candidates if photograph.allows(candidate.camera_from_shape)]
    return sorted(allowed or candidates, key=lambda candidate: -candidate.score)


def _is_rival(candidate: Candidate, first: Candidate) -> bool:
    """Whether it scores almost as well, and is turned or placed differently."""
    own, best = candidate.camera_from_shape, first.camera_from_shape
    is_other = np.linalg.norm(own[:3, 3] - best[:3, 3]) > RIVAL_OFFSET or degrees_between(own, best) > RIVAL_DEGREES
    return bool(is_other) and first.score - candidate.score < RIVAL_GAP
