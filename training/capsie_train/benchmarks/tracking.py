"""Tracking and `estimate_all` on renders of objects that the model never saw."""

from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.spatial.distance import pdist

from capsie_hub import CapsIE, CapsIEError, PoseEstimator
from capsie_hub.pose.cameras.geometry import degrees_between
from capsie_hub.pose.found import Pose
from capsie_train.benchmarks.measure import timed
from capsie_train.benchmarks.scenes import INTRINSICS, WALL, Instance, as_triangle_mesh, bin_scene, video
from capsie_train.evaluation.report import format_table
from capsie_train.render.builtin import build
from capsie_train.render.cluttered.photographs import PhotographPool

CLASSES = ("airplane", "car", "cow", "house", "piano", "watering_can")
WELL_VISIBLE = 0.7
INSTANCES = 6  # of the mesh, in a bin


def benchmark_tracking(*, model: str = "capsie-dino", frames: int = 80, device: str = "cpu") -> None:
    """Track six built-in objects from their true first poses through videos of 448 x 448, and find them in bins.

    Args:
        model: A zoo name, a folder or a Hub id.
        frames: In each video. The first is not timed or scored.
        device: Such as cpu, cuda or auto.
    """
    if frames < 2:
        raise CapsIEError(f"frames is {frames}. Give 2 or more.")
    loaded = CapsIE.from_pretrained(model, device=device)
    built = [build(name, 20) for name in CLASSES]
    photographs = PhotographPool(None, "val")
    scores: defaultdict[str, list[Any]] = defaultdict(list)
    for number, mesh in enumerate(built):
        rng = np.random.default_rng(number)
        others = built[number + 1 :] + built[:number]
        estimator = PoseEstimator(loaded, as_triangle_mesh(mesh))
        diameter = float(pdist(mesh.vertices[:: 1 + len(mesh.vertices) // 2000]).max())
        images, depths, truths = zip(*video(mesh, others, photographs, frames, rng), strict=True)
        track = partial(estimator.track, pose=truths[0][0].camera_from_mesh, intrinsics=INTRINSICS)
        list(track(images[:2]))  # compiles
        for name, depth in (("Frames with depth", depths), ("Frames", None)):
            later = track(images, depth=depth)
            next(later)
            poses, seconds = timed(partial(list[Pose], later))
            scores[f"{name}: seconds for each"] += [seconds / len(poses)] * len(poses)
            for pose, (truth, _) in zip(poses, truths[1:], strict=True):
                scores[f"{name}: within 5 degrees"].append(_is_near(pose, truth, 5, diameter))
                if pose.is_confident:
                    scores[f"{name}: precision"].append(_is_near(pose, truth, 15, diameter))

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
    print(f"Without depth, that is {1 / np.mean(scores['Frames: seconds for each']):.3g} frames a second.")


def _is_near(pose: Pose, truth: Instance, degrees: float, diameter: float) -> bool:
    offset = np.linalg.norm((pose.matrix - truth.camera_from_mesh)[:3, 3])
    return bool(degrees_between(pose.matrix, truth.camera_from_mesh) < degrees and offset < diameter / 10)
