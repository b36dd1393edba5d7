"""The time and memory that the pose estimator takes, on the demo's sample and on much larger inputs."""

import math
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from capsie_hub import CapsIE, CapsIEError, PoseEstimator
from capsie_hub.mesh import TriangleMesh
from capsie_hub.pose.cameras.geometry import degrees_between
from capsie_hub.pose.sample import PoseSample, load_pose_sample
from capsie_train.benchmarks.measure import peak_bytes, timed
from capsie_train.evaluation.report import format_table

USUAL_FACES = 20_000
HEADINGS = ["Faces", "Picture", "Prepare", "With a box", "Without", "Object absent", "Degrees off"]


def benchmark_pose(
    *, model: str = "capsie-dino", faces: int = 1_000_000, megapixels: float = 12, repeats: int = 3, device: str = "cpu"
) -> None:
    """Seconds to prepare a mesh and to estimate its pose. Reading the picture's file is included.

    Args:
        model: A zoo name, a folder or a Hub id.
        faces: At least this many in the large mesh.
        megapixels: The size of the large picture.
        repeats: Estimates of each kind, of which the median is shown. A mesh is prepared once.
        device: Such as cpu, cuda or auto.
    """
    if min(faces, repeats) < 1 or not 0.01 <= megapixels <= 100:
        raise CapsIEError("faces and repeats must be at least 1, and megapixels between 0.01 and 100.")
    loaded = CapsIE.from_pretrained(model, device=device)
    sample = load_pose_sample()
    PoseEstimator(loaded, sample.mesh, templates=2).estimate(sample.image, box=sample.box)  # compiles the renderer
    enlargement = math.sqrt(1e6 * megapixels / math.prod(sample.image.size))
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for count, scales in ((USUAL_FACES, (1, enlargement)), (faces, (1,))):
            estimator, seconds = timed(partial(PoseEstimator, loaded, _subdivided(sample.mesh, count)))
            for scale in scales:
                size, *cells = _estimates(estimator, sample, scale, Path(folder), repeats)
                rows.append([f"{len(estimator.mesh.faces):,}", size, f"{seconds:.1f}", *cells])
    print(f"{model} on {loaded.device}, with {torch.get_num_threads()} threads. Times are in seconds.")
    print("\n".join(format_table(HEADINGS, rows)))
    print("The last column is the larger error of the two estimates that have an answer.")
    print(f"The whole process held at most {peak_bytes() / 1e9:.2f} GB.")


def _estimates(estimator: PoseEstimator, sample: PoseSample, scale: float, folder: Path, repeats: int) -> list[str]:
    """A search ends once it is sure, so a picture without the object takes longest."""
    width, height = (round(scale * side) for side in sample.image.size)
    present = folder / "present.jpg"
    absent = folder / "absent.jpg"
    sample.image.resize((width, height), Image.Resampling.BICUBIC).save(present, quality=92)
    sample.image.resize((width, height), box=(0, 0, sample.image.width, sample.box[1])).save(absent, quality=92)
    camera = np.array([[scale, 0, (scale - 1) / 2], [0, scale, (scale - 1) / 2], [0, 0, 1]]) @ sample.intrinsics
    cases = (present, scale * np.array(sample.box)), (present, None), (absent, None)
    results = [timed(partial(estimator.estimate, path, box=box, intrinsics=camera), repeats) for path, box in cases]
    degrees = max(float(degrees_between(found.matrix, sample.pose)) for found, _ in results[:2])
    return [f"{width} x {height}", *(f"{seconds:.2f}" for _, seconds in results), f"{degrees:.1f}"]


def _subdivided(mesh: TriangleMesh, faces: int) -> TriangleMesh:
    """The same surface, with each face cut into a triangular grid."""
    steps = math.ceil(math.sqrt(faces / len(mesh.faces)))
    nodes = [(row, column) for row in range(steps + 1) for column in range(steps + 1 - row)]
    number = {node: index for index, node in enumerate(nodes)}
    grid = []
    for row, column in nodes:
        if row + column < steps:
            grid.append([number[row, column], number[row + 1, column], number[row, column + 1]])
        if row + column < steps - 1:
            grid.append([number[row + 1, column], number[row + 1, column + 1], number[row, column + 1]])
    weights = np.array([[steps - row - column, row, column] for row, column in nodes]) / steps
    vertices, colours = ((weights @ values[mesh.faces]).reshape(-1, 3) for values in (mesh.vertices, mesh.colours))
    starts = len(nodes) * np.arange(len(mesh.faces))
    return TriangleMesh(vertices, (starts[:, None, None] + np.array(grid)).reshape(-1, 3), colours.clip(0, 1))
