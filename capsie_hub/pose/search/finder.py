"""From a place in a photograph, or from a whole frame, to a pose of the shape."""

import math
from typing import NamedTuple

import numpy as np
from torch.nn.functional import adaptive_avg_pool2d

from capsie_hub.pose.camera import Photograph, Place, Window, degrees_between, distinct, moved, rolls
from capsie_hub.pose.network import Look, Network
from capsie_hub.pose.search.colours import mesh_histogram
from capsie_hub.pose.search.fitting import filling, robust_fit
from capsie_hub.pose.search.locating import FrameTokens, foreground_place, template_words
from capsie_hub.pose.search.matching import agreement
from capsie_hub.pose.search.outline import Edges
from capsie_hub.pose.search.ranking import Ranker
from capsie_hub.pose.search.refining import Refinement, outlined
from capsie_hub.pose.shape import DRAWN_SIZE, Shape
from capsie_hub.pose.templates import Templates

# These counts are passes of the encoder, and so set the time that an estimate takes.
LOOKS = 6  # at a place, each with another roll
CANDIDATES = 16
WINDOWS = 20  # in a frame without a box
PLACES = 4  # of those, the ones that are verified
PLACE_CANDIDATES = 4

SEPARATION = 30  # degrees between candidates, and between alternatives
ROUGH_STRIDES = (0.036, 0.027)  # of the search for edges, in half widths of the window
WIDER_MARGIN = 1.9
RANK_WEIGHT = 0.3  # of a candidate's score before it was drawn, beside its agreement
WINDOW_WEIGHT = 0.5  # of a window's score in the frame, beside its best template's
ALTERNATIVE_SHARE = 0.8  # of the best candidate's agreement
UP_TOLERANCE = 40  # degrees
FOUND = 0.4  # an agreement that ends the search of a frame
RIVAL_GAP = 0.03  # below the best score
RIVAL_DEGREES = 10
RIVAL_OFFSET = 1  # in the shape's radii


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
        self._histogram = mesh_histogram(shape)
        self._is_allowed = np.ones(len(self._ranker.rotations), bool)
        if up is not None and (is_upright := _is_upright(self._ranker.rotations @ up)).any():
            self._is_allowed = is_upright

    def at(self, photograph: Photograph, place: Place) -> Finding:
        return self._finished(photograph, [self._verified(photograph, place, CANDIDATES)])

    def anywhere(self, frame: FrameTokens) -> Finding:
        photograph = frame.photograph
        tried = []
        for place in self._places(frame)[:PLACES]:
            tried.append(self._verified(photograph, place, PLACE_CANDIDATES))
            if tried[-1].candidates[0].agreement > FOUND:
                break
        # A part of the object may pass for the whole, so the best place is boxed again from further back.
        best = max(tried, key=_best_score).candidates[0]
        wider = Window.around(moved(best.pose, self.shape.extremes), WIDER_MARGIN)
        tried.append(self._verified(photograph, self._boxed(frame, [wider])[0], PLACE_CANDIDATES))
        return self._finished(photograph, tried)

    def _places(self, frame: FrameTokens) -> list[Place]:
        """Best first. The model boxes what it sees in each window, and looks again to compare it with the templates."""
        windows, scores = zip(*frame.windows(self._words, self._histogram, WINDOWS), strict=True)
        places: list[tuple[Place, float]] = []
        for place, score in zip(self._boxed(frame, list(windows)), scores, strict=True):
            if not any(place.is_near(other) for other, _ in places):
                places.append((place, score))
        looks = self._look(frame.photograph, [place.window for place, _ in places])
        totals = []
        for index, (place, score) in enumerate(places):
            look = Look._make(field[index : index + 1] for field in looks)
            ranked = self._ranker.scores(look, np.zeros(1), place.sides).combined
            totals.append(ranked[self._is_allowed].max() + WINDOW_WEIGHT * score)
        return [places[index][0] for index in np.argsort(totals)[::-1]]

    def _boxed(self, frame: FrameTokens, windows: list[Window]) -> list[Place]:
        """The object in each window, by the model's mask and the mesh's colours."""
        crops = np.stack([frame.photograph.crop(window, self.network.size) for window in windows])
        by_colour = adaptive_avg_pool2d(frame.colours.chances(self._histogram, crops), self.network.cells)
        foregrounds = self.network.look(crops).foreground + by_colour.flatten(1)
        return [foreground_place(*pair) for pair in zip(windows, foregrounds, strict=True)]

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

    def _finished(self, photograph: Photograph, tried: list[_Verified]) -> Finding:
        """Refined poses are told apart far better than rough ones, so a close runner-up is refined too."""
        entries = sorted(((one, place) for place in tried for one in place.candidates), key=lambda pair: -pair[0].score)
        first = entries[0][0]
        rivals = [entry for entry in entries if _is_rival(entry[0], first)]
        finalists = [entries[0], *rivals[:1]]
        refinements = [Refinement(self.network, self.shape, photograph, one.pose) for one, _ in finalists]
        (best, verified), refinement = max(zip(finalists, refinements, strict=True), key=lambda pair: pair[1].score)
        pose = refinement.final_pose()
        confidence = refinement.confidence()

        alternatives: list[tuple[np.ndarray, float]] = []
        for other in verified.candidates:
            if other is best or other.agreement <= ALTERNATIVE_SHARE * best.agreement:
                continue
            fitted = outlined(self.shape, photograph, other.pose, refinement.window)
            known = np.stack([pose, *(earlier for earlier, _ in alternatives)])
            if degrees_between(known, fitted).min() > SEPARATION:
                alternatives.append((fitted, refinement.confidence(max(best.agreement - other.agreement, 0))))
        return Finding(
            pose, confidence, alternatives, verified.stages | {"matched": refinement.matched, "outlined": pose}
        )


def _is_rival(candidate: Candidate, first: Candidate) -> bool:
    """Whether it scores almost as well, and is turned or placed differently."""
    offset = np.linalg.norm(candidate.pose[:3, 3] - first.pose[:3, 3])
    is_other = offset > RIVAL_OFFSET or degrees_between(candidate.pose, first.pose) > RIVAL_DEGREES
    return bool(is_other) and first.score - candidate.score < RIVAL_GAP


def _best_score(verified: _Verified) -> float:
    return verified.candidates[0].score


def _is_upright(ups: np.ndarray) -> np.ndarray:
    """Whether each (N, 3) direction is about where up is for a level camera, or for one that looks down."""
    pitch = np.arctan2(-ups[:, 2], -ups[:, 1]).clip(0, np.pi / 2)
    return np.asarray(-ups[:, 1] * np.cos(pitch) - ups[:, 2] * np.sin(pitch) > math.cos(math.radians(UP_TOLERANCE)))
