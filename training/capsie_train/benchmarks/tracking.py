"""Tracking and `estimate_all` on renders of objects that the model never saw, beside their targets."""

import time
from pathlib import Path

import numpy as np
import torch

from capsie_hub import CapsIE, CapsIEError, PoseEstimator
from capsie_hub.mesh import TriangleMesh, load_mesh
from capsie_hub.pose.cameras.geometry import degrees_between
from capsie_hub.pose.sample import INTRINSICS
from capsie_train.benchmarks.scenes import Frame, bin_of, resized, video
from capsie_train.evaluation.report import format_table
from capsie_train.render.builtin import build
from capsie_train.render.cluttered.photographs import PhotographPool

CLASSES = ("airplane", "car", "cow", "house", "piano", "watering_can")
WELL_VISIBLE = 0.7
TARGETS = {
    "Frames a second": "30",
    "Times faster than a boxed estimate": "20",
    "Frames a second in the median video": "",
    "Times faster in that video": "",
    "Frames within 5 degrees and a tenth of the diameter": "0.9",
    "The same with depth": "",
    "Bins: well visible instances found": "0.85",
    "Bins: precision": "0.95",
    "Bins: median translation error, % of the diameter": "under 1",
}


def benchmark_tracking(
    *,
    model: str = "capsie-dino",
    meshes: tuple[Path, ...] = (),
    backgrounds: Path | None = None,
    frames: int = 80,
    device: str = "cpu",
) -> None:
    """Track each mesh from its true first pose through a video of 640 x 480, and find its instances in a bin.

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
    built = [
        resized(TriangleMesh(one.vertices, one.faces, one.colours)) for one in (build(name, 20) for name in CLASSES)
    ]
    photographs = PhotographPool(backgrounds, "val")
    seconds, boxed, plain, deep, found, errors = [], [], [], [], [], []
    for number, mesh in enumerate([resized(load_mesh(path)) for path in meshes] or built):
        rng = np.random.default_rng(number)
        others = [built[(number + step) % len(built)] for step in range(1, len(built))]
        estimator = PoseEstimator(loaded, mesh)
        some = mesh.vertices[:: 1 + len(mesh.vertices) // 2000]
        diameter = max(float(np.linalg.norm(some - vertex, axis=1).max()) for vertex in some)
        clip = list(video(mesh, others, photographs, frames, rng))
        if not number:
            _tracked(estimator, clip[:2], diameter, with_depth=False)  # compiles
        rights, taken, box = _tracked(estimator, clip, diameter, with_depth=False)
        plain += rights
        seconds.append(taken)
        deep += _tracked(estimator, clip, diameter, with_depth=True)[0]
        start = time.perf_counter()
        estimator.estimate(clip[0].image, box=box, intrinsics=INTRINSICS)
        boxed.append(time.perf_counter() - start)

        scene = bin_of(mesh, others, photographs, rng)
        unclaimed = dict(enumerate(scene.poses))
        for pose in estimator.estimate_all(scene.image, intrinsics=INTRINSICS, depth=scene.depth):
            right = [index for index, truth in unclaimed.items() if _is_near(pose.matrix, truth, 15, diameter)]
            errors.append(
                np.linalg.norm(pose.translation - unclaimed.pop(right[0])[:3, 3]) / diameter if right else np.inf
            )
        found += [index not in unclaimed for index, share in enumerate(scene.visible) if share >= WELL_VISIBLE]

    rates = (frames - 1) / np.array([np.mean(seconds), np.median(seconds)])  # searches for a lost object rule the mean
    speeds = [figure for rate in rates for figure in (rate, rate * np.median(boxed))]
    shares = [np.mean(values or [0]) for values in (plain, deep, found, np.isfinite(errors).tolist())]
    values = [*speeds, *shares, 100 * np.median(errors or [np.inf])]
    rows = [[name, f"{value:.3g}", target] for (name, target), value in zip(TARGETS.items(), values, strict=True)]
    print(f"{model} on {loaded.device}, with {torch.get_num_threads()} threads.")
    print(f"{len(plain):,} frames of {len(seconds)} videos, and {len(found)} well visible instances in as many bins.")
    print("\n".join(format_table(["", "Measured", "Target"], rows)))


def _tracked(
    estimator: PoseEstimator, clip: list[Frame], diameter: float, *, with_depth: bool
) -> tuple[list[bool], float, tuple[float, ...]]:
    """Whether each later frame is right, the seconds for them all, and the first frame's box."""
    depth = [frame.depth for frame in clip] if with_depth else None
    poses = estimator.track([frame.image for frame in clip], pose=clip[0].poses[0], intrinsics=INTRINSICS, depth=depth)
    first = next(poses)
    start = time.perf_counter()
    later = list(poses)
    seconds = time.perf_counter() - start
    rights = [_is_near(pose.matrix, frame.poses[0], 5, diameter) for pose, frame in zip(later, clip[1:], strict=True)]
    return rights, seconds, first.box


def _is_near(pose: np.ndarray, truth: np.ndarray, degrees: float, diameter: float) -> bool:
    return bool(degrees_between(pose, truth) < degrees and np.linalg.norm((pose - truth)[:3, 3]) < diameter / 10)
