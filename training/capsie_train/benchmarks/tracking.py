"""Tracking and `estimate_all` on renders of objects that the model never saw."""

from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.spatial.distance import pdist

from capsie_hub import CapsIE, CapsIEError, PoseEstimator
from capsie_hub.mesh import load_mesh
from capsie_hub.pose.cameras.geometry import degrees_between
from capsie_hub.pose.found import Pose
from capsie_train.benchmarks.measure import timed
from capsie_train.benchmarks.scenes import INTRINSICS, WALL, Instance, Scene, as_triangle_mesh, bin_scene, video
from capsie_train.evaluation.report import format_table
from capsie_train.render.builtin import build
from capsie_train.render.cluttered.photographs import PhotographPool
from capsie_train.render.meshes.fitting import fit

CLASSES = ("airplane", "car", "cow", "house", "piano", "watering_can")
WELL_VISIBLE = 0.7
INSTANCES = 6  # of the mesh, in a bin


def benchmark_tracking(
    *,
    model: str = "capsie-dino",
    meshes: tuple[Path, ...] = (),
    backgrounds: Path | None = None,
    frames: int = 80,
    device: str = "cpu",
) -> None:
    """Track each mesh from its true first pose through a video of 448 x 448, and find its instances in a bin.

    Args:
        model: A zoo name, a folder or a Hub id.
        meshes: Files of objects without symmetries. By default, six built-in objects.
        backgrounds: A folder of photographs for the wall behind the clutter. By default it is drawn.
        frames: In each video. The first is not timed or scored.
        device: Such as cpu, cuda or auto.
    """
    if frames < 2:
        raise CapsIEError(f"frames is {frames}. Give 2 or more.")
    loaded = CapsIE.from_pretrained(model, device=device)
    built = [build(name, 20) for name in CLASSES]
    photographs = PhotographPool(backgrounds, "val")
    seconds, boxed = [], []
    scores: defaultdict[str, list[Any]] = defaultdict(list)
    for number, mesh in enumerate([fit(load_mesh(path), np.eye(3)) for path in meshes] or built):
        rng = np.random.default_rng(number)
        others = [built[(number + step) % len(built)] for step in range(1, len(built))]
        estimator = PoseEstimator(loaded, as_triangle_mesh(mesh))
        diameter = float(pdist(mesh.vertices[:: 1 + len(mesh.vertices) // 2000]).max())
        clip = list(video(mesh, others, photographs, frames, rng))
        if not number:
            _tracked(estimator, clip[:2], None)  # compiles
        for name, depth in (("Frames with depth", [scene.depth for scene in clip]), ("Frames", None)):
            poses, taken = _tracked(estimator, clip, depth)
            for pose, scene in zip(poses, clip[1:], strict=True):
                scores[f"{name}: within 5 degrees"].append(_is_near(pose, scene.instances[0], 5, diameter))
                if pose.is_confident:
                    scores[f"{name}: precision"].append(_is_near(pose, scene.instances[0], 15, diameter))
        seconds.append(taken)
        box = clip[0].instances[0].box
        boxed.append(timed(partial(estimator.estimate, clip[0].image, box=box, intrinsics=INTRINSICS))[1])

        scene = bin_scene(mesh, others, photographs, rng)
        without_wall = np.where(scene.depth < WALL - 1, scene.depth, 0)
        for name, measured in (("Bins", scene.depth), ("Bins without depth around the objects", without_wall)):
            unclaimed = dict(enumerate(scene.instances[:INSTANCES]))
            for pose in estimator.estimate_all(scene.image, intrinsics=INTRINSICS, depth=measured):
                right = [index for index, truth in unclaimed.items() if _is_near(pose, truth, 15, diameter)]
                scores[f"{name}: precision"].append(bool(right))
                if right:
                    error = np.linalg.norm(pose.translation - unclaimed.pop(right[0]).camera_from_mesh[:3, 3])
                    scores[f"{name}: translation error, in diameters"].append(error / diameter)
            wanted = [index for index in range(INSTANCES) if scene.instances[index].visible >= WELL_VISIBLE]
            scores[f"{name}: well visible instances found"] += [index not in unclaimed for index in wanted]

    rows = [[name, f"{np.mean(values):.3g}", str(len(values))] for name, values in sorted(scores.items()) if values]
    print(f"{model} on {loaded.device}, with {torch.get_num_threads()} threads.")
    print("\n".join(format_table(["", "Mean", "Of"], rows)))
    rate, usual = (frames - 1) / np.mean(seconds), (frames - 1) / np.median(seconds)  # searches rule the mean
    print(f"{rate:.3g} frames a second, and {usual:.3g} in the median video.")
    print(f"A boxed estimate takes {np.median(boxed):.3g} seconds.")


def _tracked(estimator: PoseEstimator, clip: list[Scene], depth: list[np.ndarray] | None) -> tuple[list[Pose], float]:
    """The poses after the first, and the seconds for them all."""
    first = clip[0].instances[0].camera_from_mesh
    poses = estimator.track([scene.image for scene in clip], pose=first, intrinsics=INTRINSICS, depth=depth)
    next(poses)
    return timed(lambda: list(poses))


def _is_near(pose: Pose, truth: Instance, degrees: float, diameter: float) -> bool:
    offset = np.linalg.norm((pose.matrix - truth.camera_from_mesh)[:3, 3])
    return bool(degrees_between(pose.matrix, truth.camera_from_mesh) < degrees and offset < diameter / 10)
