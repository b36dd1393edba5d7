"""The files of a data set in the layout of BOP, the benchmark for 6D object pose estimation."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from capsie_hub.errors import CapsIEError
from capsie_hub.images import read_image
from capsie_hub.images.folders import SUFFIXES
from capsie_hub.pose.cameras.geometry import Box, Photograph, rigid

TRUTH = "scene_gt.json"
CAMERAS = "scene_camera.json"
TARGETS = "test_targets_bop19.json"
TEST_FOLDERS = ("test", "test_primesense")
MIN_TARGET_VISIBILITY = 0.1  # BOP's rule for what is to be found
WELL_VISIBLE = 0.7


@dataclass(frozen=True, eq=False)
class Instance:
    object_id: int
    pose: np.ndarray  # (4, 4) in millimetres, or NaN if withheld. As stored, so perhaps slightly off orthonormal
    box: Box | None  # of the visible part; None if there is none
    visibility: float


@dataclass(frozen=True, eq=False)
class Frame:
    scene_id: int
    image_id: int
    path: Path
    intrinsics: np.ndarray
    instances: list[Instance]

    def photograph(self) -> Photograph:
        return Photograph(read_image(self.path), self.intrinsics)


def scene_folders(source: Path, holding: str = TRUTH) -> list[Path]:
    """The scenes of a data set, of one of its splits, or the one scene that `source` is."""
    for pattern in (holding, f"[0-9]*/{holding}", f"[!.]*/[0-9]*/{holding}"):
        if found := sorted(path.parent for path in source.glob(pattern)):
            return found
    return []


def read_frames(scene: Path) -> list[Frame]:
    """They have no instances where the true poses are withheld, as in most test splits."""
    cameras = read_json(scene / CAMERAS)
    if (scene / TRUTH).exists():
        truth, details = (read_json(scene / name) for name in (TRUTH, "scene_gt_info.json"))
    else:
        with explaining_damage(scene):
            truth = details = {key: [] for key in cameras}
    files = (path for folder in ("gray", "rgb") for path in sorted(scene.glob(f"{folder}/[0-9]*")))
    images = {int(path.stem): path for path in files if path.stem.isdecimal() and path.suffix.lower() in SUFFIXES}
    scene_name = scene.absolute().name
    frames = []
    with explaining_damage(scene):
        for key in sorted(truth, key=int):
            if int(key) not in images:
                raise CapsIEError(f"{scene} has no image {int(key):06} in rgb or gray. Unpack the whole data set.")
            instances = [_instance(*entry) for entry in zip(truth[key], details[key], strict=True)]
            intrinsics = np.array(cameras[key]["cam_K"], dtype=float).reshape(3, 3)
            frames.append(Frame(int(scene_name), int(key), images[int(key)], intrinsics, instances))
    return frames


class Benchmark:
    """What is to be found in a data set's test split, or in the split or scene that `source` names."""

    def __init__(self, source: Path) -> None:
        folder = source.expanduser().absolute()
        scenes = sorted({*scene_folders(folder), *scene_folders(folder, CAMERAS)})
        splits = {scene.parent.name for scene in scenes}
        tests = sorted(path for path in folder.glob("test*/") if path.is_dir())
        if not scenes or (tests and splits.isdisjoint(path.name for path in tests)):
            raise CapsIEError(
                f"{tests[0] if tests else source} is no BOP data set of a supported layout: it has no SCENE/{CAMERAS}. "
                "Sets with several cameras, or in tar shards, are not supported. Check the path."
            )
        chosen = [name for name in TEST_FOLDERS if name in splits] or sorted(splits)
        if len(chosen) > 1:
            raise CapsIEError(f"{source} has the splits {', '.join(chosen)}. Give the folder of the one to score.")
        self.split = chosen[0]
        self.root = scenes[0].parents[1]
        self._scenes = [scene for scene in scenes if scene.parent.name == self.split]
        self._is_one_scene = scenes == [folder]
        lacking = [scene / TRUTH for scene in self._scenes if not (scene / TRUTH).exists()]
        if 0 < len(lacking) < len(self._scenes):
            raise CapsIEError(f"{lacking[0]} is missing, and other scenes have theirs. Unpack the whole data set.")
        self.has_truth = not lacking

    def frames(self, every: int = 1) -> list[Frame]:
        """Every n-th frame that has targets, with those as its only instances."""
        if every < 1:
            raise CapsIEError(f"The step between frames is {every}. Give 1 or more.")
        listed = self._listed_targets()
        if listed is None and not self.has_truth:
            raise CapsIEError(
                f"{self.root / self.split} has no {TRUTH}, and no {TARGETS} lists its objects. "
                "Unpack the data set's base archive; detecting objects that are not listed is not supported."
            )
        frames = []
        for frame in (frame for scene in self._scenes for frame in read_frames(scene)):
            if listed is None:
                wanted = Counter(i.object_id for i in frame.instances if i.visibility >= MIN_TARGET_VISIBILITY)
            else:
                wanted = listed.pop((frame.scene_id, frame.image_id), Counter())
            by_visibility = sorted(frame.instances, key=lambda instance: -instance.visibility)
            targets = [
                instance
                for object_id, count in sorted(wanted.items())
                for instance in [one for one in by_visibility if one.object_id == object_id][:count]
            ]
            if not self.has_truth:
                targets = [Instance(one, np.full((4, 4), np.nan), None, np.nan) for one in sorted(wanted.elements())]
            if targets:
                frames.append(replace(frame, instances=targets))
        if listed and not self._is_one_scene:
            scene_id, image_id = next(iter(listed))
            raise CapsIEError(
                f"{self.root / TARGETS} lists image {image_id} of scene {scene_id}, which is not in "
                f"{self.split}. Unpack the whole data set, or give the folder of one scene."
            )
        if not frames:
            raise CapsIEError(f"{self.root / self.split} has no object to find. Check its {TRUTH} files.")
        return frames[::every]

    def mesh_path(self, object_id: int, *, for_scoring: bool = False) -> Path:
        return self._model_file(f"obj_{object_id:06}.ply", for_scoring)

    def diameter(self, object_id: int) -> float:
        with explaining_damage(self.root):
            return float(self._model_info(object_id)["diameter"])

    def symmetries(self, object_id: int) -> np.ndarray:
        """(N, 4, 4), the identity among them. A continuous symmetry becomes 315 turns, as in bop_toolkit."""
        with explaining_damage(self.root):
            info = self._model_info(object_id)
            discrete = np.array([np.eye(4).ravel(), *info.get("symmetries_discrete", [])]).reshape(-1, 4, 4)
            continuous: list[np.ndarray] = []
            for symmetry in info.get("symmetries_continuous", []):
                axis = np.array(symmetry["axis"]) / np.linalg.norm(symmetry["axis"])
                turns = Rotation.from_rotvec(np.linspace(0, 2 * np.pi, 315, endpoint=False)[:, None] * axis).as_matrix()
                continuous.extend(rigid(turns, symmetry["offset"] - turns @ symmetry["offset"]))
        return (np.array(continuous or [np.eye(4)]) @ discrete[:, None]).reshape(-1, 4, 4)

    def _model_info(self, object_id: int) -> dict[str, Any]:
        return read_json(self._model_file("models_info.json", for_scoring=True))[str(object_id)]

    def _model_file(self, name: str, for_scoring: bool) -> Path:
        folders = ("models_eval", "models", "models_cad") if for_scoring else ("models", "models_cad")
        if found := [path for folder in folders if (path := self.root / folder / name).is_file()]:
            return found[0]
        raise CapsIEError(f"{self.root / 'models' / name} is missing. Unpack the data set's models beside its splits.")

    def _listed_targets(self) -> dict[tuple[int, int], Counter[int]] | None:
        if self.split not in TEST_FOLDERS or not (self.root / TARGETS).exists():
            return None
        listed: dict[tuple[int, int], Counter[int]] = {}
        with explaining_damage(self.root / TARGETS):
            for target in read_json(self.root / TARGETS):
                counts = listed.setdefault((target["scene_id"], target["im_id"]), Counter())
                counts[target["obj_id"]] = target["inst_count"]
        return listed


def read_json(path: Path) -> Any:
    if not path.is_file():
        raise CapsIEError(f"{path} is missing. Unpack the whole data set; for your own, bop_toolkit writes this file.")
    with explaining_damage(path):
        return json.loads(path.read_bytes())


@contextmanager
def explaining_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except CapsIEError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise CapsIEError(f"{path} does not follow BOP's format ({cause}). Unpack or write it again.") from error


def _instance(truth: dict[str, Any], details: dict[str, Any]) -> Instance:
    rotation = np.array(truth["cam_R_m2c"], dtype=float).reshape(3, 3)
    translation = np.array(truth["cam_t_m2c"], dtype=float).reshape(3)
    if not (np.abs(rotation @ rotation.T - np.eye(3)).max() < 0.05 and np.linalg.det(rotation) > 0):
        raise ValueError("a cam_R_m2c is no rotation")
    left, top, width, height = map(float, details["bbox_visib"])
    # BOP's width is the last column minus the first, and a box here ends after its last pixel.
    box = (left, top, left + width + 1, top + height + 1) if min(width, height) > 0 else None
    return Instance(int(truth["obj_id"]), rigid(rotation, translation), box, float(details["visib_fract"]))
