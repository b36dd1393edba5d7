"""When the network checks a followed pose, and how a lost object is found again."""

from functools import partial

import numpy as np
from scipy.special import logit

from capsie_hub.pose.cameras.geometry import Box, Photograph, degrees_between, rigid
from capsie_hub.pose.found import CONFIDENT, SURE
from capsie_hub.pose.search.instances import confidence_of, find_from, find_one
from capsie_hub.pose.search.pipeline import Hypothesis
from capsie_hub.pose.target.prepared import Target
from capsie_hub.pose.tracking.local import Keyframe, LocalTracker

CHECK_EVERY = 20  # frames, while the view changes
# Frames between searches, by whether the local tracker still holds on to something.
LONGEST_WAITS = {False: 8, True: 60}
DROP = 0.5  # of the recent inliers. With fewer, the network checks the pose at once
MOST_SEARCHES = 3  # of one frame, if they keep finding other instances
SAME_DEGREES = 45
ALIKE = 1.5  # between the logits of two poses that fit about equally


class Tracker:
    """The state of one video, which does not grow with its length."""

    confidence: float
    _checked: Keyframe  # the local tracker's, when the network last looked
    _recent_inliers: float  # the most since about then
    _age: int  # frames since the network last looked
    _wait: int  # the age at which it looks again

    def __init__(self, target: Target, photograph: Photograph, start: np.ndarray | None, box: Box | None) -> None:
        self._target = target
        self._last_seen: tuple[Photograph, np.ndarray] | None = None  # with a confident pose
        found = find_one(target, photograph, box) if start is None else find_from(target, photograph, start)
        if start is not None and (given := confidence_of(target, photograph, start)) > found.confidence:
            found = Hypothesis(start, given)
        self._restart(photograph, found.camera_from_shape, found.confidence)
        self._is_held = found.confidence >= CONFIDENT or start is not None or box is not None
        self._trusted = found.camera_from_shape if self._is_held else None  # a mere guess is not followed

    @property
    def camera_from_shape(self) -> np.ndarray:
        return self._local.camera_from_shape

    def update(self, photograph: Photograph) -> None:
        was_held = self._is_held
        is_followed = self._trusted is not None and self._local.follow(photograph)
        self._is_held = is_followed and photograph.allows(self.camera_from_shape)
        self._age += 1
        inliers = self._local.inliers
        self._recent_inliers = max(self._recent_inliers, inliers)
        is_confident = self.confidence >= CONFIDENT
        # A keyframe that was checked confirms the pose while it matches, even if most of a still object is hidden.
        is_confirmed = is_confident and self._local.keyframe is self._checked and self._local.matches_keyframe
        is_only_hidden = is_confirmed and self._local.is_still
        has_dropped = is_confident and not is_only_hidden and inliers < DROP * self._recent_inliers
        if self._is_held and is_confident and not has_dropped:
            self._last_seen = photograph, self.camera_from_shape
        if self._is_held == was_held and not has_dropped and (is_confirmed or self._age < self._wait):
            return
        self._age = 0
        self._recent_inliers = (self._recent_inliers + inliers) / 2  # so that a deep drop is checked more than once
        self._checked = self._local.keyframe
        self.confidence = confidence_of(self._target, photograph, self.camera_from_shape)
        if self.confidence >= CONFIDENT and self._is_held:
            self._trusted = self.camera_from_shape
            self._wait = CHECK_EVERY
            self._failures = 0
            return
        pose, confidence, *_ = self._recovered(photograph)
        if confidence >= CONFIDENT:
            self._restart(photograph, pose, confidence)
        else:
            self._failures = min(self._failures + 1, 10)
            self._wait = min(2**self._failures * (2 if self._is_held else 1), LONGEST_WAITS[self._is_held])
            self.confidence = min(self.confidence, confidence)

    def _restart(self, photograph: Photograph, camera_from_shape: np.ndarray, confidence: float) -> None:
        self._local = LocalTracker(self._target.shape, photograph, camera_from_shape)
        self._checked = self._local.keyframe
        self._trusted = camera_from_shape
        if confidence >= CONFIDENT:
            self._last_seen = photograph, camera_from_shape
        self._recent_inliers = self._local.inliers
        self.confidence = confidence
        self._is_held = True
        self._age = self._failures = 0
        self._wait = CHECK_EVERY if confidence >= CONFIDENT else 1

    def _recovered(self, photograph: Photograph) -> Hypothesis:
        """Nearby first, and then anywhere. Of poses that fit alike, the one that has turned least is taken."""
        near = find_from(self._target, photograph, self.camera_from_shape)
        if near.confidence < SURE and self._is_held and not self._failures:
            return Hypothesis(self.camera_from_shape, self.confidence)  # most first doubts pass, with what was in front
        found = near if near.confidence >= SURE else self._search(photograph)
        if near.confidence >= found.confidence:
            return near
        trusted = self._trusted
        if trusted is None or found.confidence < CONFIDENT:
            return found
        options = [found, *found.alternatives]
        if degrees_between(found.camera_from_shape, trusted) > SAME_DEGREES:
            options.append(find_from(self._target, photograph, rigid(trusted[:3, :3], found.camera_from_shape[:3, 3])))
        alike = [option for option in options if logit(option.confidence) >= max(logit(found.confidence) - ALIKE, 0)]
        return min(alike, key=lambda option: float(degrees_between(option.camera_from_shape, trusted)))

    def _search(self, photograph: Photograph) -> Hypothesis:
        """Passes over the instances that were already there while the object was last seen."""
        for _ in range(MOST_SEARCHES):
            found = find_one(self._target, photograph, None)
            if found.confidence < CONFIDENT or self._last_seen is None:
                return found
            earlier, own = self._last_seen
            twin = find_from(self._target, earlier, found.camera_from_shape)
            if twin.confidence < CONFIDENT or self._target.shape.overlaps(twin.camera_from_shape, own):
                return found
            photograph.taken.append(partial(self._target.shape.overlaps, found.camera_from_shape))
        return found._replace(confidence=0)
