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


def mssd_and_mspd(
    estimate: np.ndarray, truth: np.ndarray, symmetries: np.ndarray, vertices: np.ndarray, intrinsics: np.ndarray
) -> np.ndarray:
    """The maximum symmetry-aware surface distance in the mesh's units, and the projection distance in pixels."""

    def placed(pose: np.ndarray) -> np.ndarray:
        points = transform(pose, vertices)
        return np.hstack([points, points @ intrinsics[:2].T / points[:, 2:]])

    estimated = placed(estimate)
    gaps = (np.hsplit(estimated - placed(truth @ symmetry), [3]) for symmetry in symmetries)
    return np.asarray(np.min([[np.linalg.norm(gap, axis=1).max() for gap in both] for both in gaps], axis=0))


def matched(errors: np.ndarray, threshold: float = np.inf) -> np.ndarray:
    """For each of one object's instances in a picture, the estimate that finds it, or -1.

    `errors` is (estimates, instances), with the most confident estimate first. Each takes the nearest free instance.
    """
    finders = np.full(errors.shape[1], -1)
    for estimate, row in enumerate(errors):
        if (free := np.where(finders < 0, row, np.inf)).min() < threshold:
            finders[free.argmin()] = estimate
    return finders


def recalled(errors: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    return np.asarray(np.mean([matched(errors, threshold) >= 0 for threshold in thresholds], axis=0))


def summarise_degrees(errors: Sequence[float]) -> dict[str, float]:
    degrees = np.array(errors)
    return {
        "median_degrees": float(np.median(degrees)),
        "within_15": float((degrees < 15).mean()),
        "within_30": float((degrees < 30).mean()),
    }
