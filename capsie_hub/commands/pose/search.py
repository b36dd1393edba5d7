"""What `capsie pose` looks for in each frame, and the calls that find it."""

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from capsie_hub import __version__
from capsie_hub.commands.bulk import note
from capsie_hub.commands.pose.footage import Frame
from capsie_hub.commands.pose.results import Record
from capsie_hub.errors import CapsIEError
from capsie_hub.images.read import read_image
from capsie_hub.mesh import load_mesh
from capsie_hub.mesh.formats.table import READERS
from capsie_hub.model import CapsIE
from capsie_hub.pose.cameras.depth import read_depth
from capsie_hub.pose.estimator import PoseEstimator
from capsie_hub.pose.found import Pose
from capsie_hub.pose.search.instances import sharing_one_frame
from capsie_hub.pose.settings import SearchSettings
from capsie_hub.store.files import sha256


def split_meshes(mesh: Path, paths: list[Path]) -> tuple[list[Path], list[Path]]:
    """The meshes and saved estimators, and the other paths."""

    def is_mesh(path: Path) -> bool:
        return any(path.glob("estimator*.safetensors")) if path.is_dir() else path.suffix.lower() in READERS

    return [mesh, *filter(is_mesh, paths)], [path for path in paths if not is_mesh(path)]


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


class Search:
    """`flags` are those of the command that decide the poses. There is one mesh, or else one for each box."""

    def __init__(self, meshes: list[Path], flags: dict[str, Any], model: str, device: str) -> None:
        self._flags = flags
        self._lens = flags["camera"] or flags["intrinsics"]
        boxes, symmetries = flags["box"], flags["symmetries"]
        meshes = meshes * (len(boxes) // len(meshes)) or list(dict.fromkeys(meshes))
        # Each object's mesh, its number among the instances of that mesh, and its box.
        self._sought = [(mesh, meshes[:at].count(mesh), boxes[at] if boxes else None) for at, mesh in enumerate(meshes)]
        files = {path: load_mesh(path) for path in dict.fromkeys(meshes) if not path.is_dir()}
        entries = {path: symmetries and declared_symmetries(symmetries, path, len(files)) for path in files}
        settings = SearchSettings.fast() if flags["fast"] else None
        saved = dict.fromkeys(path for path in meshes if path.is_dir())
        self.estimators = {path: PoseEstimator.load(path, device=device, settings=settings) for path in saved}
        if files:  # only now, so that a mistake in the files shows before any download
            network = CapsIE.from_pretrained(model, device=device)
            note(f"Using {network.name}.")
            prepare = partial(PoseEstimator, network, up=flags["up"], colour=flags["colour"], settings=settings)
            self.estimators |= {path: prepare(mesh, symmetries=entries[path]) for path, mesh in files.items()}
        units = {estimator.mesh.unit for estimator in self.estimators.values()} - {None}
        if len(units) > 1 and (flags["depth"] or flags["distance"]):
            raise CapsIEError("The meshes' units differ, so no depth or distance fits all. Give one at a time.")

    def results(self, frames: Iterator[Frame], earlier: list[list[Record]]) -> Iterator[tuple[Frame, list[Record]]]:
        """The records of each frame. Those of the first frames are the `earlier` ones, if a run is resumed."""
        records: list[Record] = []
        for records, frame in zip(earlier, frames, strict=False):
            self._frame = frame
            yield frame, records
        self._latest = {index: Pose.from_dict(one, (0, 0)) for index, one in enumerate(records) if one["found"]}
        starts = itertools.zip_longest(range(len(self._sought)), records) if self._flags["track"] else ()
        tracks = [self._track(*start) for start in starts]
        for frame in frames:
            self._frame = frame
            try:
                found = [advance() for advance in tracks] or self._estimated()
            except CapsIEError as error:
                raise CapsIEError(f"{frame.label}: {error}") from None
            yield frame, found

    def _depth(self) -> Any:
        depth, scale = self._frame.depth, self._flags["depth_scale"]  # in place of the calibration file's
        return read_depth(depth) * np.float32(scale) if depth and scale else depth

    def _record(self, mesh: Path, instance: int, pose: Pose | None) -> Record:
        frame = self._frame
        fields = {"image": str(frame.file), "frame": frame.number, "time": frame.time, "mesh": str(mesh)}
        return fields | ({"instance": instance, **pose.to_dict()} if pose else {"found": False})

    def _estimated(self) -> list[Record]:
        image, mask = self._frame.image, self._frame.mask
        given = {"intrinsics": self._lens, "depth": self._depth(), "distance": self._flags["distance"]}
        records = []
        with sharing_one_frame():
            for mesh, instance, box in self._sought:
                estimator = self.estimators[mesh]
                if self._flags["all"]:
                    poses: Sequence[Pose | None] = estimator.estimate_all(image, **given) or [None]
                    records += [self._record(mesh, *numbered) for numbered in enumerate(poses)]
                else:
                    records.append(self._record(mesh, instance, estimator.estimate(image, box=box, mask=mask, **given)))
        return records

    def _track(self, index: int, last: Record | None) -> Callable[[], Record]:
        """A tracker reads one frame for each pose that it gives, so it is always given the current one."""
        mesh, instance, box = self._sought[index]
        start = {"box": box} if last is None else {"pose": last["matrix"] if last["found"] else None}
        images = (self._frame.image for _ in itertools.count())
        depths = (self._depth() for _ in itertools.count())
        avoid: list[Pose] = []
        poses = self.estimators[mesh].track(images, depth=depths, intrinsics=self._lens, avoid=avoid, **start)
        if start.get("pose"):
            next(poses)  # that pose belongs to the last finished frame, so the tracker begins there

        def advance() -> Record:
            avoid[:] = [pose for at, pose in self._latest.items() if at != index and self._sought[at][0] == mesh]
            self._latest[index] = next(poses)
            return self._record(mesh, instance, self._latest[index])

        return advance

    def label(self, record: Record) -> str:
        """What tells it from the frame's other records."""
        is_numbered = "instance" in record and (self._flags["all"] or len(self._sought) > len(self.estimators))
        return f", {record['mesh']}" * (len(self.estimators) > 1) + f", instance {record.get('instance')}" * is_numbered

    def overlay(self, frame: Frame, records: list[Record]) -> Image.Image:
        image = read_image(frame.image)
        for record in records:
            if "matrix" in record:
                image = self.estimators[Path(record["mesh"])].overlay(image, Pose.from_dict(record, image.size))
        return image

    def fingerprint(self) -> str:
        """Of all that decides the poses, apart from the frames. Files count by their content."""
        contents = [sha256(self._flags[name]) for name in ("camera", "symmetries") if self._flags[name]]
        digest = hashlib.sha256(repr([__version__, self._sought, self._flags, contents]).encode())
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
