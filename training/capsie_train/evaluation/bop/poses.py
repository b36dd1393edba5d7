"""Running the pose estimator over a BOP data set, and scoring each of its stages."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from capsie_hub import PoseEstimator
from capsie_hub.mesh import load_mesh
from capsie_hub.pose.cameras.geometry import Box
from capsie_hub.pose.search.instances import find_one, sharing_one_frame
from capsie_train.data.readers.bop_files import WELL_VISIBLE, Benchmark, Frame
from capsie_train.evaluation.bop import errors

FINAL = "outlined"  # the stage that gives the estimator's answer
RIGHT_DEGREES = 15  # of a pose that the confidence should vouch for
CONFIDENCE_STEPS = (0, 0.2, 0.5, 0.8, 1)


class Estimate(NamedTuple):
    object_id: int
    confidence: float
    poses: dict[str, np.ndarray]  # after each stage, from the mesh file to the camera


class Answers(NamedTuple):
    frame: Frame
    width: int
    estimates: list[Estimate]
    seconds: float


class TargetScore(NamedTuple):
    """Of one stage on one instance. Without an estimate it is 180 degrees off, with no confidence."""

    object_id: int
    visibility: float
    confidence: float
    degrees: float
    mssd_recall: float
    mspd_recall: float


def estimate_poses(
    prepare: Callable[[Path], PoseEstimator], benchmark: Benchmark, frames: list[Frame], *, search: bool, workers: int
) -> list[Answers]:
    """One estimate for each true box, or with `search` one for each object that is listed for a frame."""
    object_ids = sorted({target.object_id for frame in frames for target in frame.instances})
    paths = [benchmark.mesh_path(object_id) for object_id in object_ids]
    threads = torch.get_num_threads()
    # An estimate is many small steps, so threads do better on a frame each than together on one.
    pool = ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(max(1, threads // workers),))
    try:
        prepared = dict(zip(object_ids, pool.map(prepare, paths), strict=True))
        answers = pool.map(partial(_answer, prepared, search=search), frames)
        return list(tqdm(answers, total=len(frames), unit="frame", disable=None, leave=False))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)


def _answer(prepared: Mapping[int, PoseEstimator], frame: Frame, *, search: bool) -> Answers:
    photograph = frame.photograph()
    start = time.perf_counter()
    if search:
        sought: list[tuple[int, Box | None]] = sorted({(one.object_id, None) for one in frame.instances})
    else:
        sought = [(one.object_id, one.box) for one in frame.instances if one.box]
    estimates = []
    with sharing_one_frame():
        for object_id, box in sought:
            target = prepared[object_id]._target
            found = find_one(target, photograph, box)
            stages = {**found.stages, FINAL: found.camera_from_shape}
            poses = {stage: target.shape.camera_from_mesh(pose) for stage, pose in stages.items()}
            estimates.append(Estimate(object_id, found.confidence, poses))
    return Answers(frame, photograph.image.width, estimates, time.perf_counter() - start)


def score_poses(benchmark: Benchmark, answers: Sequence[Answers]) -> dict[str, Any]:
    """A summary for each of the `stages`, and of the final poses for each of the `objects`."""
    stages = list(dict.fromkeys(stage for one in answers for estimate in one.estimates for stage in estimate.poses))
    scores: dict[str, list[TargetScore]] = {stage: [] for stage in stages or [FINAL]}
    object_ids = sorted({target.object_id for one in answers for target in one.frame.instances})
    for object_id in object_ids:
        vertices = load_mesh(benchmark.mesh_path(object_id, for_scoring=True)).vertices
        facts = object_id, vertices, benchmark.symmetries(object_id), benchmark.diameter(object_id)
        for stage, found in scores.items():
            found.extend(score for one in answers for score in _scores(one, stage, *facts))
    final = scores[FINAL]
    return {
        "frames": len(answers),
        "targets": len(final),
        "well_visible_targets": sum(score.visibility >= WELL_VISIBLE for score in final),
        "calibration": _calibration(final),
        "stages": {stage: _summary(found) for stage, found in scores.items()},
        "objects": {str(one): _summary([score for score in final if score.object_id == one]) for one in object_ids},
    }


def result_rows(answers: Sequence[Answers]) -> list[str]:
    """BOP's result CSV. Its `time` is the whole picture's, and so the same in each of the picture's rows."""
    rows = ["scene_id,im_id,obj_id,score,R,t,time"]
    for frame, _, estimates, seconds in answers:
        for object_id, confidence, poses in estimates:
            pose = poses[FINAL]
            rotation, translation = (" ".join(map(str, part.ravel().tolist())) for part in (pose[:3, :3], pose[:3, 3]))
            rows.append(
                f"{frame.scene_id},{frame.image_id},{object_id},{confidence},{rotation},{translation},{seconds}"
            )
    return rows


def _scores(
    answers: Answers, stage: str, object_id: int, vertices: np.ndarray, symmetries: np.ndarray, diameter: float
) -> list[TargetScore]:
    targets = [target for target in answers.frame.instances if target.object_id == object_id]
    if not targets:
        return []
    estimates = [estimate for estimate in answers.estimates if estimate.object_id == object_id]
    estimates.sort(key=lambda estimate: -estimate.confidence)
    distances = np.empty((len(estimates), len(targets)))
    pixels = np.empty_like(distances)
    for row, column in np.ndindex(distances.shape):
        pair = estimates[row].poses[stage], targets[column].pose, symmetries, vertices
        distances[row, column] = errors.mssd(*pair) / diameter
        pixels[row, column] = errors.mspd(*pair, answers.frame.intrinsics) * errors.MSPD_WIDTH / answers.width
    mssd_recalls = errors.recalled(distances, errors.MSSD_THRESHOLDS)
    mspd_recalls = errors.recalled(pixels, errors.MSPD_THRESHOLDS)

    confidences = np.zeros(len(targets))
    degrees = np.full(len(targets), 180.0)
    is_taken = np.zeros(len(targets), bool)
    for estimate, row in zip(estimates, pixels, strict=True):
        nearest = np.where(is_taken, np.inf, row).argmin()
        is_taken[nearest] = True
        confidences[nearest] = estimate.confidence
        degrees[nearest] = errors.rotation_error(estimate.poses[stage], targets[nearest].pose, symmetries)
    columns = zip(targets, confidences, degrees, mssd_recalls, mspd_recalls, strict=True)
    return [TargetScore(object_id, target.visibility, *map(float, rest)) for target, *rest in columns]


def _summary(scores: Sequence[TargetScore]) -> dict[str, float]:
    """Rotation errors are of the well visible targets, and are left out if there are none. Recalls are of all."""
    degrees = [score.degrees for score in scores if score.visibility >= WELL_VISIBLE]
    mssd = float(np.mean([score.mssd_recall for score in scores]))
    mspd = float(np.mean([score.mspd_recall for score in scores]))
    recalls = {"mssd_recall": mssd, "mspd_recall": mspd, "mean_recall": (mssd + mspd) / 2}
    return errors.summarise_degrees(degrees) | recalls if degrees else recalls


def _calibration(scores: Sequence[TargetScore]) -> list[dict[str, float]]:
    """For each range of the confidence: how many targets have it, and how many of those are right."""
    steps = np.digitize([score.confidence for score in scores], CONFIDENCE_STEPS[1:-1])
    is_right = np.array([score.degrees < RIGHT_DEGREES for score in scores])
    return [
        {"from": low, "to": high, "targets": int((steps == step).sum()), "right": int(is_right[steps == step].sum())}
        for step, (low, high) in enumerate(pairwise(CONFIDENCE_STEPS))
    ]
