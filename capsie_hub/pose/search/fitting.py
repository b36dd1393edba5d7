"""Moving a pose so that points of the shape land where they were seen in a window."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from capsie_hub.pose.camera import Place, Window, moved, rigid

DAMPING = 1e-3  # of the matches' total precision. It keeps still what they leave free, such as a can's turn
LONGEST_STEP = 0.5  # in radians, radii or the logarithm of the distance
NEAREST = 0.3  # of the shape to the camera, in its radii


class Matches(NamedTuple):
    points: np.ndarray  # (N, 3) on the shape
    places: np.ndarray  # (N, 2) in the window
    precisions: np.ndarray  # (N, 2, 2): inverse covariances. A point on an edge is known in one direction only

    @property
    def weights(self) -> np.ndarray:
        return np.asarray(np.trace(self.precisions, axis1=1, axis2=2))

    def scaled(self, factors: np.ndarray | float) -> "Matches":
        return self._replace(precisions=np.reshape(factors, (-1, 1, 1)) * self.precisions)

    def joined(self, others: "Matches") -> "Matches":
        return Matches._make(np.concatenate(pair) for pair in zip(self, others, strict=True))


def robust_fit(pose: np.ndarray, matches: Matches, window: Window, tolerances: Sequence[float]) -> np.ndarray:
    """One Gauss-Newton step for each tolerance: the distance in the window beyond which a match soon stops counting."""
    for tolerance in tolerances:
        misses = matches.places - window.project(moved(pose, matches.points))
        squares = np.einsum("ni,nij,nj->n", misses, matches.precisions, misses) / (matches.weights + 1e-12)
        pose = _step(pose, matches.scaled(1 / (1 + squares / tolerance**2) ** 2), window)
    return pose


def _step(pose: np.ndarray, matches: Matches, window: Window) -> np.ndarray:
    """The unknowns are a turn about the shape's centre, a shift across the window, and the distance's logarithm."""
    centre = pose[:3, 3]
    across, forward = window.turn[:2], window.turn[2]
    points = moved(pose, matches.points)
    places = window.project(points)
    slopes = (across / window.reach - places[:, :, None] * forward) / np.maximum(points @ forward, 1e-3)[:, None, None]
    turning = np.cross((points - centre)[:, None], slopes)
    jacobians = np.concatenate([turning, slopes @ across.T, slopes @ centre[:, None]], axis=2)  # (N, 2, 6)
    weighted = (matches.precisions @ jacobians).reshape(-1, 6).T
    curvature = weighted @ jacobians.reshape(-1, 6) + (DAMPING * matches.weights.sum() + 1e-9) * np.eye(6)
    change = np.linalg.solve(curvature, weighted @ (matches.places - places).ravel())
    change *= LONGEST_STEP / max(np.abs(change).max(), LONGEST_STEP)
    centre = (centre + change[3:5] @ across) * np.exp(change[5])
    centre += max(NEAREST - centre @ forward, 0) * forward
    return rigid(Rotation.from_rotvec(change[:3]).as_matrix() @ pose[:3, :3], centre)


def filling(rotations: np.ndarray, extremes: np.ndarray, place: Place) -> np.ndarray:
    """(N, 4, 4): for rotations to the window's axes, the poses at which the shape best fills the place's box."""
    turned = extremes @ rotations.swapaxes(1, 2)
    centres = np.zeros((len(rotations), 3))
    centres[:, 2] = 1 + 1 / place.window.reach
    for _ in range(5):
        points = turned + centres[:, None]
        seen = points[..., :2] / points[..., 2:]
        centres[:, :2] -= (seen.min(1) + seen.max(1)) / 2 * centres[:, 2:]
        excess = np.ptp(seen, axis=1).sum(1) / (place.window.reach * place.sides.sum())
        centres[:, 2] = np.maximum(centres[:, 2] * excess, NEAREST - turned[..., 2].min(1))
    return rigid(place.window.turn.T) @ rigid(rotations, centres)
