"""A mesh in its file's own frame and units."""

from dataclasses import dataclass
from functools import cached_property, partial
from numbers import Real
from typing import Any

import numpy as np

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh.drawing.normals import corner_normals

GREY = np.full(3, 0.7)  # of a surface that is given no colour


@dataclass(frozen=True, eq=False, repr=False)
class Paint:
    """What a file adds to its vertex colours."""

    uv: np.ndarray  # (V, 2) float32, with v pointing up the texture
    textures: np.ndarray | None  # (T, texels, 4) uint8 RGBA from `texture.pyramid`; they multiply the colours
    face_textures: np.ndarray  # (F,) int32 index into `textures`, or -1 for none
    opacity: np.ndarray  # (F,) float32 in 0..1


class TriangleMesh:
    """Triangles with colours, as `load_mesh` gives them and `render` takes them.

    The arrays are read-only copies, so threads can share a mesh.

    Args:
        vertices: (V, 3), in any frame and unit.
        faces: (F, 3) indices into `vertices`.
        colours: RGB for the whole mesh, (3,), or for each vertex, (V, 3). Integers run to 255 and floats to 1.
            The default is grey.
        paint: The textures and opacities of a loaded mesh, to keep them when its vertices are moved.
        unit: Metres for one unit of the vertices, such as 0.001, or None where that is not known.
    """

    def __init__(
        self, vertices: Any, faces: Any, colours: Any = None, *, paint: Paint | None = None, unit: float | None = None
    ) -> None:
        if unit is not None and not (isinstance(unit, Real) and 0 < unit < np.inf):
            raise CapsIEError(f"unit is {unit!r}. Give the metres in one unit, such as 0.001 for millimetres, or None.")
        self.unit = None if unit is None else float(unit)
        self.vertices = _table(vertices, "vertices").astype(np.float64, order="C")
        if not np.isfinite(self.vertices).all():
            raise CapsIEError("Some of the vertices are not finite numbers. Remove them and their faces.")
        faces = _table(faces, "faces")
        if faces.dtype.kind == "f" or not 0 <= faces.min() <= faces.max() < len(self.vertices):
            raise CapsIEError(f"faces must be integers from 0 to {len(self.vertices) - 1}, which index the vertices.")
        self.faces = faces.astype(np.int32, order="C")
        self.colours = _colours(GREY if colours is None else colours, len(self.vertices))
        if paint is not None and (len(paint.uv), len(paint.opacity)) != (len(self.vertices), len(self.faces)):
            raise CapsIEError("paint comes from a mesh with other numbers of vertices and faces. Leave it out.")
        self.paint = paint or Paint(
            np.zeros((len(self.vertices), 2), np.float32),
            None,
            np.full(len(self.faces), -1, np.int32),
            np.ones(len(self.faces), np.float32),
        )
        for array in (self.vertices, self.faces, self.colours):
            array.flags.writeable = False

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(TriangleMesh, paint=self.paint, unit=self.unit), (self.vertices, self.faces, self.colours)

    def __repr__(self) -> str:
        size = " x ".join(f"{length:.4g}" for length in self.bounds[1] - self.bounds[0])
        return f"<TriangleMesh of {len(self.vertices):,} vertices and {len(self.faces):,} faces, {size}>"

    @cached_property
    def bounds(self) -> np.ndarray:
        """(2, 3): the lowest and the highest corner of the bounding box."""
        return np.stack([self.vertices.min(axis=0), self.vertices.max(axis=0)])

    @cached_property
    def corner_normals(self) -> np.ndarray:
        """(F, 3, 3): the unit normal at each corner of each face. It is smooth, except across creases."""
        low, high = self.bounds
        return corner_normals((self.vertices - (low + high) / 2) / max((high - low).max(), 1e-300), self.faces)


def _table(values: Any, name: str) -> np.ndarray:
    try:
        table = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise CapsIEError(f"{name} cannot be made an array ({error}). Give numbers of shape (N, 3).") from error
    if table.dtype.kind not in "iuf" or table.ndim != 2 or table.shape[1] != 3 or not len(table):
        raise CapsIEError(f"{name} is {table.dtype} of shape {table.shape}. Give numbers of shape (N, 3), with N > 0.")
    return table


def _colours(values: Any, count: int) -> np.ndarray:
    colours = np.asarray(values)
    if colours.dtype.kind not in "iuf" or colours.shape not in ((3,), (4,), (count, 3), (count, 4)):
        raise CapsIEError(
            f"colours has the shape {colours.shape}. Give RGB as (3,), or as ({count}, 3) for each vertex."
        )
    colours = colours[..., :3] if colours.dtype.kind == "f" else colours[..., :3] / 255
    if not 0 <= colours.min() <= colours.max() <= 1:
        raise CapsIEError("colours is out of range. Give integers from 0 to 255, or floats from 0 to 1.")
    return np.broadcast_to(colours, (count, 3)).astype(np.float32, order="C")
