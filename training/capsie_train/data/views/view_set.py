"""The one interface through which training and evaluation see data."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from capsie_hub.errors import CapsIEError
from capsie_hub.images import Resize

Split = Literal["train", "val", "all"]
Scene = Literal["3diebench", "random", "mixed", "cluttered", "handheld", "handheld-mixed", "handheld-round"]
# Among photographs and other objects; their samples have geometry.
CLUTTERED_SCENES = ("cluttered", "handheld", "handheld-mixed", "handheld-round")
Up = Literal["x", "y", "z", "-x", "-y", "-z"]  # the axis that points up in mesh files

PROCEDURAL = BUILTIN, SHAPES = ("builtin", "builtin-shapes")  # the words that name sources of generated meshes
UNLABELLED = "unlabelled"  # the class folder of objects that have no class

# Columns of a 3DIEBench latent.
EULER_ANGLES = slice(0, 3)
FLOOR_HUE = 3
LIGHT_HUE = 6
TRANSLATION = slice(7, 10)

# Channels of a view's geometry, all 0 off the object. Positions and normals have the camera's axes.
MASK = 0
POSITION = slice(1, 4)  # from the object's centre, in half widths of the picture
NORMAL = slice(4, 7)
POINT = slice(7, 10)  # in the object's own frame, in its radii: the same in every view
GEOMETRY_CHANNELS = 10


def check_choices(**values: str) -> None:
    for name, value in values.items():
        if value not in (choices := get_args({"split": Split, "resize": Resize, "scene": Scene, "up": Up}[name])):
            raise CapsIEError(f"{name} is {value!r}. Choose from: {', '.join(choices)}.")


@dataclass(frozen=True)
class Views:
    """Some views of one object."""

    images: np.ndarray  # (V, S, S, 3) uint8
    rotations: np.ndarray  # (V, 4) float32 xyzw, object to camera, with OpenCV's axes: x right, y down, z forward
    latents: np.ndarray | None = None  # (V, 7 or 10) float32, where the scene is 3DIEBench's
    geometry: np.ndarray | None = None  # (V, S, S, 10) float32, in training samples of the cluttered scene


class ViewSet(ABC):
    """Objects, each seen from known rotations. Cheap to pickle, so that spawned workers can share one."""

    names: Sequence[str]  # one for each object
    labels: np.ndarray  # (objects,) int64 index into `classes`, or -1 for none
    classes: Sequence[str]  # the same in every split of one source
    view_counts: np.ndarray  # (objects,) int64
    fingerprint: str  # changes when the content does, and not when the data moves; it keys caches and guards resuming

    def __len__(self) -> int:
        return len(self.names)

    @abstractmethod
    def read(self, index: int, views: Sequence[int] | None = None) -> Views:
        """The given views of an object, by default all of them; the same on every call."""

    def sample(self, index: int, count: int, rng: np.random.Generator, *, same_rotation: bool = False) -> Views:
        """Random views of an object for training, decided by `rng` alone; distinct where the object has enough.

        With `same_rotation` they differ in everything but the rotation, which only fresh renders can do.
        """
        if same_rotation:
            raise CapsIEError(
                "Views that share one rotation have to be drawn afresh, and this data is stored images. "
                "Train on a folder of meshes, or on 'builtin'."
            )
        return self.read(index, self.pick_views(index, count, rng))

    def pick_views(self, index: int, count: int, rng: np.random.Generator) -> list[int]:
        return np.resize(rng.permutation(int(self.view_counts[index])), count).tolist()

    def draws_afresh(self, index: int) -> bool:
        """Whether `sample` renders new views of the object. Otherwise it reads those that `pick_views` chooses."""
        return False
