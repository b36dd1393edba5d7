"""The colours and textures of a mesh's parts, and the files they come from."""

import io
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote

import numpy as np
import trimesh
from PIL import Image

from capsie_hub.mesh.drawing.texture import pyramid

GREY = (0.7, 0.7, 0.7)

ReadAsset = Callable[[str], bytes | None]  # the file at a path relative to the mesh, if there is one


def as_utf8(text: bytes) -> bytes:
    """Older exporters write comments and names in Latin-1, which trimesh refuses."""
    try:
        return text if text.isascii() else text.decode("utf-8-sig").encode()
    except UnicodeDecodeError:
        return text.decode("latin-1").encode()


class Assets(trimesh.resolvers.Resolver):
    """Finds the materials, buffers and textures that a mesh names, and notes the ones that are of no use."""

    def __init__(self, read: ReadAsset) -> None:
        self.read = read
        self.problems: list[str] = []

    def get(self, key: str) -> bytes:
        name = key.strip().strip('"').replace("\\", "/")
        without_options = name.split()[-1] if name.startswith("-") else name  # map_Kd -s 2 2 1 wood.png
        for candidate in (name, without_options, PurePosixPath(without_options).name, unquote(name)):
            if (content := self.read(candidate)) is not None:
                suffix = PurePosixPath(candidate).suffix.lower()
                if suffix in Image.registered_extensions():
                    self._check_image(name, content)
                return as_utf8(content) if suffix == ".mtl" else content
        self.problems.append(f"{name} is missing")
        raise FileNotFoundError(f"{name} is missing")

    def _check_image(self, name: str, content: bytes) -> None:
        try:
            Image.open(io.BytesIO(content))
        except (OSError, Image.DecompressionBombError):
            self.problems.append(f"{name} is not a readable picture")
            raise

    def keys(self) -> Iterable[str]:
        return ()

    def namespaced(self, namespace: str) -> "Assets":
        return self

    def write(self, name: str, data: Any) -> None:
        raise io.UnsupportedOperation("A mesh's files are only read.")


@dataclass
class Surface:
    colours: np.ndarray  # (V, 3) or (3,)
    opacity: float = 1.0
    texture: int = -1
    uv: np.ndarray | None = None


class Materials:
    """Reads the look of each part, and gathers the textures, each once."""

    def __init__(self, side: int, linear: bool, problems: list[str]) -> None:
        self.side, self.problems = side, problems
        self.exponent = 1 / 2.2 if linear else 1.0  # glTF stores colours, though not textures, as linear light
        self.textures: list[np.ndarray] = []
        self.seen: dict[object, int] = {}

    def surface(self, part: trimesh.Trimesh) -> Surface:
        visual: Any = part.visual
        if visual.kind == "vertex":
            return Surface(self._colour(visual.vertex_colors))
        if visual.kind == "face":
            colours = visual.face_colors.repeat(3, axis=0)
            part.vertices, part.faces = part.triangles.reshape(-1, 3), np.arange(len(colours)).reshape(-1, 3)
            return Surface(self._colour(colours))
        if getattr(visual, "material", None) is None:
            return Surface(np.array(GREY))
        surface, image = self._material(visual.material)
        if "color" in visual.vertex_attributes:
            surface.colours = surface.colours * self._colour(trimesh.visual.to_rgba(visual.vertex_attributes["color"]))
        has_uv = visual.uv is not None and len(visual.uv) == len(part.vertices)
        is_opaque = getattr(visual.material, "alphaMode", "BLEND") in (None, "OPAQUE")  # glTF's default
        if image is not None and has_uv and (index := self._texture(image, is_opaque)) >= 0:
            surface.texture, surface.uv = index, np.nan_to_num(visual.uv[:, :2], posinf=0, neginf=0)
            if isinstance(visual.material, trimesh.visual.material.SimpleMaterial):
                surface.colours = np.ones(3)  # exporters write any Kd beside a map_Kd
        return surface

    def _material(self, material: Any) -> tuple[Surface, Image.Image | None]:
        if isinstance(material, trimesh.visual.material.PBRMaterial):
            factor = np.full(4, 255) if material.baseColorFactor is None else material.baseColorFactor
            opacity = factor[3] / 255 if material.alphaMode == "BLEND" else 1.0
            return Surface(self._colour(factor), opacity), material.baseColorTexture
        image = material.image
        if image is not None and image.format is None:  # trimesh's stand-in where there are UVs and no material
            return Surface(np.array(GREY)), None
        try:
            opacity = float(material.kwargs["d"][-1])
        except (KeyError, ValueError):
            opacity = 1.0
        return Surface(self._colour(material.diffuse), opacity), image

    def _colour(self, rgba: np.ndarray) -> np.ndarray:
        return (np.asarray(rgba)[..., :3] / 255) ** self.exponent

    def _texture(self, image: Image.Image, is_opaque: bool) -> int:
        key = image.info.get("file_path", id(image)), is_opaque
        if key not in self.seen:
            try:
                self.textures.append(pyramid(_eight_bit(image, is_opaque), self.side))
                self.seen[key] = len(self.textures) - 1
            except (OSError, ValueError, SyntaxError):
                self.problems.append(f"{image.info.get('file_path', 'a texture')} is not a readable picture")
                self.seen[key] = -1
        return self.seen[key]


def _eight_bit(image: Image.Image, is_opaque: bool) -> Image.Image:
    if image.mode.startswith("I"):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGBA").convert("RGB") if is_opaque and image.has_transparency_data else image
