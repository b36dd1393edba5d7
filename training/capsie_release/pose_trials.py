"""Estimates on rendered scenes, with whether each is right: the examples on which the confidence is fitted."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from capsie_hub import CapsIE, CapsIEError, PoseEstimator, SearchSettings
from capsie_hub.mesh import TriangleMesh
from capsie_hub.pose.cameras.geometry import Box, Photograph, degrees_between
from capsie_hub.pose.search.instances import find_one, sharing_one_frame
from capsie_hub.pose.search.scoring import Cues
from capsie_hub.pose.target.prepared import Target
from capsie_train.benchmarks.scenes import INTRINSICS, Instance, as_triangle_mesh, table_scene
from capsie_train.evaluation.bop.poses import RIGHT_DEGREES
from capsie_train.render.backgrounds import random_colour
from capsie_train.render.cluttered.photographs import PhotographPool
from capsie_train.render.cluttered.printing import printed
from capsie_train.render.cluttered.scene import thickened
from capsie_train.render.mesh import Mesh

SOUGHT = 3  # meshes, which are prepared once and looked for in each of a group's scenes
SCENES = 4
STRANGERS = 5  # other objects in a scene
MESHES = 2 * SOUGHT + STRANGERS + 3  # of a group
TEMPLATES = 36
SETTINGS = SearchSettings(looks=4, candidates=8, finalists=1, frame_tokens=1024, windows=8, places=3)
LEAST_VISIBLE = 0.25
RIGHT_OFFSET = 0.15  # of the distance
MOST = 0.8  # of two drawings, that must be alike for their poses to look the same


def trials(
    model: CapsIE, meshes: Sequence[Mesh], photographs: PhotographPool, rng: np.random.Generator
) -> list[tuple[Cues, bool]]:
    """One group's. The first `SOUGHT` of the meshes are looked for, and the others stand around."""
    sought = [_painted(mesh, photographs, rng) for mesh in meshes[:SOUGHT]]
    others = [_painted(mesh, photographs, rng) for mesh in meshes[SOUGHT:]]
    try:
        given = [TriangleMesh(it.vertices, it.faces) if rng.random() < 0.5 else as_triangle_mesh(it) for it in sought]
        targets = [PoseEstimator(model, mesh, templates=TEMPLATES, settings=SETTINGS)._target for mesh in given]
    except CapsIEError:  # such as a flat mesh
        return []
    results = []
    for _ in range(SCENES):
        roles = rng.choice(["present", "absent", "look-alike"], SOUGHT, p=(0.62, 0.26, 0.12))
        strangers = [others[index] for index in rng.permutation(len(others))]
        shown = [
            {"present": mesh, "absent": stranger, "look-alike": _repainted(mesh, photographs, rng)}[role]
            for mesh, stranger, role in zip(sought, strangers[STRANGERS:], roles, strict=False)
        ]
        scene = table_scene([*shown, *strangers[:STRANGERS]], photographs, rng)
        photograph = Photograph(Image.fromarray(scene.image), INTRINSICS)
        with sharing_one_frame():
            for target, role, instance in zip(targets, roles, scene.instances, strict=False):
                is_there = role == "present" or (role == "look-alike" and target.shape.is_colourless)
                is_seen = is_there and instance.visible > LEAST_VISIBLE
                for box in _boxes(instance, scene.instances[SOUGHT:], role, rng):
                    found = find_one(target, photograph, box)
                    assert found.evidence is not None
                    is_found = bool(is_seen) and is_right(target, found.camera_from_shape, instance)
                    results.append((found.evidence.cues, is_found))
    return results


def _painted(mesh: Mesh, photographs: PhotographPool, rng: np.random.Generator) -> Mesh:
    mesh = thickened(mesh, rng.uniform(0.3, 0.7)) if rng.random() < 0.8 else mesh
    is_plain = mesh.textures is None and np.ptp(mesh.colours) < 0.02
    return _repainted(mesh, photographs, rng) if is_plain or rng.random() < 0.4 else mesh


def _repainted(mesh: Mesh, photographs: PhotographPool, rng: np.random.Generator) -> Mesh:
    if rng.random() < 0.45 and (other := printed(mesh, photographs, rng)) is not mesh:
        return other
    colours = np.tile(random_colour(rng).astype(np.float32), (len(mesh.vertices), 1))
    return replace(mesh, colours=colours, uv=None, textures=None, face_textures=None)


def _boxes(own: Instance, strangers: Sequence[Instance], role: str, rng: np.random.Generator) -> list[Box | None]:
    """None is a search. A box is on the object or on what stands in its place, on a part of it, or on another."""
    boxes: list[Box | None] = [None] if rng.random() < (0.8 if role == "absent" else 0.35) else []
    if own.box is not None:
        low, high = np.reshape(own.box, (2, 2))
        boxes.append(own.box)
        if role == "present" and rng.random() < 0.2:
            sides = (high - low) * rng.uniform(0.3, 0.65, 2)
            corner = low + (high - low - sides) * rng.integers(2, size=2)
            boxes.append((*corner, *(corner + sides)))
    if rng.random() < 0.1:
        boxes += [other.box for other in strangers[:1] if other.box is not None]
    return [box for box in boxes if box is None or min(box[2] - box[0], box[3] - box[1]) > 6]


def is_right(target: Target, found: np.ndarray, truth: Instance) -> bool:
    """Near the true pose, or near one that looks the same, since the meshes' symmetries are not declared."""
    shape = target.shape
    true = shape.camera_from_shape(truth.camera_from_mesh)
    if np.linalg.norm((found - true)[:3, 3]) > RIGHT_OFFSET * np.linalg.norm(true[:3, 3]):
        return False
    one, other = (shape.draw(pose, shape.window(pose), 48) for pose in (found, true))
    if np.abs(other.window.project(one.window.turn[2])).max() > 0.3:
        return False
    if degrees_between(found, true) < RIGHT_DEGREES:
        return True
    both = one.mask & other.mask
    if both.sum() <= MOST * (one.mask | other.mask).sum():
        return False
    gaps = (one.depth - other.depth)[both]
    colour_gaps = np.abs(one.colours[both].astype(int) - other.colours[both]).mean(1)
    return bool(np.quantile(np.abs(gaps - np.median(gaps)), MOST) < 0.1 and np.quantile(colour_gaps, MOST) < 25)
