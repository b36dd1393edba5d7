"""One object of a mesh source, before its geometry is read."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np

from capsie_train.render.mesh import Mesh

# File axes to object axes. A Y-up file faces +Z, as glTF prescribes; a Z-up file faces -Y, as in Blender.
ORIENTATIONS: dict[str, np.ndarray] = {
    "x": np.array([[0, 1, 0], [0, 0, 1], [1, 0, 0]]),
    "y": np.array([[-1, 0, 0], [0, 0, 1], [0, 1, 0]]),
    "z": np.array([[-1, 0, 0], [0, -1, 0], [0, 0, 1]]),
    "-x": np.array([[0, -1, 0], [0, 0, 1], [-1, 0, 0]]),
    "-y": np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]]),
    "-z": np.array([[1, 0, 0], [0, -1, 0], [0, 0, -1]]),
}


@dataclass(frozen=True)
class Credit:
    creator: str
    library: str
    licence: str


@dataclass(frozen=True)
class Loaded:
    mesh: Mesh
    problems: list[str] = field(default_factory=list)  # missing textures and the like
    assets: list[str] = field(default_factory=list)  # other files that were looked for, found or not


@dataclass(frozen=True, kw_only=True)
class MeshEntry(ABC):
    label: str  # the class; it and `identifier` are safe as folder names
    identifier: str
    group: str  # shared by the variants of one model
    origin: str  # for messages
    key: str  # changes when `load` would give another mesh, unless an asset on disk is the cause
    credit: Credit | None = None
    is_val: bool | None = None  # where the source has its own split

    @property
    def name(self) -> str:
        return f"{self.label}/{self.identifier}"

    @abstractmethod
    def load(self, texture_side: int) -> Loaded:
        """Raises `CapsIEError` with a clause that can follow the origin."""
