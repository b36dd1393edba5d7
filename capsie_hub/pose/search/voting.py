"""Rough poses from depth alone, by the voting of point pair features (Drost et al., 2010)."""

import math
from functools import lru_cache

import numba
import numpy as np
from scipy.spatial import KDTree

from capsie_hub.pose.alignment.surface import depth_gaps
from capsie_hub.pose.cameras.geometry import Box, Photograph, rigid, rolls, transform
from capsie_hub.pose.target.shape import Shape
from capsie_hub.pose.target.templates import draw_template, upright_views

SPACING = 0.1  # of the points, in the shape's radii
STEPS = 15  # the longest pair, in spacings
ANGLES = 12  # bins in half a turn
LARGE_PLANE = 3000  # points in one plane. No face of the shape has more than about 400
VOTERS = 2000  # at most, among the measured points
MOST_PAIRS = 400  # of the shape with one feature. More would say little, and cost much
FEWEST_PIXELS = 24  # across an object that depth can find


def voted_poses(shape: Shape, photograph: Photograph, box: Box | None) -> tuple[np.ndarray, np.ndarray]:
    """(N, 4, 4) `camera_from_shape`, best first, and the (N, 3) measured points that chose them."""
    assert photograph.depth is not None
    depth = photograph.depth
    rows, columns = np.nonzero((depth > 0) & (depth < 2 * photograph.intrinsics[0, 0] / FEWEST_PIXELS))
    corners = np.stack([columns, rows], axis=1)[:: 1 + len(rows) // 400_000]
    if box is not None:
        corners = corners[((corners >= box[:2]) & (corners < box[2:])).all(1)]
    if len(corners) < FEWEST_PIXELS:
        return np.zeros((0, 4, 4)), np.zeros((0, 3))
    points = _voxels(photograph.rays(corners + 0.5) * depth[corners[:, 1], corners[:, 0], None])
    points, normals = _oriented(_without_planes(points))
    voters = np.random.default_rng(0).permutation(len(points))[: VOTERS if box is None else VOTERS // 10]
    own_frames, *table = _pair_table(shape)
    frames = _frames(points, normals)
    votes, chosen, turns = _vote(frames, voters, len(own_frames), *table).T
    poses = frames[voters] @ rigid(rolls(turns * np.pi / ANGLES)) @ np.linalg.inv(own_frames)[chosen]

    some = own_frames[:: 1 + len(own_frames) // 200]
    placed = transform(poses, some[:, :3, 3])
    is_facing = (placed * (some[:, :3, 2] @ poses[:, :3, :3].swapaxes(1, 2))).sum(2) < 0
    gaps = np.where(is_facing, depth_gaps(photograph, placed), np.nan)
    fits = ((np.abs(gaps) < 1.5 * SPACING).sum(1) - (gaps > 2 * SPACING).sum(1)) / (is_facing.sum(1) + 1)
    scores = np.sqrt(votes) * fits
    order = np.argsort(-scores, kind="stable")[: (scores > 0).sum()]
    return poses[order], points[voters[order]]


def is_on_shape(shape: Shape, camera_from_shape: np.ndarray, points: np.ndarray) -> np.ndarray:
    surface = transform(camera_from_shape, _pair_table(shape)[0][:, :3, 3])
    return np.asarray(KDTree(surface).query(points)[0] < SPACING)


@lru_cache(maxsize=8)
def _pair_table(shape: Shape) -> tuple[np.ndarray, ...]:
    """Frames on the surface that can be seen, and their pairs by feature: where each starts, its frame and its turn."""
    views = []
    for view in upright_views(24):
        render = draw_template(shape, view)
        cloud = render.in_camera(render.depth)[1::3, 1::3][render.mask[1::3, 1::3]]
        points, normals = _oriented(_voxels(cloud))
        views.append(np.hstack([(points - render.camera_from_shape[:3, 3]) @ view, normals @ view]))
    surface = np.concatenate(views)
    sides = np.abs(surface[:, 3:]).argmax(1)
    cells = np.column_stack([surface[:, :3] // SPACING, sides, surface[np.arange(len(sides)), 3 + sides] > 0])
    rng = np.random.default_rng(0)
    kept = rng.permutation(np.unique(cells, axis=0, return_index=True)[1])[:1000]
    frames = _frames(surface[kept, :3], surface[kept, 3:])
    pairs = np.concatenate([np.insert(_pairs(frames, index), 2, index, axis=1) for index in range(len(frames))])
    pairs = pairs[rng.permutation(len(pairs))]
    features, turns, owners = np.ascontiguousarray(pairs[np.argsort(pairs[:, 0], kind="stable")].T)
    return frames, np.searchsorted(features, np.arange(STEPS * ANGLES**3 + 1)), owners, turns


def _voxels(cloud: np.ndarray) -> np.ndarray:
    """The mean point in each."""
    _, voxels, counts = np.unique((cloud // SPACING) @ [1, 1e5, 1e10], return_inverse=True, return_counts=True)
    return np.stack([np.bincount(voxels, values) / counts for values in cloud.T], axis=1)


def _without_planes(points: np.ndarray) -> np.ndarray:
    """RANSAC removes planes that are far larger than the shape, since they would attract most of the votes."""
    rng = np.random.default_rng(0)
    while len(points) > LARGE_PLANE:
        first, second, third = points[rng.integers(len(points), size=(3, 200))]
        normals = np.cross(second - first, third - first)
        normals /= np.linalg.norm(normals, axis=1, keepdims=True) + 1e-12
        offsets = (normals * first).sum(1)
        counts = (np.abs(points[:: len(points) // 1000] @ normals.T - offsets) < SPACING).sum(0) * normals.any(1)
        is_off = np.abs(points @ normals[counts.argmax()] - offsets[counts.argmax()]) > SPACING
        if (~is_off).sum() < LARGE_PLANE or not is_off.any():
            break
        points = points[is_off]
    return points


def _oriented(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With their normals towards the camera."""
    nearby = points[KDTree(points).query(points, range(1, min(10, len(points)) + 1))[1]]
    nearby -= nearby.mean(1, keepdims=True)
    normals = np.linalg.eigh(nearby.swapaxes(1, 2) @ nearby)[1][:, :, 0]
    return points, normals * np.where((normals * points).sum(1, keepdims=True) > 0, -1, 1)


def _frames(points: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """(N, 4, 4): at each point, with z along its normal."""
    across = np.cross(normals, np.eye(3)[np.abs(normals).argmin(1)])
    across /= np.linalg.norm(across, axis=1, keepdims=True)
    return rigid(np.stack([across, np.cross(normals, across), normals], axis=2), points)


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _pairs(frames: np.ndarray, first: int) -> np.ndarray:
    """(N, 2): the feature of a point's pair with each neighbour, and the neighbour's turn about its normal."""
    found = np.empty((len(frames), 2), np.int32)
    count = 0
    own = frames[first]
    for index in range(len(frames)):
        x, y, z = frames[index, 0, 3] - own[0, 3], frames[index, 1, 3] - own[1, 3], frames[index, 2, 3] - own[2, 3]
        length = math.sqrt(x * x + y * y + z * z)
        if not SPACING < length < STEPS * SPACING:
            continue
        other = frames[index]
        rise, other_rise = _along(own, 2, x, y, z) / length, _along(other, 2, x, y, z) / length
        bend = _along(own, 2, other[0, 2], other[1, 2], other[2, 2])
        if bend > 0.93 and abs(rise) < 0.2:  # in one plane, as any table is
            continue
        feature = int(length / SPACING)
        for cosine in (rise, other_rise, bend):
            feature = feature * ANGLES + int(math.acos(0.999 * cosine) / math.pi * ANGLES + 0.5) % ANGLES
        found[count, 0] = feature
        found[count, 1] = round(math.atan2(_along(own, 1, x, y, z), _along(own, 0, x, y, z)) / math.pi * ANGLES)
        count += 1
    return found[:count]


@numba.njit(cache=True, nogil=True, inline="always")
def _along(frame: np.ndarray, axis: int, x: float, y: float, z: float) -> float:
    return float(frame[0, axis] * x + frame[1, axis] * y + frame[2, axis] * z)


@numba.njit(cache=True, nogil=True)
def _vote(
    frames: np.ndarray, voters: np.ndarray, count: int, starts: np.ndarray, owners: np.ndarray, turns: np.ndarray
) -> np.ndarray:
    """(voters, 3): the most votes, for which of the shape's `count` points, and at which turn."""
    winners = np.zeros((len(voters), 3), np.int32)
    for row in range(len(voters)):
        tally = np.zeros((count, 2 * ANGLES), np.int32)
        pairs = _pairs(frames, voters[row])
        for index in range(len(pairs)):
            feature = pairs[index, 0]
            for pair in range(starts[feature], min(starts[feature + 1], starts[feature] + MOST_PAIRS)):
                point, turn = owners[pair], (pairs[index, 1] - turns[pair]) % (2 * ANGLES)
                tally[point, turn] += 1
                if tally[point, turn] > winners[row, 0]:
                    winners[row, 0], winners[row, 1], winners[row, 2] = tally[point, turn], point, turn
    return winners
