"""One object of a mesh source, without its geometry."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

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


class Loaded(NamedTuple):
    mesh: Mesh
    problems: Sequence[str] = ()  # missing textures and the like
    assets: Sequence[str] = ()  # other files that were looked for, found or not


@dataclass(frozen=True, kw_only=True)
class MeshEntry:
    label: str  # the class; it and `identifier` are safe as folder names
    identifier: str
    group: str  # shared by the variants of one model
    origin: str  # for messages
    load: Callable[[int], Loaded]  # takes the textures' side. Its `CapsIEError` is a clause that can follow the origin
    key: str  # changes when `load` would give another mesh, unless an asset on disk is the cause
    credit: dict[str, str] | None = None  # the creator, the library and the licence
    is_val: bool | None = None  # where the source has its own split
    # The cache fills these in.
    digest: str = ""  # of the geometry and its look
    problems: Sequence[str] = ()
    error: str | None = None  # why there is no mesh

    @property
    def name(self) -> str:
        return f"{self.label}/{self.identifier}"
