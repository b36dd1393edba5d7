"""What `capsie pose` looks for in each frame, and the calls that find it."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from capsie_hub import __version__
from capsie_hub.commands.pose.footage import Frame
from capsie_hub.commands.pose.results import Record
from capsie_hub.errors import CapsIEError
from capsie_hub.images.read import read_image
from capsie_hub.mesh import load_mesh
from capsie_hub.mesh.formats.table import READERS
from capsie_hub.model import CapsIE
from capsie_hub.pose.cameras.depth import read_depth
from capsie_hub.pose.cameras.geometry import Box
from capsie_hub.pose.estimator import PoseEstimator
from capsie_hub.pose.found import Pose
from capsie_hub.pose.search.instances import sharing_one_frame
from capsie_hub.pose.settings import SearchSettings
from capsie_hub.store.files import sha256


class Detection(NamedTuple):
    mesh: Path
    instance: int  # from 0, among those of this mesh in the frame
    pose: Pose | None

    def record(self, frame: Frame) -> Record:
        fields = {"image": str(frame.file), "frame": frame.number, "time": frame.time, "mesh": str(self.mesh)}
        return fields | ({"instance": self.instance, **self.pose.to_dict()} if self.pose else {"found": False})


def split_meshes(mesh: Path, paths: list[Path]) -> tuple[list[Path], list[Path]]:
    """The meshes and saved estimators, and the other paths."""

    def is_mesh(path: Path) -> bool:
        return any(path.glob("estimator*.safetensors")) if path.is_dir() else path.suffix.lower() in READERS

    return [mesh, *filter(is_mesh, paths)], [path for path in paths if not is_mesh(path)]


def load_estimators(
    meshes: list[Path], model: str, device: str, symmetries: Path | None, *, fast: bool, **options: Any
) -> dict[Path, PoseEstimator]:
    files = [path for path in dict.fromkeys(meshes) if not path.is_dir()]
    loaded = [
        (path, load_mesh(path), symmetries and declared_symmetries(symmetries, path, len(files))) for path in files
    ]
    options["settings"] = settings = SearchSettings.fast() if fast else None
    estimators = {path: PoseEstimator.load(path, device=device, settings=settings) for path in meshes if path.is_dir()}
    if loaded:  # only now, so that a mistake in the files shows before any download
        network = CapsIE.from_pretrained(model, device=device)
        estimators |= {path: PoseEstimator(network, mesh, symmetries=entry, **options) for path, mesh, entry in loaded}
    return estimators


def declared_symmetries(file: Path, mesh: Path, mesh_count: int) -> Any:
    """The mesh's entry, by its name or its number. A file for one object serves a mesh of any name."""
    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise CapsIEError(f"{file} is not JSON ({error}). Give BOP's models_info.json.") from None
    is_table = isinstance(content, dict) and all(isinstance(entry, dict) for entry in content.values())
    number = re.fullmatch(r"obj_0*(\d+)", mesh.stem)
    key = number[1] if number else mesh.stem
    if is_table and key in content:
        return content[key]
    if mesh_count == 1 and (not is_table or (len(content) == 1 and not number)):
        return next(iter(content.values())) if is_table else content
    raise CapsIEError(f"{file} has no entry {key!r}, for {mesh}. Add one, or name the mesh as in obj_000007.ply.")


@dataclass(frozen=True)
class Search:
    estimators: dict[Path, PoseEstimator]
    meshes: list[Path]  # one, or else one for each box
    boxes: Sequence[Box]
    intrinsics: Any
    depth_scale: float | None  # in place of the calibration file's
    distance: tuple[float, float] | None
    is_tracking: bool
    wants_all: bool

    @property
    def sought(self) -> list[tuple[Path, int, Box | None]]:
        """Each object's mesh, its number among the instances of that mesh, and its box."""
        if not self.boxes:
            return [(mesh, 0, None) for mesh in dict.fromkeys(self.meshes)]
        meshes = self.meshes * (len(self.boxes) // len(self.meshes))
        return [(mesh, meshes[:index].count(mesh), self.boxes[index]) for index, mesh in enumerate(meshes)]

    def detections(
        self, frames: Iterator[Frame], last: Frame | None, records: list[Record]
    ) -> Iterator[tuple[Frame, list[Detection]]]:
        """If a run is resumed, `last` is the frame before these, and `records` are its results."""
        current = self._read(last) if last else {}  # a tracker reads one frame for each pose that it gives
        latest = {index: Pose.from_dict(one, (0, 0)) for index, one in enumerate(records) if one["found"]}
        avoided: list[list[Pose]] = [[] for _ in self.sought]
        starts = itertools.zip_longest(self.sought, avoided, records) if self.is_tracking else ()
        trackers = [self._tracker(current, *start) for start in starts]

        def tracked() -> Iterator[Detection]:
            for index, (mesh, instance, _) in enumerate(self.sought):
                avoided[index][:] = [one for at, one in latest.items() if at != index and self.sought[at][0] == mesh]
                latest[index] = next(trackers[index])
                yield Detection(mesh, instance, latest[index])

        for frame in frames:
            try:
                current |= self._read(frame)
                with nullcontext() if self.is_tracking else sharing_one_frame():
                    detections = list(tracked() if self.is_tracking else self._estimated(frame, current["depth"]))
            except CapsIEError as error:
                raise CapsIEError(f"{frame.label}: {error}") from None
            yield frame, detections

    def _read(self, frame: Frame) -> dict[str, Any]:
        units = {estimator.mesh.unit for estimator in self.estimators.values()} - {None}
        if len(units) > 1 and (frame.depth or self.distance):
            raise CapsIEError("The meshes' units differ, so no depth or distance fits all. Give one at a time.")
        if frame.depth and self.depth_scale:
            return {"image": frame.image, "depth": read_depth(frame.depth) * np.float32(self.depth_scale)}
        return {"image": frame.image, "depth": frame.depth}

    def _estimated(self, frame: Frame, depth: Any) -> Iterator[Detection]:
        given = {"intrinsics": self.intrinsics, "depth": depth, "distance": self.distance}
        for mesh, instance, box in self.sought:
            estimator = self.estimators[mesh]
            if self.wants_all:
                poses: Sequence[Pose | None] = estimator.estimate_all(frame.image, **given) or [None]
                yield from (Detection(mesh, *numbered) for numbered in enumerate(poses))
            else:
                yield Detection(mesh, instance, estimator.estimate(frame.image, box=box, mask=frame.mask, **given))

    def _tracker(
        self, current: dict[str, Any], sought: tuple[Path, int, Box | None], avoid: list[Pose], last: Any
    ) -> Iterator[Pose]:
        mesh, _, box = sought
        start = {"box": box} if last is None else {"pose": last["matrix"] if last["found"] else None}
        images = (current["image"] for _ in itertools.count())
        depths = (current["depth"] for _ in itertools.count())
        poses = self.estimators[mesh].track(images, depth=depths, intrinsics=self.intrinsics, avoid=avoid, **start)
        if start.get("pose"):
            next(poses)  # that pose belongs to the last finished frame, so the tracker begins there
        return poses

    def label(self, detection: Detection) -> str:
        """What tells it from the frame's other detections."""
        is_numbered = detection.pose is not None and (self.wants_all or len(self.sought) > len(self.estimators))
        return f", {detection.mesh}" * (len(self.estimators) > 1) + f", instance {detection.instance}" * is_numbered

    def overlay(self, frame: Frame, records: list[Record]) -> Image.Image:
        image = read_image(frame.image)
        for record in records:
            if "matrix" in record:
                image = self.estimators[Path(record["mesh"])].overlay(image, Pose.from_dict(record, image.size))
        return image

    def fingerprint(self, flags: dict[str, Any]) -> str:
        """Of all that decides the poses, apart from the frames. Files count by their content."""
        contents = [sha256(flags[name]) for name in ("camera", "symmetries") if flags[name]]
        digest = hashlib.sha256(repr([__version__, self.meshes, flags, contents]).encode())
        for path, estimator in self.estimators.items():
            if path.is_dir():
                digest.update((path / "config.json").read_bytes())  # which holds the checksum of the rest
                continue
            mesh = estimator.mesh
            digest.update(repr([estimator.model.config, mesh.unit]).encode())
            weights = [tensor.to("cpu", torch.float32) for tensor in estimator.model.state_dict().values()]
            for array in (mesh.vertices, mesh.faces, mesh.colours, *vars(mesh.paint).values(), *weights):
                if array is not None:
                    digest.update(np.asarray(array).tobytes())
        return digest.hexdigest()
