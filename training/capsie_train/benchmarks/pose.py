"""The time and memory that the pose estimator takes, on the demo's sample and on much larger inputs."""

import io
import math
from functools import partial

import numpy as np
import torch
from scipy.spatial import Delaunay

from capsie_hub import CapsIE, CapsIEError, PoseEstimator
from capsie_hub.mesh import TriangleMesh
from capsie_hub.pose.sample import PoseSample, load_pose_sample
from capsie_train.benchmarks.measure import peak_bytes, timed
from capsie_train.evaluation.report import format_table

USUAL_FACES = 20_000
HEADINGS = ["Faces", "Picture", "Prepare", "With a box", "Without", "Object absent"]


def benchmark_pose(
    *, model: str = "capsie-dino", faces: int = 1_000_000, megapixels: float = 12, repeats: int = 3, device: str = "cpu"
) -> None:
    """Seconds to prepare a mesh and to estimate its pose. Decoding the picture's JPEG is included.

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
    for count, scales in ((USUAL_FACES, (1, enlargement)), (faces, (1,))):
        estimator, seconds = timed(partial(PoseEstimator, loaded, _subdivided(sample.mesh, count)))
        for scale in scales:
            size, *cells = _estimates(estimator, sample, scale, repeats)
            rows.append([f"{len(estimator.mesh.faces):,}", size, f"{seconds:.1f}", *cells])
    print(f"{model} on {loaded.device}, with {torch.get_num_threads()} threads. Times are in seconds.")
    print("\n".join(format_table(HEADINGS, rows)))
    print(f"The whole process held at most {peak_bytes() / 1e9:.2f} GB.")


def _estimates(estimator: PoseEstimator, sample: PoseSample, scale: float, repeats: int) -> list[str]:
    """A search ends once it is sure, so a picture without the object takes longest."""
    width, height = (round(scale * side) for side in sample.image.size)
    sample.image.resize((width, height)).save(present := io.BytesIO(), "JPEG", quality=92)
    above = 0, 0, sample.image.width, sample.box[1]
    sample.image.resize((width, height), box=above).save(absent := io.BytesIO(), "JPEG", quality=92)
    camera = np.array([[scale, 0, (scale - 1) / 2], [0, scale, (scale - 1) / 2], [0, 0, 1]]) @ sample.intrinsics
    cases = (present, scale * np.array(sample.box)), (present, None), (absent, None)
    estimates = [partial(estimator.estimate, file.getvalue(), box=box, intrinsics=camera) for file, box in cases]
    return [f"{width} x {height}", *(f"{timed(estimate, repeats)[1]:.2f}" for estimate in estimates)]


def _subdivided(mesh: TriangleMesh, faces: int) -> TriangleMesh:
    """The same surface, with each face cut into a triangular grid."""
    steps = math.ceil(math.sqrt(faces / len(mesh.faces)))
    nodes = np.array([(row, column) for row in range(steps + 1) for column in range(steps + 1 - row)])
    weights = np.column_stack([steps - nodes.sum(1), nodes]) / steps
    vertices, colours = ((weights @ values[mesh.faces]).reshape(-1, 3) for values in (mesh.vertices, mesh.colours))
    starts = len(nodes) * np.arange(len(mesh.faces))
    return TriangleMesh(
        vertices, (starts[:, None, None] + Delaunay(nodes).simplices).reshape(-1, 3), colours.clip(0, 1)
    )
