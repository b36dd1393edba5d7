"""Rendered tables, bins and videos with objects in known poses. Lengths are in radii of the meshes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter
from scipy.spatial.transform import Rotation

from capsie_hub.mesh.drawing.vectors import rows, vector
from capsie_hub.mesh.triangle_mesh import TriangleMesh
from capsie_hub.pose.cameras.geometry import Box, rigid
from capsie_train.render.backgrounds import random_background
from capsie_train.render.cluttered.camera import photographed
from capsie_train.render.cluttered.photographs import PhotographPool
from capsie_train.render.cluttered.printing import weathered
from capsie_train.render.drawing.draw import Shot, draw, to_bytes
from capsie_train.render.drawing.shading import Finish, Floor, Lights
from capsie_train.render.mesh import Mesh
from capsie_train.render.random_scene import random_lights, world_to_camera

SIDE = 448
FOCAL = 2.4  # in half widths
INTRINSICS = np.array([[FOCAL * SIDE / 2, 0, (SIDE - 1) / 2], [0, FOCAL * SIDE / 2, (SIDE - 1) / 2], [0, 0, 1]])
WIDTHS = (0.11, 0.75)  # the least and the most of the picture that a typical object's bounding sphere spans
MOST_DEGREES = 5  # from one frame of a video to the next
MOST_SHIFT = 0.12  # likewise. It is about 10 pixels
LEG = 12  # frames, after which the motion changes at once
DEPTH_NOISE = 0.027  # 2 mm for an object that is 150 mm across
HOLES = 0.05  # of the depth
WALL = 13  # its distance, behind a bin or a video


class Instance(NamedTuple):
    camera_from_mesh: np.ndarray
    box: Box | None  # of what is visible
    visible: float  # the share of it that is in the picture and that nothing hides


class Scene(NamedTuple):
    image: np.ndarray
    depth: np.ndarray  # 0 where it is missing
    instances: list[Instance]


def as_triangle_mesh(mesh: Mesh) -> TriangleMesh:
    plain = TriangleMesh(mesh.vertices, mesh.faces).paint
    own = {name: np.array(values) for name in vars(plain) if (values := getattr(mesh, name)) is not None}
    return TriangleMesh(mesh.vertices, mesh.faces, mesh.colours.clip(0, 1), paint=replace(plain, **own))


def table_scene(meshes: Sequence[Mesh], photographs: PhotographPool, rng: np.random.Generator) -> Scene:
    """No object looks quite like its mesh, since no real one does: its shape, colours and gloss differ a little."""
    to_camera = world_to_camera(np.array([[0, rng.uniform(15, 70), rng.normal(0, 10)]])).as_matrix()[0]
    distance = FOCAL / math.exp(rng.uniform(*np.log(WIDTHS)))
    lights = random_lights(rng, to_camera, np.zeros(3))
    image = _table(photographs, rng)
    places = np.column_stack([_scattered(len(meshes), distance / FOCAL, rng), np.zeros(len(meshes))])
    positions = places @ to_camera.T + (0, 0, distance)
    shots = {}
    for index in np.argsort(-positions[:, 2]):
        position = positions[index] * rng.uniform(0.85, 1.2)  # as if objects differed in size
        if position[2] < 2:
            continue
        mesh = weathered(meshes[index], photographs, rng) if rng.random() < 0.6 else meshes[index]
        turn = Rotation.from_quat(rng.standard_normal(4) * ((0, 0, 1, 1) if rng.random() < 0.7 else 1)).as_matrix()
        up = to_camera[:, 2]
        scale = np.exp(rng.normal(0, 0.015, 3))
        floor = Floor(vector(up), float(position @ up + (mesh.vertices @ turn[2]).min()), False, rng.uniform(0, 0.6))
        shot = Shot(to_camera @ turn, scale, position, FOCAL, image, floor, lights, _finish(rng))
        shots[index] = _dented(mesh, rng), shot
    scene = _drawn(image, shots, len(meshes))
    return scene._replace(image=photographed(scene.image, np.zeros((1, 1), bool), rng, detail=SIDE / 2))


def bin_scene(mesh: Mesh, others: Sequence[Mesh], photographs: PhotographPool, rng: np.random.Generator) -> Scene:
    """Six instances and then four other objects, which hide each other."""
    poses: list[np.ndarray] = []
    while len(poses) < 10:
        pose = _random_pose(rng, (-2.2, -2.2, 7), (2.2, 2.2, 9.4))
        if all(np.linalg.norm((pose - other)[:3, 3]) > 1.3 for other in poses):
            poses.append(pose)
    meshes = [mesh] * 6 + [others[index % len(others)] for index in range(4)]
    lights = random_lights(rng, np.diag([1, -1, -1]), np.zeros(3))
    return _sensed(_floating(_table(photographs, rng), meshes, poses, lights), rng)


def video(
    mesh: Mesh, others: Sequence[Mesh], photographs: PhotographPool, count: int, rng: np.random.Generator
) -> Iterator[Scene]:
    """The mesh tumbles before sliding clutter, while another one circles in front of it."""
    lights = random_lights(rng, np.diag([1, -1, -1]), np.zeros(3))
    clutter = [_random_pose(rng, (-4, -4, 9), (4, 4, 11.5)) for _ in range(20)]
    wall = _floating(_table(photographs, rng), [others[index % len(others)] for index in range(20)], clutter, lights)
    pose, occluder = (_random_pose(rng, (0, 0, 6.6), (0, 0, 6.6)) for _ in range(2))
    small = replace(others[0], vertices=0.55 * others[0].vertices)
    for number in range(count):
        if number % LEG == 0:
            spin = Rotation.from_rotvec(_of_length(rng.normal(size=3), MOST_DEGREES, rng), degrees=True).as_matrix()
            step = _of_length(rng.uniform((-1, -1, 5.6), (1, 1, 7.8)) - pose[:3, 3], MOST_SHIFT, rng)
        pose = rigid(spin @ pose[:3, :3], pose[:3, 3] + step)
        bearing = np.array([np.cos(number / 10), np.sin(number / 10), 0])
        occluder = rigid(occluder[:3, :3], 0.73 * pose[:3, 3] + (0.72 + 0.31 * np.cos(number / 7)) * bearing)
        image, depth = (np.roll(layer, 2 * number, axis=1) for layer in wall[:2])
        scene = _floating(image, [mesh, small], [pose, occluder], lights)
        yield _sensed(scene._replace(depth=np.where(scene.depth > 0, scene.depth, depth)), rng)


def _floating(background: np.ndarray, meshes: Sequence[Mesh], poses: Sequence[np.ndarray], lights: Lights) -> Scene:
    no_floor = Floor((0.0, 0.0, -1.0), 0.0, False, 0.0)
    shots = [Shot(pose[:3, :3], np.ones(3), pose[:3, 3].copy(), FOCAL, background, no_floor, lights) for pose in poses]
    far_first = np.argsort([-shot.position[2] for shot in shots], kind="stable")
    return _drawn(background, {index: (meshes[index], shots[index]) for index in far_first}, len(meshes))


def _drawn(image: np.ndarray, shots: dict[int, tuple[Mesh, Shot]], count: int) -> Scene:
    """The shots are in order from far to near, under the numbers of their instances. The image stays in 0..1."""
    owners = np.full((SIDE, SIDE), -1)
    depth = np.zeros((SIDE, SIDE), np.float32)
    poses = np.tile(np.eye(4), (count, 1, 1))
    areas = np.ones(count)
    for index, (mesh, shot) in shots.items():
        lights = shot.lights._replace(spot_position=vector(shot.lights.spot_position + shot.position))
        image, nearness, faces = draw(mesh, replace(shot, background=image, lights=lights))
        covered = faces[::2, ::2] >= 0
        owners[covered] = index
        depth[covered] = 1 / nearness[::2, ::2][covered]
        corners = (mesh.vertices @ shot.rotation.T + shot.position) @ INTRINSICS.T
        inside = (np.abs(corners[:, :2] / corners[:, 2:] - SIDE / 2) < SIDE / 2).all(1).mean()
        poses[index] = rigid(shot.rotation, shot.position)
        areas[index] = max(covered.sum() / max(inside, 0.01), 1)
    masks = (owners == index for index in range(count))
    instances = [
        Instance(pose, Image.fromarray(mask).getbbox(), mask.sum() / area)
        for pose, mask, area in zip(poses, masks, areas, strict=True)
    ]
    return Scene(image, depth, instances)


def _sensed(scene: Scene, rng: np.random.Generator) -> Scene:
    """As a depth camera records it, with blur, noise and holes."""
    blurred = np.asarray(Image.fromarray(to_bytes(scene.image)).filter(ImageFilter.GaussianBlur(0.7)))
    noisy = (blurred + rng.integers(-4, 5, blurred.shape, np.int16)).clip(0, 255).astype(np.uint8)
    is_hole = np.kron(rng.random((SIDE // 8, SIDE // 8)) < HOLES, np.ones((8, 8), bool))
    depth = np.where(scene.depth > 0, scene.depth, WALL) + DEPTH_NOISE * rng.standard_normal((SIDE, SIDE), np.float32)
    return Scene(noisy, np.where(is_hole, 0, depth), scene.instances)


def _random_pose(rng: np.random.Generator, low: Sequence[float], high: Sequence[float]) -> np.ndarray:
    return rigid(Rotation.from_quat(rng.normal(size=4)).as_matrix(), rng.uniform(low, high))


def _of_length(direction: np.ndarray, most: float, rng: np.random.Generator) -> np.ndarray:
    return np.asarray(direction / np.linalg.norm(direction) * rng.uniform(0.5, 1) * most)


def _table(photographs: PhotographPool, rng: np.random.Generator) -> np.ndarray:
    if rng.random() < 0.25:
        return random_background(rng, SIDE)
    return np.asarray(photographs.crop(SIDE, rng).filter(ImageFilter.GaussianBlur(rng.uniform(0, 1)))) / 255


def _scattered(count: int, reach: float, rng: np.random.Generator) -> np.ndarray:
    """(count, 2) places on the table that hardly overlap. The first are the nearest to its middle."""
    places: list[np.ndarray] = []
    reach *= 0.5
    while len(places) < count:
        place = rng.uniform(-reach, reach, 2)
        if all(np.linalg.norm(place - other) > 1.3 for other in places):
            places.append(place)
        reach *= 1.04
    return np.array(places)


def _finish(rng: np.random.Generator) -> Finish:
    """The colours are paler or deeper than the file's, and slightly tinted."""
    grey = np.full((3, 3), 1 / 3)
    mixing = np.exp(rng.normal(0, 0.08, (3, 1))) * (grey + rng.uniform(0.6, 1.25) * (np.eye(3) - grey))
    return Finish(mixing=rows(mixing), gloss=0.8 * rng.random() ** 2)


def _dented(mesh: Mesh, rng: np.random.Generator) -> Mesh:
    waves = np.sin(mesh.vertices @ rng.normal(0, 4, (3, 3)) + rng.uniform(0, 7, 3))
    return replace(mesh, vertices=(mesh.vertices + rng.uniform(0, 0.02) * waves).astype(np.float32))
