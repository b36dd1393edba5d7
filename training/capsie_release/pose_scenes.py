"""Rendered tables with several objects in known poses, on which the estimator's confidence is fitted.

No object looks quite like its mesh, since no real one does: its shape, its colours and its gloss all differ a little.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter
from scipy.spatial.transform import Rotation

from capsie_hub.mesh.triangle_mesh import Paint, TriangleMesh
from capsie_hub.pose.cameras.geometry import Box, Photograph, rigid
from capsie_train.render.backgrounds import random_background
from capsie_train.render.cluttered.camera import photographed
from capsie_train.render.cluttered.photographs import PhotographPool
from capsie_train.render.cluttered.printing import weathered
from capsie_train.render.drawing.draw import Shot, draw, rows
from capsie_train.render.drawing.shading import Finish, Floor, vector
from capsie_train.render.mesh import Mesh
from capsie_train.render.random_scene import random_lights, world_to_camera

SIDE = 448
FOCAL = 2.4  # in half widths
INTRINSICS = np.array([[FOCAL * SIDE / 2, 0, (SIDE - 1) / 2], [0, FOCAL * SIDE / 2, (SIDE - 1) / 2], [0, 0, 1]])
WIDTHS = (0.11, 0.75)  # the least and the most of the picture that a typical object's bounding sphere spans


class Instance(NamedTuple):
    camera_from_mesh: np.ndarray
    box: Box | None  # of what is visible
    visible: float  # the share of it that is in the picture and that nothing hides


class Scene(NamedTuple):
    photograph: Photograph
    instances: list[Instance]


def as_triangle_mesh(mesh: Mesh) -> TriangleMesh:
    count = len(mesh.faces)
    paint = Paint(
        np.zeros((len(mesh.vertices), 2), np.float32) if mesh.uv is None else np.array(mesh.uv),
        None if mesh.textures is None else np.array(mesh.textures),
        np.full(count, -1, np.int32) if mesh.face_textures is None else np.array(mesh.face_textures),
        np.ones(count, np.float32) if mesh.opacity is None else np.array(mesh.opacity),
    )
    return TriangleMesh(mesh.vertices, mesh.faces, mesh.colours.clip(0, 1), paint=paint)


def table_scene(meshes: Sequence[Mesh], photographs: PhotographPool, rng: np.random.Generator) -> Scene:
    to_camera = world_to_camera(np.array([[0, rng.uniform(15, 70), rng.normal(0, 10)]])).as_matrix()[0]
    distance = FOCAL / math.exp(rng.uniform(*np.log(WIDTHS)))
    lights = random_lights(rng, to_camera, np.zeros(3))
    image = _table(photographs, rng)
    places = np.column_stack([_scattered(len(meshes), distance / FOCAL, rng), np.zeros(len(meshes))])
    positions = places @ to_camera.T + (0, 0, distance)
    owners = np.full((SIDE, SIDE), -1)
    poses, areas = {}, {}
    for index in np.argsort(-positions[:, 2]):
        position = positions[index] * rng.uniform(0.85, 1.2)  # as if objects differed in size
        if position[2] < 2:
            continue
        mesh = weathered(meshes[index], photographs, rng) if rng.random() < 0.6 else meshes[index]
        turn = Rotation.from_quat(rng.standard_normal(4) * ((0, 0, 1, 1) if rng.random() < 0.7 else 1)).as_matrix()
        up = to_camera[:, 2]
        shot = Shot(
            rotation=to_camera @ turn,
            scale=np.exp(rng.normal(0, 0.015, 3)),
            position=position,
            focal=FOCAL,
            background=image,
            floor=Floor(vector(up), float(position @ up + (mesh.vertices @ turn[2]).min()), False, rng.uniform(0, 0.6)),
            lights=lights._replace(spot_position=vector(lights.spot_position + position)),
            finish=_finish(rng),
        )
        drawn = draw(_dented(mesh, rng), shot)
        image = drawn.image
        covered = drawn.faces[::2, ::2] >= 0
        owners[covered] = index
        corners = (mesh.vertices @ shot.rotation.T + position) @ INTRINSICS.T
        inside = (np.abs(corners[:, :2] / corners[:, 2:] - SIDE / 2) < SIDE / 2).all(1).mean()
        poses[index], areas[index] = rigid(shot.rotation, position), covered.sum() / max(inside, 0.01)
    instances = [
        Instance(
            poses.get(index, np.eye(4)),
            Image.fromarray(owners == index).getbbox(),
            (owners == index).sum() / max(areas.get(index, 0), 1),
        )
        for index in range(len(meshes))
    ]
    pixels = photographed(image, np.zeros((1, 1), bool), rng, detail=SIDE / 2)
    return Scene(Photograph(Image.fromarray(pixels), INTRINSICS), instances)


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
