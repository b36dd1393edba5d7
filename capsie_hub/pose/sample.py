"""A toy engine and a rendered picture of it, both made here, to try the estimator on."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter

from capsie_hub.mesh import TriangleMesh, render
from capsie_hub.pose.cameras.geometry import rigid, rolls
from capsie_hub.pose.target.templates import upright_views

SIZE = (640, 480)
INTRINSICS = np.array([[600, 0, 319.5], [0, 600, 239.5], [0, 0, 1]])
CENTRE = np.array([70, 0, 40])  # of the engine
SIDES = 24  # of a cylinder
# A toy engine, in millimetres with z up. Each part is a box or a cylinder along an axis: corners, axis and colour.
ENGINE = [
    ((0, -25, 12), (140, 25, 24), None, (60, 60, 70)),
    ((0, -25, 24), (45, 25, 80), None, (200, 50, 40)),
    ((-6, -30, 80), (52, 30, 87), None, (60, 60, 70)),
    ((10, -26, 52), (35, 26, 72), None, (190, 225, 240)),
    ((45, -22, 24), (132, 22, 68), 0, (40, 110, 190)),
    ((104, -9, 64), (122, 9, 100), 2, (235, 190, 50)),
    ((4, -32, 0), (46, 32, 42), 1, (235, 190, 50)),
    ((62, -31, 0), (88, 31, 26), 1, (235, 190, 50)),
    ((102, -31, 0), (128, 31, 26), 1, (235, 190, 50)),
]


class PoseSample(NamedTuple):
    mesh: TriangleMesh  # in millimetres, with z up
    image: Image.Image  # a render, which is easier than a photograph
    intrinsics: np.ndarray
    box: tuple[int, int, int, int]
    pose: np.ndarray  # the true one


def load_pose_sample() -> PoseSample:
    """A mesh, and a picture of it on a table among blocks."""
    mesh = _joined([_prism(*part) for part in ENGINE])
    view = upright_views(20)[5]
    pose = rigid(view, np.array([45, 25, 520]) - view @ CENTRE)
    rows, columns = np.nonzero(render(mesh, pose, INTRINSICS, SIZE).mask)
    box = (int(columns.min()), int(rows.min()), int(columns.max()) + 1, int(rows.max()) + 1)
    return PoseSample(mesh, _picture(mesh, pose), INTRINSICS.copy(), box, pose)


def sample_frames(sample: PoseSample, count: int) -> Iterator[tuple[Image.Image, np.ndarray]]:
    """Pictures with their true poses, from a camera that sways round the engine and comes back."""
    for phase in np.linspace(0, 2 * np.pi, count, endpoint=False):
        (turn,) = rolls(np.array([0.6 * np.sin(phase)]))
        pose = sample.pose @ rigid(turn, CENTRE - turn @ CENTRE)
        pose[:3, 3] += (1 - np.cos(phase)) * np.array([-35, -10, 25])
        yield _picture(sample.mesh, pose), pose


def _picture(mesh: TriangleMesh, pose: np.ndarray) -> Image.Image:
    rng = np.random.default_rng(0)
    parts = []
    for angle in np.linspace(0, 2 * np.pi, 11, endpoint=False):
        corner = np.array([50 + 190 * np.cos(angle), 170 * np.sin(angle) - 20, 0])
        axis = 2 if rng.random() < 0.5 else None
        parts.append(_prism(corner, corner + rng.uniform(25, 65, 3), axis, rng.integers(40, 230, 3)))
    for left in range(-1200, 1200, 80):
        parts.append(_prism((left, -1500, -9), (left + 80, 1500, 0), None, rng.uniform(0.85, 1) * np.r_[225, 190, 145]))
    doubled = np.array([[2, 0, 0.5], [0, 2, 0.5], [0, 0, 1]]) @ INTRINSICS
    drawn = render(_joined([mesh, *parts]), pose, doubled, (2 * SIZE[0], 2 * SIZE[1])).image
    return Image.fromarray(drawn).filter(ImageFilter.GaussianBlur(1)).reduce(2)


def _prism(low: object, high: object, axis: int | None, colour: object) -> TriangleMesh:
    count = 4 if axis is None else SIDES
    angles = (np.arange(count) + 0.5) * 2 * np.pi / count
    ring = np.stack([np.cos(angles), np.sin(angles)], axis=1) / np.cos(np.pi / count)
    corners = np.concatenate([np.insert(ring, axis or 0, end, axis=1) for end in (-1, 1)])
    faces = []
    for index in range(count):
        following = (index + 1) % count
        faces += [(index, following, count + following), (index, count + following, count + index)]
    faces += [(start, start + index, start + index + 1) for start in (0, count) for index in range(1, count - 1)]
    bounds = np.array([low, high])
    return TriangleMesh(bounds.mean(0) + corners * np.ptp(bounds, axis=0) / 2, faces, np.array(colour) / 255)


def _joined(meshes: list[TriangleMesh]) -> TriangleMesh:
    starts = np.cumsum([0] + [len(mesh.vertices) for mesh in meshes[:-1]])
    return TriangleMesh(
        np.concatenate([mesh.vertices for mesh in meshes]),
        np.concatenate([mesh.faces + start for mesh, start in zip(meshes, starts, strict=True)]),
        np.concatenate([mesh.colours for mesh in meshes]),
    )
