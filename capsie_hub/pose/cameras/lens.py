"""The user's camera, and the pinhole camera that stands in for it while a pose is sought."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image

from capsie_hub.errors import video_library
from capsie_hub.pose.cameras.geometry import GREY, Box, side_middles

IntrinsicsSource = Literal["given", "exif", "guess"]

WIDEST_MARGIN = 0.5  # of the picture's size, on each side of the undistorted one. A fisheye's would have no end


class Distortion(NamedTuple):
    model: Literal["opencv", "fisheye"]
    coefficients: tuple[float, ...]  # in OpenCV's order


@dataclass(frozen=True, eq=False)
class Camera:
    """The undistorted picture has the same focal length, and is as large as it must be to lose nothing."""

    intrinsics: np.ndarray
    size: tuple[int, int]
    source: IntrinsicsSource = "given"
    distortion: Distortion | None = None
    depth_scale: float = 1  # the mesh's units in one unit of a depth map of integers

    @property
    def pinhole(self) -> np.ndarray:
        """The intrinsics of the undistorted picture."""
        matrix = self.intrinsics.copy()
        matrix[:2, 2] -= self._extent[0]
        return matrix

    @property
    def pinhole_size(self) -> tuple[int, int]:
        width, height = np.ptp(self._extent, axis=0).tolist()
        return width, height

    def undistorted(self, image: Image.Image) -> Image.Image:
        """A picture or a mask, or a depth map, in which a value between two surfaces' would belong to neither."""
        if self.distortion is None:
            return image
        cv2 = video_library("cv2")
        method = cv2.INTER_NEAREST if image.mode == "F" else cv2.INTER_LINEAR
        beyond = GREY if image.mode == "RGB" else 0
        return Image.fromarray(cv2.remap(np.asarray(image), self._sources, None, method, borderValue=beyond))

    def undistorted_box(self, box: Box) -> Box:
        """An object touches its box about at the middles of the sides, and seldom fills the corners."""
        if self.distortion is None:
            return box
        middles = self._undistorted_pixels(side_middles(box) - 0.5)
        return _bounds(middles + 0.5 - self._extent[0])

    def distorted(self, pixels: np.ndarray) -> np.ndarray:
        """(N, 2) pixels of the undistorted picture in the user's, without those where the polynomial turns back."""
        if self.distortion is None or not len(pixels):
            return pixels
        bent = self._distorted_pixels(straight := pixels + self._extent[0])
        return np.asarray(bent[np.abs(self._undistorted_pixels(bent) - straight).max(1) < 1])

    def box_around(self, points: np.ndarray) -> Box:
        """In the user's picture, of (N, 3) points in the camera's frame."""
        scaled = points @ self.intrinsics.T
        pixels = scaled[:, :2] / np.maximum(scaled[:, 2:], 1e-6)
        if self.distortion is not None:
            known = pixels.clip(*self._extent)  # a calibration says nothing of what lies beyond the picture
            pixels += self._distorted_pixels(known) - known
        return _bounds(pixels + 0.5)

    @cached_property
    def _extent(self) -> np.ndarray:
        """(2, 2): the corners of the undistorted picture, in the pixels of `intrinsics`."""
        size = np.array(self.size)
        if self.distortion is None:
            return np.array([[0, 0], size])
        pixels = self._undistorted_pixels(np.dstack(np.meshgrid(*np.linspace(0, size - 1, 17).T)))
        corners = np.array([np.floor(pixels.min((0, 1))), np.ceil(pixels.max((0, 1))) + 1])
        return np.asarray(corners.clip(-WIDEST_MARGIN * size, (1 + WIDEST_MARGIN) * size).astype(int))

    @property
    def _opencv(self) -> tuple[Any, tuple[np.ndarray, np.ndarray]]:
        """OpenCV's module for this lens, and its arguments for normalised image coordinates."""
        assert self.distortion is not None
        cv2 = video_library("cv2")
        model, coefficients = self.distortion
        return cv2.fisheye if model == "fisheye" else cv2, (np.eye(3), np.array(coefficients))

    @cached_property
    def _sources(self) -> np.ndarray:
        """(rows, columns, 2): where each pixel of the undistorted picture is in the user's."""
        cv2 = video_library("cv2")
        library, lens = self._opencv
        maps = library.initUndistortRectifyMap(*lens, np.eye(3), self.pinhole, self.pinhole_size, cv2.CV_32FC1)
        x, y = np.moveaxis(self._to_pixels(np.dstack(maps)), 2, 0).astype(np.float32)
        # Far from the middle a polynomial turns back, and would show a mirrored copy of the picture.
        x_down, x_across = np.gradient(x)
        y_down, y_across = np.gradient(y)
        x[(x_across * y_down <= x_down * y_across) | (x_across + y_down <= 0)] = -9
        return np.dstack([x, y])

    def _undistorted_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """(..., 2) pixels of the user's picture to those of a pinhole camera with the same intrinsics."""
        cv2 = video_library("cv2")
        library, lens = self._opencv
        arguments = self._to_rays(pixels).reshape(-1, 1, 2), *lens
        solve = getattr(library, "undistortPointsIter", library.undistortPoints)  # OpenCV 5 has merged the two
        until = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 50, 1e-5
        return self._to_pixels(solve(*arguments, R=None, P=None, criteria=until)).reshape(pixels.shape)

    def _distorted_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """The inverse of `_undistorted_pixels`, for (N, 2) pixels."""
        library, lens = self._opencv
        rays = np.insert(self._to_rays(pixels), 2, 1, axis=1)
        return self._to_pixels(library.projectPoints(rays[:, None], np.zeros(3), np.zeros(3), *lens)[0][:, 0])

    def _to_rays(self, pixels: np.ndarray) -> np.ndarray:
        """Normalised image coordinates. OpenCV is given these, since it would drop the skew of the intrinsics."""
        return np.asarray((pixels - self.intrinsics[:2, 2]) @ np.linalg.inv(self.intrinsics[:2, :2]).T)

    def _to_pixels(self, rays: np.ndarray) -> np.ndarray:
        return np.asarray(rays @ self.intrinsics[:2, :2].T + self.intrinsics[:2, 2])


def _bounds(corners: np.ndarray) -> Box:
    left, top, right, bottom = np.concatenate([corners.min(0), corners.max(0)]).tolist()
    return left, top, right, bottom
