"""Moving a pose so that points of the shape land where they were measured."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from capsie_hub.pose.cameras.geometry import Window, rigid, transform

DAMPING = 1e-3  # of the terms' total precision. It keeps still what they leave free, such as a can's turn
LONGEST_STEP = 0.5  # in radians, radii or the logarithm of the distance
NEAREST = 0.3  # of the shape to the camera, in its radii


class Term(NamedTuple):
    """D measurements of each of N points, in half widths of the window so that all terms share their tolerances."""

    points: np.ndarray  # (N, 3) on the shape
    precisions: np.ndarray  # (N, D, D): the measurements' inverse covariances
    # From the points in the camera's frame to the (N, D) residuals, and the predictions' (N, D, 3) slopes by them.
    linearised: Callable[[np.ndarray, Window], tuple[np.ndarray, np.ndarray]]


class Matches(NamedTuple):
    """The term of points that were seen at places in the window."""

    points: np.ndarray  # (N, 3) on the shape
    places: np.ndarray  # (N, 2) in the window
    precisions: np.ndarray  # (N, 2, 2). A point on an edge is known in one direction only

    @property
    def weights(self) -> np.ndarray:
        return np.asarray(np.trace(self.precisions, axis1=1, axis2=2))

    def scaled(self, factors: np.ndarray | float) -> "Matches":
        return self._replace(precisions=np.reshape(factors, (-1, 1, 1)) * self.precisions)

    def linearised(self, in_camera: np.ndarray, window: Window) -> tuple[np.ndarray, np.ndarray]:
        across, forward = window.turn[:2], window.turn[2]
        places = window.project(in_camera)
        depths = np.maximum(in_camera @ forward, 1e-3)[:, None, None]
        return self.places - places, (across / window.tan_half_fov - places[:, :, None] * forward) / depths


def robust_fit(
    camera_from_shape: np.ndarray, terms: Sequence[Term | Matches], window: Window, tolerances: Iterable[float]
) -> np.ndarray:
    """Iteratively reweighted Gauss-Newton with the Geman-McClure loss.

    It takes one step for each tolerance: the residual beyond which a measurement soon stops counting. The
    unknowns are a turn about the shape's centre, a shift across the window, and the distance's logarithm.
    """
    across, forward = window.turn[:2], window.turn[2]
    for tolerance in tolerances:
        centre = camera_from_shape[:3, 3]
        shifts = np.vstack([across, centre])
        sums = np.zeros((6, 7))  # the curvature, and the gradient
        total = 0.0  # of the precision that still counts
        for term in terms:
            in_camera = transform(camera_from_shape, term.points)
            residuals, slopes = term.linearised(in_camera, window)
            jacobians = np.dstack([np.cross((in_camera - centre)[:, None], slopes), slopes @ shifts.T])
            weighted = term.precisions @ np.dstack([jacobians, residuals])
            traces = np.trace(term.precisions, axis1=1, axis2=2)
            weights = (1 + (residuals * weighted[..., 6]).sum(1) / (traces + 1e-12) / tolerance**2) ** -2
            sums += (weights[:, None, None] * jacobians).reshape(-1, 6).T @ weighted.reshape(-1, 7)
            total += weights @ traces
        change = np.linalg.solve(sums[:, :6] + (DAMPING * total + 1e-9) * np.eye(6), sums[:, 6])
        change *= LONGEST_STEP / max(np.abs(change).max(), LONGEST_STEP)
        centre = (centre + change[3:5] @ across) * np.exp(change[5])
        centre += max(NEAREST - centre @ forward, 0) * forward
        camera_from_shape = rigid(Rotation.from_rotvec(change[:3]).as_matrix() @ camera_from_shape[:3, :3], centre)
    return camera_from_shape
