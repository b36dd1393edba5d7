"""From a box to rough poses: the best-ranked rotations, each at the distance at which it fills the box."""

from typing import NamedTuple

import numpy as np

from capsie_hub.pose.alignment.fitting import NEAREST
from capsie_hub.pose.cameras.geometry import Photograph, Place, Window, distinct, rigid, rolls
from capsie_hub.pose.target.prepared import Target
from capsie_hub.pose.target.ranking import CAPSULE_WEIGHT

SEPARATION = 30  # degrees between proposals, and between alternatives
LOOKS_AT_A_GUESS = 3


class Proposals(NamedTuple):
    window: Window
    camera_from_shape: np.ndarray  # (N, 4, 4), best first
    rank_scores: np.ndarray  # (N,)
    stages: dict[str, np.ndarray]  # the best pose by the patches alone, by the capsules alone, and by all cues


def propose(target: Target, photograph: Photograph, place: Place, count: int, *, is_guess: bool = False) -> Proposals:
    """A guessed place gets few looks, and the capsules alone rank there: the other cues need an exact box."""
    window = place.window
    looks = min(target.settings.looks, LOOKS_AT_A_GUESS) if is_guess else target.settings.looks
    angles = np.arange(looks) * 2 * np.pi / looks
    rolled = [Window(roll @ window.turn, window.tan_half_fov) for roll in rolls(angles)]
    crops = np.stack([photograph.crop(one, target.network.size) for one in rolled])
    scores = target.ranker.scores(target.network.features(crops), angles, place.sides)
    patches, capsules, combined = (values[target.is_allowed] for values in scores)
    rotations = target.ranker.rotations[target.is_allowed]
    ranks = CAPSULE_WEIGHT * capsules if is_guess else combined
    order = np.argsort(-ranks, kind="stable")
    order = order[distinct(rotations[order], count, SEPARATION)]
    poses = poses_filling_box(rotations[[patches.argmax(), capsules.argmax(), *order]], target.shape.hull, place)
    return Proposals(window, poses[2:], ranks[order], {"patches": poses[0], "proposed": poses[1], "ranked": poses[2]})


def poses_filling_box(window_from_shape: np.ndarray, hull: np.ndarray, place: Place) -> np.ndarray:
    """(N, 4, 4) `camera_from_shape`, for (N, 3, 3) rotations."""
    turned = hull @ window_from_shape.swapaxes(1, 2)
    centres = np.zeros((len(turned), 3))
    centres[:, 2] = 1 + 1 / place.window.tan_half_fov
    for _ in range(5):
        points = turned + centres[:, None]
        seen = points[..., :2] / points[..., 2:]
        centres[:, :2] -= (seen.min(1) + seen.max(1)) / 2 * centres[:, 2:]
        excess = np.ptp(seen, axis=1).sum(1) / (place.window.tan_half_fov * place.sides.sum())
        centres[:, 2] = np.maximum(centres[:, 2] * excess, NEAREST - turned[..., 2].min(1))
    return rigid(place.window.turn.T) @ rigid(window_from_shape, centres)
