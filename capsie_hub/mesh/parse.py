"""From the bytes of a mesh file to one `Mesh`, in the file's frame."""

from collections.abc import Callable
from functools import partial
from pathlib import PurePosixPath

import numpy as np

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh.assets import Assets
from capsie_hub.mesh.formats.gltf.scene import read_gltf
from capsie_hub.mesh.formats.obj import read_obj
from capsie_hub.mesh.limits import check_faces
from capsie_hub.mesh.mesh import Surface
from capsie_hub.mesh.parts import Part
from capsie_hub.mesh.pictures import PICTURE_ERRORS, Texture

FAINTEST = 0.25  # glass stays visible
MAX_TEXELS = 1 << 25  # of all of a mesh's textures: 171 MiB with their smaller copies


def _read_other(content: bytes, assets: Assets, suffix: str) -> list[Part]:
    from capsie_hub.mesh.formats.others import read_other

    return read_other(content, assets, suffix)


READERS: dict[str, Callable[[bytes, Assets], list[Part]]] = {
    ".obj": read_obj,
    ".glb": read_gltf,
    ".gltf": read_gltf,
    **{suffix: partial(_read_other, suffix=suffix) for suffix in (".stl", ".ply", ".off")},
}


def parse_mesh(content: bytes, assets: Assets, texture_side: int) -> Surface:
    """Raises `CapsIEError` with a clause that can follow the file's name, and leaves warnings in `assets`."""
    suffix = PurePosixPath(assets.name).suffix.lower()
    if suffix not in READERS:
        raise CapsIEError(f"its format is not read. Convert it to one of: {', '.join(READERS)}.")
    if content.startswith(b"version https://git-lfs"):
        raise CapsIEError("it is a Git LFS pointer. Fetch the mesh with: git lfs pull")
    try:
        with np.errstate(all="ignore"):  # numbers that are not finite are refused below
            parts = READERS[suffix](content, assets)
            return join(parts, assets, texture_side)
    except (CapsIEError, MemoryError):
        raise
    except Exception as error:  # a file that breaks its format's rules can fail anywhere in a reader
        cause = f"{type(error).__name__}: {error}"
        raise CapsIEError(f"it is not a readable {suffix[1:].upper()} file ({cause}). Export it again.") from error


def join(parts: list[Part], assets: Assets, texture_side: int) -> Surface:
    parts = [part for part in parts if len(part.faces)]
    if not parts:
        raise CapsIEError("it holds no faces. Export it as a triangle mesh.")
    check_faces(sum(len(part.faces) for part in parts))
    textures = _decode(parts, assets, texture_side)
    numbers = {texture: number for number, texture in enumerate(textures)}

    pieces = []
    offset = 0
    for part in parts:
        count = len(part.vertices)
        number = -1 if part.uv is None or part.texture is None else numbers.get(part.texture, -1)
        pieces.append(
            (
                np.asarray(part.vertices, np.float64),
                (part.faces + offset).astype(np.int32),
                np.broadcast_to(part.colours if number < 0 or part.is_tinted else 1, (count, 3)).astype(np.float32),
                np.zeros((count, 2), np.float32) if number < 0 else np.asarray(part.uv, np.float32),
                np.full(len(part.faces), number, np.int32),
                np.full(len(part.faces), max(FAINTEST, part.opacity), np.float32),
            )
        )
        offset += count
    vertices, faces, colours, uv, face_textures, opacity = map(np.concatenate, zip(*pieces, strict=True))
    if not np.isfinite(vertices).all(axis=1)[faces].all():
        raise CapsIEError("some of its vertices are not finite numbers. Export it again.")
    return Surface(
        vertices,
        faces,
        colours,
        np.nan_to_num(uv, posinf=0, neginf=0),
        np.stack(list(textures.values())) if textures else None,
        face_textures,
        opacity,
    )


def _decode(parts: list[Part], assets: Assets, side: int) -> dict[Texture, np.ndarray]:
    """The readable textures, all of one size."""
    textures = dict.fromkeys(part.texture for part in parts if part.texture is not None and part.uv is not None)
    while len(textures) * side**2 > MAX_TEXELS:
        side //= 2
    decoded = {}
    for texture in textures:
        try:
            decoded[texture] = texture.texels(side)
        except PICTURE_ERRORS:
            assets.warn_unreadable(texture.picture)
    return decoded
