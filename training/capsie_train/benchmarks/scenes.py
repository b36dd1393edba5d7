"""Rendered videos and bins with known poses, in millimetres. They are lit otherwise than the estimator draws."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter
from scipy.spatial.transform import Rotation

from capsie_hub.mesh import TriangleMesh, render
from capsie_hub.pose.cameras.geometry import rigid
from capsie_hub.pose.sample import INTRINSICS, SIZE
from capsie_train.render.cluttered.photographs import PhotographPool

RADIUS = 75  # of every mesh
FOCAL = INTRINSICS[0, 0]
MOST_DEGREES = 5  # in a frame
MOST_PIXELS = 10
LEG = 12  # frames, after which the motion changes at once
DEPTH_NOISE = 2
HOLES = 0.05  # of the depth


class Frame(NamedTuple):
    image: np.ndarray
    depth: np.ndarray
    poses: list[np.ndarray]  # of each instance
    visible: list[float]  # the share of each that nothing hides


def resized(mesh: TriangleMesh) -> TriangleMesh:
    centred = mesh.vertices - mesh.bounds.mean(0)
    scale = RADIUS / np.linalg.norm(centred, axis=1).max()
    return TriangleMesh(scale * centred, mesh.faces, mesh.colours, paint=mesh.paint)


def video(
    mesh: TriangleMesh,
    others: Sequence[TriangleMesh],
    photographs: PhotographPool,
    count: int,
    rng: np.random.Generator,
) -> Iterator[Frame]:
    """The mesh tumbles before sliding clutter, while another one circles in front of it."""
    clutter = [
        (others[index % len(others)], _placed(rng, rng.uniform((0, 0, 750), (*SIZE, 950)))) for index in range(30)
    ]
    background = _drawn(_wall(photographs, 1100, rng), clutter)[:2]
    pose = _placed(rng, place := np.array([320.0, 240, 550]))
    occluder_turn = _placed(rng, place)[:3, :3]
    for number in range(count):
        if number % LEG == 0:
            spin = _direction(rng.normal(size=3)) * rng.uniform(0.5, 1) * MOST_DEGREES
            towards = rng.uniform((200, 160, 450), (440, 320, 650)) - place
            step = np.append(_direction(towards[:2]) * rng.uniform(0.5, 1) * MOST_PIXELS, towards[2] / (2 * LEG))
        if number:
            place = place + step
            pose = rigid(Rotation.from_rotvec(spin, degrees=True).as_matrix() @ pose[:3, :3], _point(place))
        bearing = number / 10
        distance = 80 + 35 * np.cos(number / 7)
        beside = (place[0] + distance * np.cos(bearing), place[1] + distance * np.sin(bearing), place[2] - 150)
        occluder = rigid(0.55 * occluder_turn, _point(np.array(beside)))
        slid = [np.roll(layer, 2 * number, axis=1) for layer in background]
        yield _frame(slid, [(mesh, pose)], [(others[0], occluder)], rng)


def bin_of(
    mesh: TriangleMesh, others: Sequence[TriangleMesh], photographs: PhotographPool, rng: np.random.Generator
) -> Frame:
    """Six instances among four other objects. They hide each other, and their bounding spheres overlap a little."""
    poses: list[np.ndarray] = []
    while len(poses) < 10:
        pose = _placed(rng, rng.uniform((170, 120, 580), (470, 360, 780)))
        if all(np.linalg.norm((pose - other)[:3, 3]) > 1.3 * RADIUS for other in poses):
            poses.append(pose)
    strangers = [(others[index % len(others)], pose) for index, pose in enumerate(poses[6:])]
    return _frame(_wall(photographs, 860, rng), [(mesh, pose) for pose in poses[:6]], strangers, rng)


Placed = Sequence[tuple[TriangleMesh, np.ndarray]]


def _frame(background: Sequence[np.ndarray], instances: Placed, others: Placed, rng: np.random.Generator) -> Frame:
    image, depth, own_depths = _drawn(background, [*instances, *others])
    visible = [float((own == depth).sum() / max((own > 0).sum(), 1)) for own in own_depths[: len(instances)]]
    blurred = np.asarray(Image.fromarray(image).filter(ImageFilter.GaussianBlur(0.7)))
    noisy = (blurred + rng.integers(-4, 5, blurred.shape, np.int16)).clip(0, 255).astype(np.uint8)
    holes = np.kron(rng.random((SIZE[1] // 8, SIZE[0] // 8)) < HOLES, np.ones((8, 8), bool))
    measured = np.where(holes, 0, depth + DEPTH_NOISE * rng.standard_normal(depth.shape, np.float32))
    return Frame(noisy, measured, [pose for _, pose in instances], visible)


def _drawn(background: Sequence[np.ndarray], objects: Placed) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    image, depth = (layer.copy() for layer in background)
    own_depths = []
    for mesh, pose in objects:
        view = render(mesh, pose, INTRINSICS, SIZE, shaded=False)
        rows, columns = shown = np.nonzero(view.mask & (view.depth < depth))
        own = view.depth[shown]
        rises = [_rise(view.depth, rows, columns, *step) * FOCAL / own for step in ((0, 1), (1, 0))]
        lit = _direction(np.stack([*rises, -np.ones_like(own)], axis=1)) @ (-0.5, -0.6, -0.62)
        image[shown] = view.image[shown] * (0.45 + 0.55 * lit.clip(0, 1))[:, None]
        depth[shown] = own
        own_depths.append(view.depth)
    return image, depth, own_depths


def _rise(depth: np.ndarray, rows: np.ndarray, columns: np.ndarray, down: int, across: int) -> np.ndarray:
    """The smaller of the steps in depth to and from each pixel, since the other may cross an edge."""
    before, own, after = (depth[(rows + k * down) % SIZE[1], (columns + k * across) % SIZE[0]] for k in (-1, 0, 1))
    return np.where(np.abs(own - before) < np.abs(after - own), own - before, after - own)


def _wall(photographs: PhotographPool, distance: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    return np.asarray(photographs.crop(SIZE[0], rng))[: SIZE[1]], np.full(SIZE[::-1], distance, np.float32)


def _placed(rng: np.random.Generator, place: np.ndarray) -> np.ndarray:
    return rigid(Rotation.from_quat(rng.normal(size=4)).as_matrix(), _point(place))


def _point(place: np.ndarray) -> np.ndarray:
    """From a column, a row and a depth."""
    return np.asarray(np.linalg.solve(INTRINSICS, (place[0], place[1], 1)) * place[2])


def _direction(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True))
