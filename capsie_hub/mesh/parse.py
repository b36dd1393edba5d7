"""From a mesh file to a `TriangleMesh`."""

import os
import warnings
from pathlib import Path, PurePosixPath

import numpy as np

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh import limits
from capsie_hub.mesh.assets import Assets, Folder, read_file
from capsie_hub.mesh.formats.table import READERS
from capsie_hub.mesh.parts import Part, used_vertices
from capsie_hub.mesh.pictures import PICTURE_ERRORS, Texture
from capsie_hub.mesh.triangle_mesh import Paint, TriangleMesh

MIN_OPACITY = 0.25  # glass stays visible
MIN_TEXTURE_SIDE = 256  # leaves room for the sharp edges of a palette's texels
TEXTURE_SIZES = [2**power for power in range(13)]


def load_mesh(path: str | os.PathLike[str], *, texture_size: int = 2048) -> TriangleMesh:
    """Read an OBJ, glTF, GLB, PLY, STL, OFF, 3MF, DAE or STEP file, in its own frame and units.

    The mesh's `unit` is the metres in one of those units, or None where the file does not say.
    What cannot be shown as the file means it, such as a missing texture, is named in a warning.

    Args:
        path: The mesh file. The materials and textures that it names are looked for near it: by their path,
            by its shorter ends, and in folders such as textures, whatever the case and the direction of slashes.
        texture_size: Larger textures are reduced to this width and height, a power of two up to 4,096.
    """
    if not isinstance(path, str | os.PathLike):
        raise CapsIEError(f"load_mesh takes a path, not {type(path).__name__}. For arrays, use TriangleMesh.")
    if texture_size not in TEXTURE_SIZES:
        raise CapsIEError(f"texture_size is {texture_size}. Give a power of two up to {TEXTURE_SIZES[-1]}.")
    file = Path(path).expanduser()
    if not file.exists():
        raise FileNotFoundError(f"{file} does not exist. Give the path of a mesh file.")
    if not file.is_file():
        raise CapsIEError(f"{file} is not a file. Give the path of one mesh file.")
    assets = Assets(Folder(file.parent), file.name)
    try:
        mesh = parse_mesh(read_file(file), assets, int(texture_size))
    except CapsIEError as error:
        raise CapsIEError(f"Cannot read {file}: {error}") from error
    if assets.problems:
        warnings.warn(f"{file}: {'; '.join(assets.problems)}.", stacklevel=2)
    return mesh


def parse_mesh(content: bytes, assets: Assets, texture_size: int) -> TriangleMesh:
    """Raises `CapsIEError` with a clause that can follow the file's name, and leaves warnings in `assets`."""
    suffix = PurePosixPath(assets.name).suffix.lower()
    if suffix not in READERS:
        raise CapsIEError(f"its format is not read. Convert it to one of: {', '.join(READERS)}.")
    if content.startswith(b"version https://git-lfs"):
        raise CapsIEError("it is a Git LFS pointer. Fetch the mesh with: git lfs pull")
    if not content:
        raise CapsIEError("it is empty, so it holds no faces. Copy or export it again.")
    try:
        with np.errstate(all="ignore"):  # numbers that are not finite are refused when the parts are joined
            return _join(READERS[suffix](content, assets), assets, texture_size)
    except (CapsIEError, OSError):
        raise
    except MemoryError as error:
        raise CapsIEError("there is not enough memory to read it. Decimate it.") from error
    except Exception as error:  # a file that breaks its format's rules can fail anywhere in a reader
        cause = f"{type(error).__name__}: {error}"
        raise CapsIEError(f"it is not a readable {suffix[1:].upper()} file ({cause}). Export it again.") from error


def _join(parts: list[Part], assets: Assets, texture_size: int) -> TriangleMesh:
    parts = [part for part in parts if len(part.faces)]
    if not parts:
        reasons = f" ({'; '.join(assets.problems)})" if assets.problems else ""
        raise CapsIEError(f"it holds no faces{reasons}. Export it as a triangle mesh.")
    limits.check_faces(sum(len(part.faces) for part in parts))
    textures = _decode(parts, assets, texture_size)
    numbers = {texture: number for number, texture in enumerate(textures)}

    pieces = []
    offset = 0
    for part in parts:
        used, faces = used_vertices(part.faces, len(part.vertices))
        number = -1 if part.uv is None or part.texture is None else numbers.get(part.texture, -1)
        colours = part.colours if number < 0 or part.is_tinted else np.ones(3)
        pieces.append(
            (
                part.vertices[used],
                (faces + offset).astype(np.int32),
                np.broadcast_to(colours.astype(np.float32), part.vertices.shape)[used],
                (np.zeros((len(used), 2)) if number < 0 or part.uv is None else part.uv[used]).astype(np.float32),
                np.full(len(faces), number, np.int32),
                np.full(len(faces), max(MIN_OPACITY, part.opacity), np.float32),
            )
        )
        offset += len(used)
    vertices, faces, colours, uv, face_textures, opacity = map(np.concatenate, zip(*pieces, strict=True))
    del parts, pieces, part, used  # a mesh at the limit has hundreds of megabytes in each
    if not np.isfinite(vertices).all():
        raise CapsIEError("some of its vertices are not finite numbers. Export it again.")
    if not _has_area(vertices, faces):
        raise CapsIEError("none of its faces has any area. Export it as a triangle mesh.")
    stacked = np.stack(list(textures.values())) if textures else None
    paint = Paint(np.nan_to_num(uv, copy=False, posinf=0, neginf=0), stacked, face_textures, opacity)
    return TriangleMesh(vertices, faces, colours, paint=paint, unit=assets.unit)


def _has_area(vertices: np.ndarray, faces: np.ndarray) -> bool:
    blocks = (vertices[faces[start : start + 4096]].astype(np.float64) for start in range(0, len(faces), 4096))
    return any(np.cross(block[:, 1] - block[:, 0], block[:, 2] - block[:, 0]).any() for block in blocks)


def _decode(parts: list[Part], assets: Assets, texture_size: int) -> dict[Texture, np.ndarray]:
    """The readable textures, all of the size that the largest needs."""
    textures = dict.fromkeys(part.texture for part in parts if part.texture is not None and part.uv is not None)
    largest = max([MIN_TEXTURE_SIDE, *(max(texture.picture.open().size) for texture in textures)])
    side = min(texture_size, 1 << (largest - 1).bit_length())
    while len(textures) * side**2 > limits.MAX_TEXELS:
        side //= 2
    decoded = {}
    for texture in textures:
        try:
            decoded[texture] = texture.texels(side)
        except PICTURE_ERRORS:
            assets.warn_unreadable(texture.picture)
    return decoded
