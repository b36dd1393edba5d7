"""From the bytes of a mesh file to a `Mesh`."""

import io
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import trimesh

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh.limits import SUFFIXES, check_declared_faces, check_faces, gltf_header, is_binary_stl
from capsie_hub.mesh.materials import Assets, Materials, ReadAsset, as_utf8
from capsie_hub.mesh.mesh import Mesh
from capsie_hub.mesh.normals import smooth

FAINTEST = 0.25  # glass stays visible
RADIUS = 0.999
COMPRESSIONS = {"KHR_draco_mesh_compression", "EXT_meshopt_compression"}


def parse_mesh(
    content: bytes,
    suffix: str,
    read_asset: ReadAsset,
    *,
    orientation: np.ndarray,
    extents: Sequence[float] | None,
    texture_side: int,
) -> tuple[Mesh, list[str]]:
    """The mesh, turned by `orientation`, stretched to `extents` and fitted to the unit sphere; and what was amiss."""
    if suffix not in SUFFIXES:
        raise CapsIEError(f"its format is not read. Convert it to one of: {', '.join(SUFFIXES)}.")
    if content.startswith(b"version https://git-lfs"):
        raise CapsIEError("it is a Git LFS pointer. Fetch the mesh with: git lfs pull")
    assets = Assets(read_asset)
    materials = Materials(texture_side, suffix in (".glb", ".gltf"), assets.problems)
    try:
        scene = _load(content, suffix, assets)
        return _flatten(scene, materials, orientation, extents), list(dict.fromkeys(assets.problems))
    except (CapsIEError, MemoryError):
        raise
    except Exception as error:  # trimesh raises whatever its parsers run into
        cause = f"{type(error).__name__}: {error}"
        raise CapsIEError(f"it is not a readable {suffix[1:].upper()} file ({cause}). Export it again.") from error


def _load(content: bytes, suffix: str, assets: Assets) -> Any:
    check_declared_faces(content, suffix)
    if suffix in (".glb", ".gltf"):
        if COMPRESSIONS.intersection(gltf_header(content, suffix).get("extensionsRequired", ())):
            raise CapsIEError("its geometry is compressed. Export it without Draco or meshopt compression.")
    elif suffix in (".obj", ".off") or (suffix == ".stl" and not is_binary_stl(content)):
        content = as_utf8(content)
    scene: Any = trimesh.load(io.BytesIO(content), suffix[1:], resolver=assets, force="scene", process=False)
    if suffix == ".off" and content.lstrip().startswith(b"COFF"):
        for part in scene.geometry.values():
            part.visual.vertex_colors = _off_colours(content, len(part.vertices))
    return scene


def _off_colours(content: bytes, count: int) -> np.ndarray:
    """trimesh drops them. They follow each vertex's coordinates, in 0..255 or 0..1."""
    lines = [line for line in re.sub(rb"#.*|COFF", b"", content).splitlines() if line.strip()]
    colours = np.array([line.split()[3:6] for line in lines[1 : count + 1]], dtype=float)
    return np.rint(colours * (1 if colours.max() > 1 else 255)).astype(np.uint8)


def _flatten(scene: Any, materials: Materials, orientation: np.ndarray, extents: Sequence[float] | None) -> Mesh:
    parts = {name: part for name, part in scene.geometry.items() if len(getattr(part, "faces", ()))}
    instances = [scene.graph[node] for node in scene.graph.nodes_geometry]
    instances = [(transform, name) for transform, name in instances if name in parts]
    check_faces(sum(len(parts[name].faces) for _, name in instances))
    if not instances:
        raise CapsIEError("it holds no faces. Export it as a triangle mesh.")
    surfaces = {name: materials.surface(part) for name, part in parts.items()}

    pieces, offset = [], 0
    for transform, name in instances:
        part, surface = parts[name], surfaces[name]
        count = len(part.vertices)
        if part.faces.min() < 0 or part.faces.max() >= count:
            raise CapsIEError("its faces name vertices that it does not have. Export it again.")
        pieces.append(
            (
                part.vertices @ transform[:3, :3].T + transform[:3, 3],
                part.faces + offset,
                np.broadcast_to(surface.colours, (count, 3)),
                np.zeros((count, 2)) if surface.uv is None else surface.uv,
                np.full(len(part.faces), surface.texture, np.int32),
                np.full(len(part.faces), max(FAINTEST, surface.opacity), np.float32),
            )
        )
        offset += count
    vertices, faces, colours, uv, face_textures, opacity = map(np.concatenate, zip(*pieces, strict=True))

    used, faces = np.unique(faces.ravel(), return_inverse=True)
    vertices = _fit(vertices[used] @ orientation.T, extents)
    kept, faces, normals = smooth(vertices, faces.reshape(-1, 3))
    if not normals.any():
        raise CapsIEError("none of its faces has any area. Export it as a triangle mesh.")
    return Mesh(
        vertices[kept].astype(np.float32),
        faces,
        normals,
        colours[used[kept]].astype(np.float32),
        uv[used[kept]].astype(np.float32),
        np.stack(materials.textures) if materials.textures else None,
        face_textures,
        opacity,
    )


def _fit(vertices: np.ndarray, extents: Sequence[float] | None) -> np.ndarray:
    if not np.isfinite(vertices).all():
        raise CapsIEError("some of its vertices are not finite numbers. Export it again.")
    low, high = vertices.min(axis=0), vertices.max(axis=0)
    vertices = vertices - (low + high) / 2
    if extents is not None:
        vertices = vertices * np.divide(
            extents, high - low, out=np.ones(3), where=high - low > 1e-6 * (high - low).max()
        )
    return vertices * (RADIUS / max(np.linalg.norm(vertices, axis=1).max(), 1e-300))
