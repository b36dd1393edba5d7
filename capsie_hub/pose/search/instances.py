"""The stages arranged for a picture with depth, and for one that shows the object several times."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from capsie_hub.pose.alignment.surface import depth_evidence, depth_ratio, fit_depth, slide_to_depth
from capsie_hub.pose.cameras.depth import UNIT_ADVICE
from capsie_hub.pose.cameras.geometry import Box, Photograph, Place, degrees_between, transform
from capsie_hub.pose.found import CONFIDENT, SURE
from capsie_hub.pose.search.locating import FrameTokens, locate
from capsie_hub.pose.search.pipeline import Hypothesis, find_among, find_in_box, refine_best
from capsie_hub.pose.search.proposing import Proposals, propose
from capsie_hub.pose.search.refining import EncodedCrop
from capsie_hub.pose.search.scoring import score
from capsie_hub.pose.search.verifying import Candidate, verify
from capsie_hub.pose.search.voting import is_on_shape, voted_poses
from capsie_hub.pose.target.prepared import Target
from capsie_hub.pose.target.shape import Shape

FITTED = 120  # voted poses in a frame, at most
LEAST_SUPPORT = 0.25  # by the depth, of a voted pose that is worth the network's time
SURE_SUPPORT = 0.8  # of one whose points need no other explanation
SUPPORT_GAP = 0.12  # below the best, of the poses that are verified
MOST_MISSES = 4  # places in a row without an instance, after which no more are tried
OTHER_UNIT = 1.8  # a ratio of distances that is no error of the estimate

_shared_frames: ContextVar[dict[tuple[int, int], FrameTokens]] = ContextVar("shared_frames")


@contextmanager
def sharing_one_frame() -> Iterator[None]:
    """Every search in the block is of the same picture, so each model encodes it once for all of its meshes."""
    earlier = _shared_frames.set({})
    try:
        yield
    finally:
        _shared_frames.reset(earlier)


def _encoded(target: Target, photograph: Photograph) -> FrameTokens:
    frames = _shared_frames.get({})
    key = id(target.network.model), target.settings.frame_tokens
    if key not in frames:
        frames[key] = FrameTokens(target.network, photograph, target.settings.frame_tokens)
    frame = copy.copy(frames[key])
    frame.photograph = photograph  # its distances are in this shape's radii
    return frame


def find_one(target: Target, photograph: Photograph, box: Box | None) -> Hypothesis:
    """Depth leads if there is any. The picture alone still finds what the sensor missed, such as a shiny part."""
    hypotheses = []
    if photograph.depth is not None:
        seeds = _seeds(target, photograph, box)
        if box is not None:
            hypotheses.append(_find_at(target, photograph, photograph.place(box), seeds, target.settings.candidates))
        for seed in seeds[: target.settings.places] if box is None else []:
            hypotheses.append(_find_around(target, photograph, seed))
            if hypotheses[-1].confidence >= SURE:
                break
    if all(hypothesis.confidence < SURE for hypothesis in hypotheses):
        plain = photograph.without_depth()
        if box is None:
            frame = _encoded(target, plain)
            hypothesis = find_among(target, frame, locate(target, frame))
        else:
            hypothesis = find_in_box(target, plain, plain.place(box))
        hypotheses.append(_checked_by_depth(target, photograph, hypothesis))
    return max(hypotheses, key=lambda hypothesis: hypothesis.confidence)


def find_all(target: Target, photograph: Photograph) -> list[Hypothesis]:
    """The confident instances, best first. The picture is searched after the depth, which may not show them all."""
    shape = target.shape
    kept: list[Hypothesis] = []

    def keep(hypothesis: Hypothesis) -> bool:
        rivals = [other for other in kept if shape.overlaps(hypothesis.camera_from_shape, other.camera_from_shape)]
        if hypothesis.confidence >= CONFIDENT and all(other.confidence < hypothesis.confidence for other in rivals):
            kept[:] = [*(other for other in kept if not any(other is rival for rival in rivals)), hypothesis]
        return hypothesis.confidence >= CONFIDENT

    misses = 0
    for seed in [] if photograph.depth is None else _seeds(target, photograph, None):
        misses = 0 if keep(_find_around(target, photograph, seed)) else misses + 1
        if misses == MOST_MISSES:
            break
    frame = _encoded(target, photograph.without_depth())
    located = _unexplained(shape, locate(target, frame), kept)
    while located:
        if keep(_checked_by_depth(target, photograph, find_among(target, frame, located))):
            rest = _unexplained(shape, located, kept)
            located = rest if len(rest) < len(located) else located[1:]
        else:
            located = located[target.settings.places :] if kept else []
    return sorted(kept, key=lambda hypothesis: -hypothesis.confidence)


def find_from(target: Target, photograph: Photograph, camera_from_shape: np.ndarray) -> Hypothesis:
    """Refines and scores a pose that is roughly right."""
    if photograph.depth is not None:
        camera_from_shape = slide_to_depth(target.shape, photograph, camera_from_shape)
    refined = refine_best(target, photograph, [Candidate(camera_from_shape)])
    return _rescored_by_depth(target.shape, photograph, refined)


def confidence_of(target: Target, photograph: Photograph, camera_from_shape: np.ndarray) -> float:
    """Scores a pose without moving it."""
    seen = EncodedCrop(target, photograph, camera_from_shape)
    by_picture = score(seen, seen.draw(camera_from_shape)).confidence
    return _rescored_by_depth(target.shape, photograph, Hypothesis(camera_from_shape, by_picture)).confidence


def _checked_by_depth(target: Target, photograph: Photograph, hypothesis: Hypothesis) -> Hypothesis:
    """What the picture alone gave, fitted to the depth unless the fit loses it."""
    if photograph.depth is None:
        return hypothesis
    unfitted = _rescored_by_depth(target.shape, photograph, hypothesis)
    ratio = depth_ratio(target.shape, photograph, hypothesis.camera_from_shape, sigma=np.inf)
    if hypothesis.confidence >= CONFIDENT and not 1 / OTHER_UNIT < ratio < OTHER_UNIT:
        warnings.warn(
            f"The depth is {ratio:.3g} times the distance at which the picture seems to show the object, so its unit "
            f"may not be the mesh's. {UNIT_ADVICE}",
            stacklevel=4,
        )
        return unfitted
    fitted = find_from(target, photograph, hypothesis.camera_from_shape)
    return unfitted if fitted.confidence < CONFIDENT <= unfitted.confidence else fitted


def _unexplained(
    shape: Shape, located: list[tuple[Place, float]], found: list[Hypothesis]
) -> list[tuple[Place, float]]:
    """The places that show none of the found instances, nor a part of one."""

    def shows(place: Place, instance: Place) -> bool:
        offset = np.abs(instance.window.project(place.window.turn[2]))
        is_no_larger = place.window.tan_half_fov < 1.3 * instance.window.tan_half_fov
        return is_no_larger and bool((offset < 0.35 * instance.sides).all())

    instances = [Place.around(transform(hypothesis.camera_from_shape, shape.hull)) for hypothesis in found]
    return [entry for entry in located if not any(shows(entry[0], instance) for instance in instances)]


def _seeds(target: Target, photograph: Photograph, box: Box | None) -> list[np.ndarray]:
    """Voted poses that fit the depth, best first, each on another object."""
    shape = target.shape
    poses, voters = voted_poses(shape, photograph, box)
    is_open = np.array([photograph.allows(pose) and (target.up is None or target.stands(pose)) for pose in poses], bool)
    turns = np.arange(1.0, len(poses) + 1)
    fitted: list[tuple[float, np.ndarray]] = []
    while is_open.any() and len(fitted) < (FITTED if box is None else FITTED // 5):
        index = np.where(is_open, turns, np.inf).argmin()
        pose = fit_depth(shape, photograph, poses[index], is_close=True)
        support = depth_evidence(shape, photograph, pose).support
        fitted.append((support, pose))
        turns[np.linalg.norm(voters - voters[index], axis=1) < 0.5] *= 1.5  # so that other parts get their turn
        is_near = np.linalg.norm((poses - poses[index])[:, :3, 3], axis=1) < 0.3
        is_open &= ~is_near | (degrees_between(poses, poses[index]) > 20)
        if support > SURE_SUPPORT:
            is_open &= ~is_on_shape(shape, pose, voters)
    seeds: list[np.ndarray] = []
    for support, pose in sorted(fitted, key=lambda pair: -pair[0]):
        if support > LEAST_SUPPORT and not any(shape.overlaps(pose, seed) for seed in seeds):
            seeds.append(pose)
    return seeds


def _find_around(target: Target, photograph: Photograph, seed: np.ndarray) -> Hypothesis:
    place = Place.around(transform(seed, target.shape.hull))
    return _find_at(target, photograph, place, [seed], 2 * target.settings.place_candidates)


def _find_at(target: Target, photograph: Photograph, place: Place, seeds: list[np.ndarray], count: int) -> Hypothesis:
    """The network's rotations compete with the seeds, since depth cannot tell which way a print faces."""
    shape = target.shape
    proposals = propose(target, photograph, place, count)
    slid = [slide_to_depth(shape, photograph, pose) for pose in proposals.camera_from_shape]
    poses = np.stack([*(fit_depth(shape, photograph, pose, is_close=False) for pose in slid), *seeds])
    supports = np.array([depth_evidence(shape, photograph, pose).support for pose in poses])
    # A neighbour's pose may fit the depth better, but it leaves much of this box empty.
    outlines = place.window.project(transform(poses, shape.hull))
    supports -= (place.sides / 2 - np.minimum(outlines.max(1), -outlines.min(1)) - 0.25).max(1).clip(0)
    order = np.argsort(-supports, kind="stable")[: min((supports >= supports.max() - SUPPORT_GAP).sum(), count)]
    verified = verify(target, photograph, Proposals(place.window, poses[order], supports[order], {}))
    return _rescored_by_depth(shape, photograph, refine_best(target, photograph, verified))


def _rescored_by_depth(shape: Shape, photograph: Photograph, hypothesis: Hypothesis) -> Hypothesis:
    if photograph.depth is None or not photograph.allows(hypothesis.camera_from_shape):
        return hypothesis
    confidence = depth_evidence(shape, photograph, hypothesis.camera_from_shape).confidence(hypothesis.confidence)
    rescored = (_rescored_by_depth(shape, photograph, other) for other in hypothesis.alternatives)
    alternatives = [other._replace(confidence=min(other.confidence, confidence)) for other in rescored]
    return hypothesis._replace(confidence=confidence, alternatives=alternatives)
