"""What the readers of every format give: pieces of surface, each with one material."""

from dataclasses import dataclass, field, replace

import numpy as np

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh.limits import check_faces
from capsie_hub.mesh.pictures import Texture

GREY = np.full(3, 0.7)  # of a surface that the file gives no colour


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

    def without_unused_vertices(self) -> "Part":
        used, faces = np.unique(self.faces.ravel(), return_inverse=True)
        return replace(
            self,
            vertices=self.vertices[used],
            faces=faces.reshape(-1, 3),
            colours=self.colours[used] if self.colours.ndim == 2 else self.colours,
            uv=None if self.uv is None else self.uv[used],
        )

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


def check_indices(indices: np.ndarray, count: int, what: str = "vertices") -> None:
    if indices.size and not 0 <= indices.min() <= indices.max() < count:
        raise CapsIEError(f"its faces name {what} that it does not have. Export it again.")


def truncated(what: str = "it") -> CapsIEError:
    return CapsIEError(f"{what} is truncated. Copy or export it again.")


def eight_bit(colours: np.ndarray) -> np.ndarray:
    """Colours in 0..1, rounded to 256 levels, so that every format gives a colour the same value."""
    return np.rint(np.clip(np.nan_to_num(colours), 0, 1) * 255) / 255


def unit_range(colours: np.ndarray) -> np.ndarray:
    """For formats that leave open whether colours run to 1 or to 255. Rounding may carry the former just past 1."""
    return eight_bit(colours / 255 if np.nanmax(colours, initial=0) >= 2 else colours)
