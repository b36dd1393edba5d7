"""Running the pose estimator over a BOP data set, and scoring each of its stages."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from capsie_hub import PoseEstimator
from capsie_hub.mesh import load_mesh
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
    """Of one stage on one instance."""

    object_id: int
    visibility: float
    mssd_recall: float
    mspd_recall: float
    confidence: float = 0  # these two stay as they are without an estimate
    degrees: float = 180


def estimate_poses(
    prepare: Callable[[Path], PoseEstimator], benchmark: Benchmark, frames: list[Frame], *, search: bool, workers: int
) -> list[Answers]:
    """One estimate for each true box, or with `search` one for each object that is listed for a frame."""

    def answer(frame: Frame) -> Answers:
        photograph = frame.photograph()
        start = time.perf_counter()
        boxed = [(one.object_id, one.box) for one in frame.instances if one.box]
        estimates = []
        with sharing_one_frame():
            for object_id, box in zip(_object_ids([frame]), repeat(None)) if search else boxed:
                target = prepared[object_id]._target
                found = find_one(target, photograph, box)
                stages = {**found.stages, FINAL: found.camera_from_shape}
                poses = {stage: target.shape.camera_from_mesh(pose) for stage, pose in stages.items()}
                estimates.append(Estimate(object_id, found.confidence, poses))
        return Answers(frame, photograph.image.width, estimates, time.perf_counter() - start)

    paths = {object_id: benchmark.mesh_path(object_id) for object_id in _object_ids(frames)}
    threads = torch.get_num_threads()
    # An estimate is many small steps, so threads do better on a frame each than together on one.
    pool = ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(max(1, threads // workers),))
    try:
        prepared = dict(zip(paths, pool.map(prepare, paths.values()), strict=True))
        return list(tqdm(pool.map(answer, frames), total=len(frames), unit="frame", disable=None, leave=False))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)


def _object_ids(frames: Sequence[Frame]) -> list[int]:
    return sorted({target.object_id for frame in frames for target in frame.instances})


def score_poses(benchmark: Benchmark, answers: Sequence[Answers]) -> dict[str, Any]:
    """A summary for each of the `stages`, and of the final poses for each of the `objects` and each confidence."""
    stages = next((list(estimate.poses) for one in answers for estimate in one.estimates), [FINAL])
    scores: dict[str, list[TargetScore]] = {stage: [] for stage in stages}
    object_ids = _object_ids([one.frame for one in answers])
    for object_id in object_ids:
        vertices = load_mesh(benchmark.mesh_path(object_id, for_scoring=True)).vertices
        facts = object_id, vertices, benchmark.symmetries(object_id), benchmark.diameter(object_id)
        for stage, found in scores.items():
            found.extend(score for one in answers for score in _scores(one, stage, *facts))
    final = scores[FINAL]
    confidences = np.array([score.confidence for score in final])
    rights = confidences[[score.degrees < RIGHT_DEGREES for score in final]]
    counts = (np.histogram(values, CONFIDENCE_STEPS)[0].tolist() for values in (confidences, rights))
    ranges = zip(CONFIDENCE_STEPS, CONFIDENCE_STEPS[1:], *counts, strict=False)
    return {
        "frames": len(answers),
        "targets": len(final),
        "well_visible_targets": sum(score.visibility >= WELL_VISIBLE for score in final),
        "calibration": [dict(zip(("from", "to", "targets", "right"), row, strict=True)) for row in ranges],
        "stages": {stage: _summary(found) for stage, found in scores.items()},
        "objects": {str(one): _summary([score for score in final if score.object_id == one]) for one in object_ids},
    }


def result_rows(answers: Sequence[Answers]) -> list[str]:
    """BOP's result CSV. Its `time` is the whole picture's, and so the same in each of the picture's rows."""
    rows = ["scene_id,im_id,obj_id,score,R,t,time"]
    for frame, _, estimates, seconds in answers:
        for object_id, score, poses in estimates:
            parts = (" ".join(map(str, part.ravel().tolist())) for part in np.hsplit(poses[FINAL][:3], [3]))
            rows.append(",".join(map(str, [frame.scene_id, frame.image_id, object_id, score, *parts, seconds])))
    return rows


def _scores(
    answers: Answers, stage: str, object_id: int, vertices: np.ndarray, symmetries: np.ndarray, diameter: float
) -> list[TargetScore]:
    targets = [target for target in answers.frame.instances if target.object_id == object_id]
    if not targets:
        return []
    estimates = [estimate for estimate in answers.estimates if estimate.object_id == object_id]
    estimates.sort(key=lambda estimate: -estimate.confidence)
    distances, pixels = np.empty((2, len(estimates), len(targets)))
    for row, column in np.ndindex(distances.shape):
        pair = estimates[row].poses[stage], targets[column].pose, symmetries, vertices, answers.frame.intrinsics
        distances[row, column], pixels[row, column] = errors.mssd_and_mspd(*pair)
    mssd = errors.recalled(distances / diameter, errors.MSSD_THRESHOLDS).tolist()
    mspd = errors.recalled(pixels * errors.MSPD_WIDTH / answers.width, errors.MSPD_THRESHOLDS).tolist()
    scores = []
    for target, finder, *recalls in zip(targets, errors.matched(pixels), mssd, mspd, strict=True):
        score = TargetScore(object_id, target.visibility, *recalls)
        if finder >= 0:
            degrees = errors.rotation_error(estimates[finder].poses[stage], target.pose, symmetries)
            score = score._replace(confidence=estimates[finder].confidence, degrees=degrees)
        scores.append(score)
    return scores


def _summary(scores: Sequence[TargetScore]) -> dict[str, float]:
    """Rotation errors are of the well visible targets, and are left out if there are none. Recalls are of all."""
    degrees = [score.degrees for score in scores if score.visibility >= WELL_VISIBLE]
    mssd = float(np.mean([score.mssd_recall for score in scores]))
    mspd = float(np.mean([score.mspd_recall for score in scores]))
    recalls = {"mssd_recall": mssd, "mspd_recall": mspd, "mean_recall": (mssd + mspd) / 2}
    return errors.summarise_degrees(degrees) | recalls if degrees else recalls
