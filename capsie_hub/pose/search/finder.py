"""From a place in a photograph, or from a whole frame, to a pose of the shape."""

import math
from typing import NamedTuple

import numpy as np

from capsie_hub.pose.camera import Photograph, Place, Window, degrees_between, distinct, moved, rolls
from capsie_hub.pose.network import Look, Network
from capsie_hub.pose.search.fitting import Matches, filling, robust_fit
from capsie_hub.pose.search.locating import FrameTokens, foreground_place, template_words
from capsie_hub.pose.search.matching import agreement, token_matches
from capsie_hub.pose.search.outline import Edges
from capsie_hub.pose.search.ranking import Ranker
from capsie_hub.pose.shape import DRAWN_SIZE, Shape
from capsie_hub.pose.templates import Templates

# These counts are passes of the encoder, and so set the time that an estimate takes.
LOOKS = 6  # at a place, each with another roll
CANDIDATES = 6
REFINEMENTS = 1
WINDOWS = 20  # in a frame without a box
PLACES = 4  # of those, the ones that are verified
PLACE_CANDIDATES = 4

SEPARATION = 30  # degrees between candidates, and between alternatives
ROUGH_STRIDES = (0.036, 0.027)  # of the search for edges, in half widths of the window
FINE_STRIDES = (0.027, 0.018, 0.013)
TOKEN_TOLERANCES = (0.3, 0.2, 0.12, 0.08, 0.08)
TOKEN_SHARE = 0.1  # of the tokens' matches beside the outline's
REFINING_MARGIN = 1.25
WIDER_MARGIN = 1.9
RANK_WEIGHT = 0.15  # of a candidate's score before it was drawn, beside its agreement
WINDOW_WEIGHT = 0.5  # of a window's score in the frame, beside its best template's
ALTERNATIVE_SHARE = 0.85  # of the best candidate's agreement
UP_TOLERANCE = 40  # degrees
EVEN_ODDS = 0.35  # the agreement at which the confidence is a half
ODDS_SLOPE = 18
FOUND = 0.9  # a confidence that ends the search of a frame


class Candidate(NamedTuple):
    pose: np.ndarray
    agreement: float
    rank_score: float

    @property
    def score(self) -> float:
        return self.agreement + RANK_WEIGHT * self.rank_score


class Finding(NamedTuple):
    """Poses are the shape's, and not yet the mesh file's."""

    pose: np.ndarray
    confidence: float
    alternatives: list[tuple[np.ndarray, float]]
    stages: dict[str, np.ndarray]  # the best pose after each


class _Verified(NamedTuple):
    candidates: list[Candidate]  # best first
    stages: dict[str, np.ndarray]


class Finder:
    """It does not change once it is made, so threads can share it. `up` is a unit vector in the shape's frame."""

    def __init__(self, network: Network, shape: Shape, templates: Templates, up: np.ndarray | None = None) -> None:
        self.network = network
        self.shape = shape
        self.templates = templates
        self.up = up
        self._ranker = Ranker(templates, shape.extremes, network.ranking_channels)
        self._words = template_words(templates, network.locating_channels)
        self._is_allowed = np.ones(len(self._ranker.rotations), bool)
        if up is not None and (is_upright := _is_upright(self._ranker.rotations @ up)).any():
            self._is_allowed = is_upright

    def at(self, photograph: Photograph, place: Place) -> Finding:
        return self._finished(photograph, self._verified(photograph, place, CANDIDATES))

    def anywhere(self, frame: FrameTokens) -> Finding:
        photograph = frame.photograph
        tried = []
        for place in self._places(frame)[:PLACES]:
            tried.append(self._verified(photograph, place, PLACE_CANDIDATES))
            if _confidence(tried[-1].candidates[0].agreement) > FOUND:
                break
        # A part of the object may pass for the whole, so the best place is boxed again from further back.
        best = max(tried, key=_best_score).candidates[0]
        wider = Window.around(moved(best.pose, self.shape.extremes), WIDER_MARGIN)
        place = foreground_place(wider, self._look(photograph, [wider]).foreground[0])
        tried.append(self._verified(photograph, place, PLACE_CANDIDATES))
        return self._finished(photograph, max(tried, key=_best_score))

    def _places(self, frame: FrameTokens) -> list[Place]:
        """Best first. The model boxes what it sees in each window, and looks again to compare it with the templates."""
        windows, scores = zip(*frame.windows(self._words, WINDOWS), strict=True)
        foregrounds = self._look(frame.photograph, list(windows)).foreground
        places: list[tuple[Place, float]] = []
        for window, foreground, score in zip(windows, foregrounds, scores, strict=True):
            place = foreground_place(window, foreground)
            if not any(place.is_near(other) for other, _ in places):
                places.append((place, score))
        looks = self._look(frame.photograph, [place.window for place, _ in places])
        totals = []
        for index, (place, score) in enumerate(places):
            look = Look._make(field[index : index + 1] for field in looks)
            ranked = self._ranker.scores(look, np.zeros(1), place.sides).combined
            totals.append(ranked[self._is_allowed].max() + WINDOW_WEIGHT * score)
        return [places[index][0] for index in np.argsort(totals)[::-1]]

    def _look(self, photograph: Photograph, windows: list[Window]) -> Look:
        return self.network.look(np.stack([photograph.crop(window, self.network.size) for window in windows]))

    def _verified(self, photograph: Photograph, place: Place, count: int) -> _Verified:
        """The best-ranked rotations, each fitted to the edges, drawn and compared with the photograph."""
        window = place.window
        angles = np.arange(LOOKS) * 2 * np.pi / LOOKS
        look = self._look(photograph, [Window(roll @ window.turn, window.reach) for roll in rolls(angles)])
        patches, capsules, combined = (
            scores[self._is_allowed] for scores in self._ranker.scores(look, angles, place.sides)
        )
        rotations = self._ranker.rotations[self._is_allowed]
        order = np.argsort(-combined, kind="stable")
        order = order[distinct(rotations[order], count, SEPARATION)]
        by_patches, proposed, *ranked = filling(
            rotations[[patches.argmax(), capsules.argmax(), *order]], self.shape.extremes, place
        )

        # A drawing that is 15 degrees off agrees little better than a wrong one, so each is fitted first.
        drawings = [self.shape.draw(pose, window, DRAWN_SIZE // 2) for pose in ranked]
        edges = Edges(photograph, window, np.mean([drawing.mask for drawing in drawings], axis=0) > 0.5)
        for stride, size in zip(ROUGH_STRIDES, (DRAWN_SIZE // 2, DRAWN_SIZE), strict=True):
            tolerances = stride * np.array([3.3, 2.2, 2.2])
            fitted = [robust_fit(one.pose, edges.matches(one, stride), window, tolerances) for one in drawings]
            drawings = [self.shape.draw(pose, window, size) for pose in fitted]
        detail = photograph.pixels_across(window)
        pictures = np.stack([drawing.picture(self.network.size, detail=detail) for drawing in drawings])
        drawn = self.network.tokens(pictures, early=True)
        seen = look.tokens[0, :, :, : drawn.shape[3]]
        candidates = [
            Candidate(drawing.pose, agreement(drawing, tokens, seen), float(score))
            for drawing, tokens, score in zip(drawings, drawn, combined[order], strict=True)
        ]
        candidates.sort(key=lambda candidate: -candidate.score)
        return _Verified(
            candidates,
            {"patches": by_patches, "proposed": proposed, "ranked": ranked[0], "verified": candidates[0].pose},
        )

    def _finished(self, photograph: Photograph, verified: _Verified) -> Finding:
        best, *others = verified.candidates
        window = Window.around(moved(best.pose, self.shape.extremes), REFINING_MARGIN)
        size = 2 * self.network.size
        seen = self.network.tokens(photograph.crop(window, size)[None], early=True)[0]
        matched = best.pose
        for _ in range(REFINEMENTS):
            drawing = self.shape.draw(matched, window)
            picture = drawing.picture(size, detail=photograph.pixels_across(window))
            matches = token_matches(drawing, self.network.tokens(picture[None], early=True)[0], seen)
            matched = robust_fit(matched, matches, window, TOKEN_TOLERANCES)
        pose = self._outlined(photograph, matched, window, matches)
        agreed = self._agreement(photograph, pose)

        alternatives: list[tuple[np.ndarray, float]] = []
        for other in (other for other in others if other.agreement > ALTERNATIVE_SHARE * abs(best.agreement)):
            outlined = self._outlined(photograph, other.pose, window, None)
            known = np.stack([pose, *(earlier for earlier, _ in alternatives)])
            if degrees_between(known, outlined).min() > SEPARATION:
                alternatives.append((outlined, _confidence(agreed - max(best.agreement - other.agreement, 0))))
        stages = verified.stages | {"matched": matched, "outlined": pose}
        return Finding(pose, _confidence(agreed), alternatives, stages)

    def _outlined(self, photograph: Photograph, pose: np.ndarray, window: Window, tokens: Matches | None) -> np.ndarray:
        """The tokens' matches hold what the outline leaves free, such as the turn of a printed can."""
        edges = None
        for stride in FINE_STRIDES:
            drawing = self.shape.draw(pose, window)
            edges = edges or Edges(photograph, window, drawing.mask)
            matches = edges.matches(drawing, stride)
            if tokens is not None:
                share = TOKEN_SHARE * len(matches.points) / (tokens.weights.sum() + 1e-9)
                matches = matches.joined(tokens.scaled(share))
            pose = robust_fit(pose, matches, window, (0.08, 0.04, 0.04))
        return pose

    def _agreement(self, photograph: Photograph, pose: np.ndarray) -> float:
        window = self.shape.window(pose)
        drawing = self.shape.draw(pose, window)
        picture = drawing.picture(self.network.size, detail=photograph.pixels_across(window))
        pair = np.stack([picture, photograph.crop(window, self.network.size)])
        return agreement(drawing, *self.network.tokens(pair, early=True))


def _best_score(verified: _Verified) -> float:
    return verified.candidates[0].score


def _confidence(agreed: float) -> float:
    return 1 / (1 + math.exp(ODDS_SLOPE * (EVEN_ODDS - agreed)))


def _is_upright(ups: np.ndarray) -> np.ndarray:
    """Whether each (N, 3) direction is about where up is for a level camera, or for one that looks down."""
    pitch = np.arctan2(-ups[:, 2], -ups[:, 1]).clip(0, np.pi / 2)
    return np.asarray(-ups[:, 1] * np.cos(pitch) - ups[:, 2] * np.sin(pitch) > math.cos(math.radians(UP_TOLERANCE)))
