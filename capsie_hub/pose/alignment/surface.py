"""A rendering's surface against the measured depth: a term of the fit, and evidence for the pose."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.special import expit, logit

from capsie_hub.pose.alignment.fitting import Matches, Term, robust_fit
from capsie_hub.pose.cameras.geometry import Photograph, Window, rigid, transform
from capsie_hub.pose.target.shape import Rendering, Shape

POINTS = 400  # at most, in the term
PRECISION = 2.0  # of each, which is that of a sharp edge
SIZE = 64  # of the renderings that are made here
MARGIN = 1.3
TOLERANCES = ((0.3, 0.2, 0.15), (0.15, 0.1, 0.07), (0.07, 0.05))  # of the steps after each render
CLOSE = 0.07  # in radii: surfaces that are nearer than this agree, if the noise is small
DISTANCE_SIGMA = 0.15  # of the logarithm of a distance that was judged from the picture
LEAST_KNOWN = 0.15  # of a render. Less depth than this may all be the background's, seen past its edges


class DepthEvidence(NamedTuple):
    """Shares of the pixels that have a depth. The rest of the rendering is hidden by something nearer."""

    agreeing: float
    free_space_violation: float  # the measured surface lies behind the drawn one, which is impossible
    depth_edges: float  # 1 if a third of the outline stands before its surroundings, 0 for a shape sunk into a table
    flat: float  # lies in one plane with its surroundings, as a poster does, although the shape is thick
    known: float  # of all the rendering's pixels
    overhang: float  # of them all, those in a void: missing depth that no measured depth encloses

    @property
    def support(self) -> float:
        contradicted = self.free_space_violation + self.overhang
        return self.agreeing * min(0.3 + 0.7 * self.depth_edges, 1 - self.flat) - 2 * contradicted

    def confidence(self, by_picture: float) -> float:
        """Depth that fits well outweighs a doubtful picture, and depth that cannot be outweighs any picture.

        A void may be the background or a part that the sensor missed, so an overhang only takes away the gain.
        """
        gain = max(14 * (self.support - 0.35) - 30 * max(self.overhang - 0.04, 0), 0)
        gain -= 30 * max(self.free_space_violation - 0.04, 0)
        gain -= 16 * max(0.5 - self.agreeing, 0) + 25 * max(self.flat - 0.6, 0)
        weight = min(2 * self.known, 1)
        odds = logit(np.clip(by_picture, 1e-6, 1 - 1e-6))
        return float(expit((1 - weight) * odds + weight * (np.clip(odds, -4, 4) + gain)))


def depth_gaps(photograph: Photograph, in_camera: np.ndarray) -> np.ndarray:
    """How far the measured surface lies behind (..., 3) points, along z. NaN where nothing was measured."""
    assert photograph.depth is not None
    corners = photograph.project(in_camera)
    pixels = corners.clip(0, np.subtract(photograph.image.size, 0.5))
    depth = photograph.depth[pixels[..., 1].astype(int), pixels[..., 0].astype(int)]
    return np.where((depth > 0) & (np.abs(corners - pixels) <= 0.5).all(-1), depth - in_camera[..., 2], np.nan)


def fit_rendering(photograph: Photograph, render: Rendering, tolerances: Iterable[float], *seen: Matches) -> np.ndarray:
    """Moves a rendering's pose to where its points were seen, and onto the measured surface if there is depth."""
    by_depth = [] if photograph.depth is None else [_point_to_plane(photograph, render)]
    return robust_fit(render.camera_from_shape, [*seen, *by_depth], render.window, tolerances)


def _point_to_plane(photograph: Photograph, render: Rendering) -> Term:
    """Point-to-plane ICP. Each step pairs the points anew, along the camera's rays."""
    mask = render.mask
    rows, columns = np.nonzero(mask[:-1, :-1] & mask[1:, :-1] & mask[:-1, 1:])
    pixels = np.stack([columns, rows], axis=1)[:: 1 + len(rows) // POINTS]
    points, right, below = (
        render.points((2 * at + 1) / len(mask) - 1, render.depth[at[:, 1], at[:, 0]])
        for at in (pixels, pixels + np.array([1, 0]), pixels + np.array([0, 1]))
    )
    normals = np.cross(right - points, below - points) @ render.camera_from_shape[:3, :3].T
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    is_facing = np.abs(normals @ render.window.turn[2]) > 0.25  # sensors miss steep surfaces, and steps have no normal

    def linearised(in_camera: np.ndarray, window: Window) -> tuple[np.ndarray, np.ndarray]:
        slopes = normals / (window.tan_half_fov * np.linalg.norm(in_camera, axis=1, keepdims=True))
        gaps = np.nan_to_num(depth_gaps(photograph, in_camera), nan=1e3)  # so that a hole counts for nothing
        return ((slopes * in_camera).sum(1) * gaps / in_camera[:, 2])[:, None], slopes[:, None]

    return Term(points, PRECISION * is_facing[:, None, None], linearised)


def depth_ratio(shape: Shape, photograph: Photograph, camera_from_shape: np.ndarray, sigma: float) -> float:
    """The commonest ratio of the measured depth to the drawn one, under a log-normal prior of width `sigma`."""
    render = _drawn(shape, camera_from_shape)
    points = render.in_camera(render.depth)[render.mask]
    logs = np.log1p(depth_gaps(photograph, points) / points[:, 2])
    logs = np.sort(logs[np.isfinite(logs)])
    if len(logs) <= LEAST_KNOWN * len(points):
        return 1.0
    width = 0.15 / np.linalg.norm(camera_from_shape[:3, 3])
    counts = np.searchsorted(logs, logs + width) - np.searchsorted(logs, logs - width)
    return float(np.exp(logs[(np.log(counts) - 0.5 * (logs / sigma) ** 2).argmax()]))


def slide_to_depth(shape: Shape, photograph: Photograph, camera_from_shape: np.ndarray) -> np.ndarray:
    """Slides a pose along its ray to the measured surface."""
    ratio = depth_ratio(shape, photograph, camera_from_shape, DISTANCE_SIGMA)
    return rigid(camera_from_shape[:3, :3], ratio * camera_from_shape[:3, 3])


def fit_depth(shape: Shape, photograph: Photograph, camera_from_shape: np.ndarray, is_close: bool) -> np.ndarray:
    for tolerances in TOLERANCES[is_close:]:
        camera_from_shape = fit_rendering(photograph, _drawn(shape, camera_from_shape), tolerances)
    return camera_from_shape


def depth_evidence(shape: Shape, photograph: Photograph, camera_from_shape: np.ndarray) -> DepthEvidence:
    render = _drawn(shape, camera_from_shape)
    spread = np.where(render.mask, render.depth, ndimage.maximum_filter(render.depth, 9))
    points = render.in_camera(spread)
    gaps = np.where(spread > 0, depth_gaps(photograph, points), np.nan)
    is_known = np.isfinite(gaps)
    own, ring = gaps[render.mask & is_known], gaps[~render.mask & is_known]
    if len(own) < 10:
        return DepthEvidence(0, 0, 0, 0, 0, 0)
    is_inner = ndimage.minimum_filter(render.mask, 3)  # depth is seldom aligned to the last pixel
    inner = gaps[is_inner & is_known]
    is_void = (spread > 0) & ~ndimage.binary_fill_holes(is_known)
    void_around = (is_void & ~render.mask).sum()  # a background that is masked, or beyond the sensor's range
    measured = points * (1 + gaps / points[..., 2])[..., None]
    roughness = np.abs(np.diff(measured[render.mask & is_known, 2], 2))
    close = max(CLOSE, 1.5 * float(np.median(roughness)))  # 2.5 standard deviations of white noise
    plane = np.linalg.lstsq(measured[~render.mask & is_known], np.ones(len(ring)), rcond=None)[0]
    length = np.linalg.norm(plane)
    is_in_plane = np.abs(measured @ plane - 1) < close * length
    is_thick = np.ptp(transform(camera_from_shape, shape.hull) @ plane) > 4 * close * length
    area = render.mask.sum()
    around = len(ring) + void_around + 1
    return DepthEvidence(
        agreeing=(np.abs(own) < close).mean(),
        free_space_violation=(inner > 1.5 * close).sum() / max(len(inner), len(own) / 2),
        depth_edges=min(3 * ((ring > 1.5 * close).sum() + void_around) / around, 1),
        flat=is_thick * min(is_in_plane[render.mask].sum() / len(own), is_in_plane[~render.mask].sum() / around),
        known=len(own) / area,
        overhang=(is_void & is_inner).sum() / max(is_inner.sum(), area / 2),
    )


def _drawn(shape: Shape, camera_from_shape: np.ndarray) -> Rendering:
    return shape.draw(camera_from_shape, shape.window(camera_from_shape, MARGIN), SIZE)
