"""Moving a pose so that points of the shape land where they were measured."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import numba
import numpy as np
from scipy.spatial.transform import Rotation

from capsie_hub.pose.cameras.geometry import Window, rigid, transform

DAMPING = 1e-3  # of the terms' total precision. It keeps still what they leave free, such as a can's turn
LONGEST_STEP = 0.5  # in radians, radii or the logarithm of the distance
NEAREST = 0.3  # of the shape to the camera, in its radii


class Term(Protocol):
    """D measurements of each of N points, in half widths of the window so that all terms share their tolerances."""

    @property
    def points(self) -> np.ndarray:
        """(N, 3) on the shape."""

    @property
    def precisions(self) -> np.ndarray:
        """(N, D, D): the measurements' inverse covariances."""

    def linearised(self, in_camera: np.ndarray, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """The (N, D) measured less predicted values, and the predictions' (N, D, 3) slopes by the points' places."""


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
    camera_from_shape: np.ndarray, terms: Sequence[Term], window: Window, tolerances: Iterable[float]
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
            arrays = *term.linearised(in_camera, window), term.precisions
            residuals, slopes, precisions = (np.ascontiguousarray(array, float) for array in arrays)
            total += _accumulate(sums, in_camera - centre, residuals, slopes, precisions, shifts, float(tolerance))
        change = np.linalg.solve(sums[:, :6] + (DAMPING * total + 1e-9) * np.eye(6), sums[:, 6])
        change *= LONGEST_STEP / max(np.abs(change).max(), LONGEST_STEP)
        centre = (centre + change[3:5] @ across) * np.exp(change[5])
        centre += max(NEAREST - centre @ forward, 0) * forward
        camera_from_shape = rigid(Rotation.from_rotvec(change[:3]).as_matrix() @ camera_from_shape[:3, :3], centre)
    return camera_from_shape


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _accumulate(
    sums: np.ndarray,
    arms: np.ndarray,
    residuals: np.ndarray,
    slopes: np.ndarray,
    precisions: np.ndarray,
    shifts: np.ndarray,
    tolerance: float,
) -> float:
    """Adds one term's curvature and gradient to `sums`. It is compiled, since a tracker has little time for a step."""
    count = residuals.shape[1]
    rows = np.empty((count, 7))  # a Jacobian, and the residual
    total = 0.0
    for point in range(len(arms)):
        trace = square = 0.0
        for i in range(count):
            arm, slope = arms[point], slopes[point, i]
            for axis in range(3):
                rows[i, axis] = arm[axis - 2] * slope[axis - 1] - arm[axis - 1] * slope[axis - 2]
                rows[i, 3 + axis] = slope[0] * shifts[axis, 0] + slope[1] * shifts[axis, 1] + slope[2] * shifts[axis, 2]
            rows[i, 6] = residuals[point, i]
            trace += precisions[point, i, i]
            for j in range(count):
                square += residuals[point, i] * precisions[point, i, j] * residuals[point, j]
        weight = 1 / (1 + square / (trace + 1e-12) / tolerance**2) ** 2
        total += weight * trace
        for i, j, row, column in np.ndindex(count, count, 6, 7):
            sums[row, column] += weight * precisions[point, i, j] * rows[i, row] * rows[j, column]
    return total
