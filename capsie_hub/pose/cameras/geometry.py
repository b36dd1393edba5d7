"""A calibrated photograph, and the virtual cameras through which its parts are seen.

Poses are 4x4 matrices with OpenCV's axes. Intrinsics put pixel centres at whole numbers, whereas a box counts pixel
edges, as PIL's do: (0, 0, width, height) is the whole picture.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

Box = tuple[float, float, float, float]  # left, top, right, bottom

MARGIN = 1.15  # the side of a window, over the longer side of the box that it frames
GREY = (128, 128, 128)  # behind templates, and beyond a photograph's edges


def rigid(rotation: np.ndarray, translation: np.ndarray | tuple[float, float, float] = (0, 0, 0)) -> np.ndarray:
    """(..., 3, 3) and (..., 3) to (..., 4, 4)."""
    matrix = np.zeros((*rotation.shape[:-2], 4, 4))
    matrix[..., :3, :3] = rotation
    matrix[..., :3, 3] = translation
    matrix[..., 3, 3] = 1
    return matrix


def transform(pose: np.ndarray, points: np.ndarray) -> np.ndarray:
    """(..., N, 3) points after a (..., 4, 4) pose."""
    return points @ pose[..., :3, :3].swapaxes(-1, -2) + pose[..., None, :3, 3]


def degrees_between(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The angles between the rotations of poses, or of 3x3 matrices."""
    trace = (a[..., :3, :3] * b[..., :3, :3]).sum((-1, -2))
    return np.degrees(np.arccos(np.clip((trace - 1) / 2, -1, 1)))


def look_at(ray: np.ndarray) -> np.ndarray:
    """The smallest rotation that takes a forward ray to the z axis."""
    x, y, z = ray / np.linalg.norm(ray)
    bend = 1 / (1 + z)
    return np.array([[1 - x * x * bend, -x * y * bend, -x], [-x * y * bend, 1 - y * y * bend, -y], [x, y, z]])


def rolls(angles: np.ndarray) -> np.ndarray:
    """(N, 3, 3): rotations about the z axis, in radians."""
    return np.asarray(Rotation.from_rotvec(angles[:, None] * [0, 0, 1]).as_matrix())


def distinct(rotations: np.ndarray, count: int, degrees: float) -> list[int]:
    """The first `count` of the rotations or poses that are further than `degrees` from every earlier choice."""
    chosen: list[int] = []
    is_free = np.ones(len(rotations), bool)
    while len(chosen) < count and is_free.any():
        chosen.append(int(is_free.argmax()))
        is_free &= degrees_between(rotations, rotations[chosen[-1]]) > degrees
    return chosen


def side_middles(box: Box) -> np.ndarray:
    """(4, 2): of the left, top, right and bottom sides."""
    left, top, right, bottom = box
    x = (left + right) / 2
    y = (top + bottom) / 2
    return np.array([[left, y], [x, top], [right, y], [x, bottom]])


def cell_places(side: int) -> np.ndarray:
    """(side * side, 2): the centres of a window's cells, row by row."""
    ticks = (2 * np.arange(side) + 1) / side - 1
    return np.stack(np.meshgrid(ticks, ticks), axis=-1).reshape(-1, 2)


@dataclass(frozen=True)
class Window:
    """A square camera at the real one's place, turned to look at something. A place in it runs from -1 to 1.

    An object looks the same through its window wherever it is in the photograph, and whatever the lens.
    """

    turn: np.ndarray  # (3, 3), from the real camera's axes to the window's
    tan_half_fov: float  # the tangent of half of its field of view

    @classmethod
    def around(cls, rays: np.ndarray, margin: float = MARGIN) -> "Window":
        """The window that frames (N, 3) rays or points."""
        window = cls(look_at((rays / np.linalg.norm(rays, axis=1, keepdims=True)).mean(0)), 1.0)
        for _ in range(2):
            places = window.project(rays)
            window = cls(look_at(window.rays((places.min(0) + places.max(0)) / 2)), 1.0)
        return cls(window.turn, min(margin * float(np.abs(window.project(rays)).max()), 3.0))

    def project(self, points: np.ndarray) -> np.ndarray:
        """(..., 3) in the real camera's frame to (..., 2) places."""
        turned = points @ self.turn.T
        return turned[..., :2] / (self.tan_half_fov * np.maximum(turned[..., 2:], 1e-6))

    def rays(self, places: np.ndarray) -> np.ndarray:
        """(..., 2) places to (..., 3) points in the real camera's frame, at a depth of 1 in the window's."""
        return np.concatenate([self.tan_half_fov * places, np.ones_like(places[..., :1])], axis=-1) @ self.turn

    def intrinsics(self, size: int) -> np.ndarray:
        focal = size / (2 * self.tan_half_fov)
        centre = (size - 1) / 2
        return np.array([[focal, 0, centre], [0, focal, centre], [0, 0, 1]])


class Place(NamedTuple):
    """A box, in the middle of the window that frames it."""

    window: Window
    sides: np.ndarray  # (2,): its width and height, where the window's are 2

    @classmethod
    def around(cls, rays: np.ndarray) -> "Place":
        window = Window.around(rays)
        return cls(window, np.ptp(window.project(rays), axis=0))


class Photograph:
    """An upright picture with its intrinsics, and perhaps the user's mask of the object in mode L, and its depth."""

    def __init__(self, image: Image.Image, intrinsics: np.ndarray, mask: Image.Image | None = None) -> None:
        self.image = image
        self.mask: Photograph | None = None if mask is None else Photograph(mask, intrinsics)
        self.depth: np.ndarray | None = None  # in the shape's radii, and 0 where it is missing
        self.intrinsics = intrinsics
        self._to_edges = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]]) @ intrinsics
        self._reduced = {1: image}
        self.distances = (0.0, math.inf)  # between which the shape's centre lies, in its radii
        self.taken: list[Callable[[np.ndarray], bool]] = []  # for each other instance: whether a pose overlaps it

    @cached_property
    def is_monochrome(self) -> bool:
        return bool(np.ptp(np.asarray(self.image.resize((64, 64), Image.Resampling.NEAREST)), axis=2).max() < 6)

    def without_depth(self) -> "Photograph":
        twin = copy.copy(self)
        twin.depth = None
        return twin

    def rays(self, corners: np.ndarray) -> np.ndarray:
        """(N, 2), counted as a box's sides are, to (N, 3)."""
        return np.column_stack([corners, np.ones(len(corners))]) @ np.linalg.inv(self._to_edges).T

    def project(self, points: np.ndarray) -> np.ndarray:
        """(..., 3) to (..., 2), counted as a box's sides are."""
        scaled = points @ self._to_edges.T
        return scaled[..., :2] / np.maximum(scaled[..., 2:], 1e-6)

    def shows(self, points: np.ndarray) -> np.ndarray:
        corners = self.project(points)
        return np.asarray(((corners >= 0) & (corners <= self.image.size)).all(-1))

    def allows(self, camera_from_shape: np.ndarray) -> bool:
        nearest, furthest = self.distances
        is_free = not any(overlaps(camera_from_shape) for overlaps in self.taken)
        return is_free and bool(nearest <= np.linalg.norm(camera_from_shape[:3, 3]) <= furthest)

    def place(self, box: Box) -> Place:
        return Place.around(self.rays(side_middles(box)))

    def pixels_across(self, window: Window) -> float:
        """How many of the photograph's pixels the window spans, at the rate of its centre."""
        centre, *steps = self.project(window.rays(np.array([[0, 0], [0.01, 0], [0, 0.01]])))
        return 200 * float(np.linalg.norm(steps - centre, axis=1).mean())

    def crop(self, window: Window, size: int) -> np.ndarray:
        """uint8 (size, size, 3), or (size, size) if the picture is a mask."""
        excess = self.pixels_across(window) / size
        factor = 2 ** math.floor(math.log2(min(max(excess, 1), *self.image.size)))
        if factor not in self._reduced:
            self._reduced[factor] = self.image.reduce(factor)
        samples = 2 if excess > 1.2 * factor else 1  # PIL's warp has no filter against aliasing
        half = window.tan_half_fov
        step = 2 * half / (samples * size)
        to_rays = window.turn.T @ np.array([[step, 0, -half], [0, step, -half], [0, 0, 1]])
        warp = np.diag([1 / factor, 1 / factor, 1]) @ self._to_edges @ to_rays
        warped = self._reduced[factor].transform(
            (samples * size, samples * size),
            Image.Transform.PERSPECTIVE,
            (warp / warp[2, 2]).ravel()[:8].tolist(),
            Image.Resampling.BICUBIC,
            fillcolor=GREY if self.image.mode == "RGB" else 0,
        )
        return np.array(warped.reduce(samples))
