"""A mesh in a frame of its own, so that nothing depends on its file's origin, units or axes."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh import TriangleMesh, render
from capsie_hub.pose.cameras.geometry import GREY, MARGIN, Photograph, Window, cell_places, rigid, transform

DRAWN_SIZE = 224
FLATTEST = 1e-6  # the least thickness of a mesh, in its radii. Less is only rounding
STRAY_AREA = 1e-6  # of the surface. Faces beyond all the rest are ignored if together they have less
HULL_DIRECTIONS = 400


class Rendering(NamedTuple):
    """A shape in a pose, through a window."""

    window: Window
    camera_from_shape: np.ndarray
    colours: np.ndarray  # (S, S, 3) uint8
    depth: np.ndarray  # (S, S), 0 off the shape

    @property
    def mask(self) -> np.ndarray:
        return self.depth > 0

    def picture(self, size: int, *, detail: float = DRAWN_SIZE) -> np.ndarray:
        """uint8 (size, size, 3), as blurred as a photograph that has `detail` pixels across the window."""
        image = Image.fromarray(np.where(self.mask[..., None], self.colours, np.array(GREY, np.uint8)))
        coarse = max(8, min(size, round(detail)))
        image = image.resize((coarse, coarse), Image.Resampling.BILINEAR)
        return np.array(image.resize((size, size), Image.Resampling.BICUBIC))

    def cells(self, side: int) -> tuple[np.ndarray, np.ndarray]:
        """For each cell of a grid, row by row: the share that the shape covers, and the (3,) point at its centre."""
        cover, depth = (
            np.asarray(Image.fromarray(values).resize((side, side), Image.Resampling.BOX)).ravel()
            for values in (self.mask.astype(np.float32), self.depth)
        )
        depth = np.where(cover > 0, depth / np.maximum(cover, 1e-6), np.linalg.norm(self.camera_from_shape[:3, 3]))
        return cover, self.points(cell_places(side), depth)

    def in_camera(self, depth: np.ndarray) -> np.ndarray:
        """(S, S) depths to (S, S, 3) points in the real camera's frame."""
        return self.window.rays(cell_places(len(depth))).reshape(*depth.shape, 3) * depth[..., None]

    def points(self, places: np.ndarray, depth: np.ndarray) -> np.ndarray:
        """Places in the window, with their depths, to the shape's frame."""
        pose = self.camera_from_shape
        return (self.window.rays(places) * depth[:, None] - pose[:3, 3]) @ pose[:3, :3]


class Shape:
    """The mesh, centred on its surface's centroid, along its principal axes, and just inside the unit sphere.

    Rounding decides the axes of a symmetric mesh, so a saved estimator gives the `axes` that its templates used.
    """

    def __init__(self, mesh: TriangleMesh, axes: np.ndarray | None = None) -> None:
        self.mesh = mesh
        centre, principal, weights = _principal_frame(mesh)
        is_used = _is_on_surface(mesh, centre, weights)
        self.axes = axes = np.ascontiguousarray(principal) if axes is None else axes
        vertices = (mesh.vertices[is_used] - centre) @ axes.T
        self.radius = float(np.linalg.norm(vertices, axis=1).max())
        if np.ptp(vertices, axis=0).min() < FLATTEST * self.radius:
            raise CapsIEError("The mesh is flat, so its pose cannot be estimated. Give a model with some thickness.")
        self.shape_from_mesh = rigid(axes / self.radius, -axes @ centre / self.radius)
        # Files and programs that know no colour give one of several greys, or white.
        is_grey = np.ptp(mesh.colours) < 0.02 and mesh.colours[0, 0] > 0.35
        self.is_colourless = bool(is_grey and mesh.paint.face_textures.max() < 0)
        self.hull = _hull(vertices / self.radius)  # (N, 3): enough of the convex hull to frame the shape

    def camera_from_mesh(self, camera_from_shape: np.ndarray) -> np.ndarray:
        """A pose of the shape as one of the mesh file, in the file's units."""
        return np.diag([self.radius, self.radius, self.radius, 1]) @ camera_from_shape @ self.shape_from_mesh

    def camera_from_shape(self, camera_from_mesh: np.ndarray) -> np.ndarray:
        """The inverse of `camera_from_mesh`."""
        return np.diag([*3 * [1 / self.radius], 1]) @ camera_from_mesh @ np.linalg.inv(self.shape_from_mesh)

    def has_colours_in(self, photograph: Photograph) -> bool:
        """Whether both have colours to compare."""
        return not (self.is_colourless or photograph.is_monochrome)

    def window(self, camera_from_shape: np.ndarray, margin: float = MARGIN) -> Window:
        return Window.around(transform(camera_from_shape, self.hull), margin)

    def draw(self, camera_from_shape: np.ndarray, window: Window, size: int = DRAWN_SIZE) -> Rendering:
        window_from_mesh = rigid(window.turn) @ camera_from_shape @ self.shape_from_mesh
        view = render(self.mesh, window_from_mesh, window.intrinsics(size), (size, size))
        return Rendering(window, camera_from_shape, view.image, view.depth)

    def overlaps(self, first: np.ndarray, second: np.ndarray) -> bool:
        """Whether two poses claim much the same surface. Without depth, the distance along the ray is vague."""
        if np.linalg.norm((first - second)[:3, 3]) > 2:
            return False
        window = self.window(first)
        one, other = (self.draw(pose, window, 32).depth for pose in (first, second))
        both = (one > 0) & (other > 0)
        area = max(min(np.count_nonzero(one), np.count_nonzero(other)), np.count_nonzero(one) / 2)
        is_same_outline = both.sum() > 0.7 * np.count_nonzero(one + other)
        return bool(is_same_outline or (both & (np.abs(one - other) < 0.08)).sum() > 0.3 * area)


def sphere_directions(count: int) -> np.ndarray:
    """(count, 3), evenly spread along a golden-angle spiral about the z axis."""
    index = np.arange(count)
    height = 1 - (2 * index + 1) / count
    azimuth = index * np.pi * (3 - np.sqrt(5))
    radius = np.sqrt(1 - height**2)
    return np.stack([radius * np.cos(azimuth), radius * np.sin(azimuth), height], axis=1)


def _principal_frame(mesh: TriangleMesh) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The centroid, the axes as rows with the longest last, and the faces' shares of the area. Skew decides signs."""
    corners = [mesh.vertices[mesh.faces[:, corner]] for corner in range(3)]
    areas = np.linalg.norm(np.cross(corners[1] - corners[0], corners[2] - corners[0]), axis=1)
    if not areas.sum() > 0:
        raise CapsIEError("The mesh is empty: none of its faces has any area. Export it again, as a solid or surface.")
    weights = areas / areas.sum()
    middles = (corners[0] + corners[1] + corners[2]) / 3
    centre = weights @ middles
    middles -= centre
    moments = 9 * (middles.T * weights) @ middles  # with the corners' terms, exact for triangles
    for corner in corners:
        corner -= centre
        moments += (corner.T * weights) @ corner
    axes = np.linalg.eigh(moments)[1].T
    along = middles @ axes.T
    skews = weights @ (along * along * along)
    axes = axes * np.where(skews < 0, -1, 1)[:, None]
    if np.linalg.det(axes) < 0:
        axes[np.abs(skews).argmin()] *= -1
    return centre, axes, weights


def _is_on_surface(mesh: TriangleMesh, centre: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each vertex. A stray face cannot be seen, but would decide how the shape is framed."""
    reaches = np.linalg.norm(mesh.vertices - centre, axis=1)[mesh.faces].max(1)
    order = np.argsort(-reaches)
    reach = reaches[order[np.searchsorted(weights[order].cumsum(), STRAY_AREA)]]
    is_used = np.zeros(len(mesh.vertices), bool)
    is_used[mesh.faces[(weights > 0) & (reaches < 1.1 * reach)]] = True
    return is_used


def _hull(vertices: np.ndarray) -> np.ndarray:
    voxels = np.rint(vertices * 64).astype(np.int64) @ [1, 1 << 8, 1 << 16]
    spread = vertices[np.unique(voxels, return_index=True)[1]]
    furthest = [(spread @ direction).argmax() for direction in sphere_directions(HULL_DIRECTIONS)]
    return spread[np.unique(furthest)]
