"""What the readers of every format give: pieces of surface, each with one material."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh.limits import check_faces
from capsie_hub.mesh.pictures import Texture
from capsie_hub.mesh.triangle_mesh import GREY


@dataclass(frozen=True)
class Part:
    vertices: np.ndarray  # (V, 3)
    faces: np.ndarray  # (F, 3); the front is the side from which the corners run anticlockwise
    colours: np.ndarray = field(default_factory=GREY.copy)  # (V, 3) or (3,), as displayed, in 0..1
    opacity: float = 1.0
    uv: np.ndarray | None = None  # (V, 2), with v pointing up the texture
    texture: Texture | None = None
    is_tinted: bool = False  # the colours multiply the texture; otherwise they only stand in for an unreadable one

    def __post_init__(self) -> None:
        check_indices(self.faces, len(self.vertices))

    def placed(self, matrices: np.ndarray) -> "Part":
        """One copy for each of the (N, 4, 4) matrices. A mirrored copy keeps its front on the outside."""
        count = len(matrices)
        check_faces(count * len(self.faces))
        linear = matrices[:, :3, :3]
        vertices = self.vertices @ linear.transpose(0, 2, 1) + matrices[:, None, :3, 3]
        faces = np.where(np.linalg.det(linear)[:, None, None] < 0, self.faces[:, ::-1], self.faces)
        return replace(
            self,
            vertices=vertices.reshape(-1, 3),
            faces=(faces + len(self.vertices) * np.arange(count)[:, None, None]).reshape(-1, 3),
            colours=np.tile(self.colours, (count, 1)) if self.colours.ndim == 2 else self.colours,
            uv=None if self.uv is None else np.tile(self.uv, (count, 1)),
        )


@dataclass(frozen=True)
class Material:
    """Of OBJ and DAE, whose textures take the place of the colour."""

    colour: np.ndarray
    opacity: float = 1.0
    texture: Texture | None = None
    scale: tuple[float, ...] = (1.0, 1.0)  # of the UVs
    offset: tuple[float, ...] = (0.0, 0.0)
    uv_set: str | None = None


NO_MATERIAL = Material(GREY)


def from_corners(
    vertices: np.ndarray,
    faces: np.ndarray,
    colours: np.ndarray = GREY,
    uv: np.ndarray | None = None,
    texture: Texture | None = None,
) -> Part:
    """A part whose colours, (3,), (F, 1, 3) or (F, 3, 3), and UVs, (F, 3, 2), belong to the corners of its faces.

    A vertex takes the values of one of its corners, and each corner that differs gets a vertex of its own.
    """
    check_indices(faces, len(vertices))
    used, faces = used_vertices(faces, len(vertices))
    corners = faces.ravel()
    chosen = np.empty(len(used), np.int64)
    chosen[corners] = np.arange(len(corners))
    if colours.ndim > 1:
        colours = np.broadcast_to(colours.astype(np.float32), (*faces.shape, 3)).reshape(-1, 3)
    uv = None if uv is None or texture is None else uv.reshape(-1, 2)
    differs = np.zeros(len(corners), bool)
    for values in (colours, uv):
        if values is not None and values.ndim > 1:
            differs |= (values != values[chosen][corners]).any(axis=1)
    sources = np.concatenate([chosen, np.flatnonzero(differs)])
    return Part(
        vertices[used[corners[sources]]],
        np.where(differs, len(used) + np.cumsum(differs) - 1, corners).reshape(-1, 3),
        colours[sources] if colours.ndim > 1 else colours,
        uv=None if uv is None else uv[sources],
        texture=texture,
    )


def used_vertices(faces: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The indices that occur in `faces`, in order, and the faces as indices into those."""
    if 16 * faces.size < count:  # one small part of many that share their vertices
        used, inverse = np.unique(faces.ravel(), return_inverse=True)
        return used, inverse.reshape(faces.shape)
    is_used = np.zeros(count, bool)
    is_used[faces] = True
    return np.flatnonzero(is_used), (np.cumsum(is_used, dtype=np.int32) - 1)[faces]


def groups(keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each value among the keys, in order, with the places where it stands."""
    order = np.argsort(keys, kind="stable")
    values, starts = np.unique(keys[order], return_index=True)
    return zip(values.tolist(), np.split(order, starts[1:]), strict=False)


def check_indices(indices: np.ndarray, count: int, what: str = "vertices") -> None:
    if indices.size and not 0 <= indices.min() <= indices.max() < count:
        raise CapsIEError(f"its faces name {what} that it does not have. Export it again.")


def truncated(what: str = "it") -> CapsIEError:
    return CapsIEError(f"{what} is truncated. Copy or export it again.")


def miscounted() -> CapsIEError:
    return CapsIEError("its header declares other numbers of vertices or faces than it holds. Export it again.")


def eight_bit(colours: np.ndarray) -> np.ndarray:
    """Colours in 0..1, rounded to 256 levels, so that every format gives a colour the same value."""
    return np.rint(np.clip(np.nan_to_num(colours), 0, 1) * 255) / 255


def unit_range(colours: np.ndarray) -> np.ndarray:
    """For formats that leave open whether colours run to 1 or to 255. Rounding may carry the former just past 1."""
    return eight_bit(colours / 255 if np.nanmax(colours, initial=0) >= 2 else colours)
