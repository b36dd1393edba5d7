"""The errors of a pose, and their recalls, as bop_toolkit defines them. Each is the least over the symmetries."""

from collections.abc import Sequence

import numpy as np

from capsie_hub.pose.cameras.geometry import degrees_between, transform

MSSD_THRESHOLDS = np.arange(1, 11) * 0.05  # of the object's diameter
MSPD_THRESHOLDS = np.arange(1, 11) * 5.0  # pixels, in a picture that is 640 wide
MSPD_WIDTH = 640


def rotation_error(estimate: np.ndarray, truth: np.ndarray, symmetries: np.ndarray) -> float:
    """In degrees. Stored rotations are made orthonormal first, since an error of 0.01 would read as 8 degrees."""
    left, _, right = np.linalg.svd(truth[:3, :3] @ symmetries[:, :3, :3])
    return float(degrees_between(estimate, left @ right).min())


def mssd(estimate: np.ndarray, truth: np.ndarray, symmetries: np.ndarray, vertices: np.ndarray) -> float:
    """The maximum symmetry-aware surface distance, in the mesh's units."""
    placed = transform(estimate, vertices)
    return min(_largest_distance(placed, transform(truth @ symmetry, vertices)) for symmetry in symmetries)


def mspd(
    estimate: np.ndarray, truth: np.ndarray, symmetries: np.ndarray, vertices: np.ndarray, intrinsics: np.ndarray
) -> float:
    """The maximum symmetry-aware projection distance, in pixels."""

    def pixels(pose: np.ndarray) -> np.ndarray:
        rays = transform(pose, vertices) @ intrinsics.T
        return rays[:, :2] / rays[:, 2:]

    placed = pixels(estimate)
    return min(_largest_distance(placed, pixels(truth @ symmetry)) for symmetry in symmetries)


def recalled(errors: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """For each of one object's instances in a picture, the share of the thresholds at which it is found.

    `errors` is (estimates, instances), with the most confident estimate first. Each takes the nearest free instance.
    """
    is_found = np.zeros((len(thresholds), errors.shape[1]), bool)
    for found, threshold in zip(is_found, thresholds, strict=True):
        for row in errors:
            free = np.where(found, np.inf, row)
            found[free.argmin()] |= free.min() < threshold
    return np.asarray(is_found.mean(0))


def summarise_degrees(errors: Sequence[float]) -> dict[str, float]:
    degrees = np.array(errors)
    return {
        "median_degrees": float(np.median(degrees)),
        "within_15": float((degrees < 15).mean()),
        "within_30": float((degrees < 30).mean()),
    }


def _largest_distance(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.linalg.norm(a - b, axis=1).max())
