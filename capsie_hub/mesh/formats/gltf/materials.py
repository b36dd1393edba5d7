"""The colour, opacity and texture of a glTF material. Metalness, roughness and normal maps play no part."""

import math
from dataclasses import dataclass, replace

import numpy as np

from capsie_hub.mesh.drawing.texture import CLAMP, MIRROR, REPEAT
from capsie_hub.mesh.formats.gltf.document import Document, Json, embedded, extension
from capsie_hub.mesh.formats.gltf.primitives import Primitive
from capsie_hub.mesh.parts import Part, eight_bit
from capsie_hub.mesh.pictures import Picture, Texture, to_srgb

WRAPS = {33071: CLAMP, 33648: MIRROR}
NEAREST = 9728
PICTURE_EXTENSIONS = ("EXT_texture_webp", "EXT_texture_avif", "MSFT_texture_dds")


@dataclass(frozen=True)
class Mapping:
    """A texture, and how the UVs lead into it."""

    texture: Texture
    uv_set: int
    transform: Json

    def apply(self, uv: np.ndarray) -> np.ndarray:
        """From the file's UVs, whose v points down the picture, to a `Part`'s."""
        angle = self.transform.get("rotation", 0.0)
        rotation = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        uv = (uv * self.transform.get("scale", 1.0)) @ rotation + self.transform.get("offset", 0.0)
        return uv * (1, -1) + (0, 1)


def displayed(linear: np.ndarray) -> np.ndarray:
    """glTF stores colours, though not textures, as linear light."""
    return eight_bit(to_srgb(linear))


def apply_material(part: Part, primitive: Primitive) -> Part:
    """The material's colour multiplies the part's own, and its texture multiplies both."""
    document = primitive.document
    material = document.get("materials", primitive.json["material"])
    if glossy := extension(material, "KHR_materials_pbrSpecularGlossiness"):
        factor = glossy.get("diffuseFactor", (1, 1, 1, 1))
        base = _mapping(document, glossy.get("diffuseTexture"))
    else:
        metallic = material.get("pbrMetallicRoughness", {})
        factor = metallic.get("baseColorFactor", (1, 1, 1, 1))
        base = _mapping(document, metallic.get("baseColorTexture"))
    mode = material.get("alphaMode", "OPAQUE")
    alpha = (*factor, 1.0)[3]
    opacity = float(eight_bit(np.array(alpha))) if mode == "BLEND" else 1.0
    cutoff = {"BLEND": None, "MASK": material.get("alphaCutoff", 0.5) / max(alpha, 1e-9)}.get(mode, 0.0)
    if base is not None:
        base = replace(base, texture=replace(base.texture, cutoff=cutoff))
    if extension(material, "KHR_materials_transmission").get("transmissionFactor", 0) > 0:
        document.assets.warn("KHR_materials_transmission is ignored, so its glass is opaque")
    colour, mapping = _with_emission(document, material, tuple(factor[:3]), base)
    if (cutoff or 0) > 1:  # its alpha lies wholly below its cutoff
        return replace(part, faces=part.faces[:0])
    part = replace(part, colours=displayed(colour) * part.colours, opacity=opacity, is_tinted=True)
    if mapping is None:
        return part
    if (uv := primitive.attribute(f"TEXCOORD_{mapping.uv_set}")) is None:
        document.assets.warn("a textured part has no texture coordinates, so a plain colour stands in")
        return part
    return replace(part, uv=mapping.apply(uv), texture=mapping.texture)


def _with_emission(
    document: Document, material: Json, factor: tuple[float, ...], base: Mapping | None
) -> tuple[np.ndarray, Mapping | None]:
    """The light that a material gives off is added to its colour."""
    strength = extension(material, "KHR_materials_emissive_strength").get("emissiveStrength", 1.0)
    emission = tuple(strength * channel for channel in material.get("emissiveFactor", (0, 0, 0)))
    if not any(emission) or "KHR_materials_unlit" in (material.get("extensions") or {}):
        return np.array(factor), base
    emissive = _mapping(document, material.get("emissiveTexture"))
    if emissive is None and "emissiveTexture" in material:
        return np.array(factor), base
    if not any(factor) and emissive is not None:
        base = None
    if base and emissive and (base.uv_set, base.transform) != (emissive.uv_set, emissive.transform):
        document.assets.warn("an emissive texture with UVs of its own is left out")
        return np.array(factor), base
    mapping = base or (emissive and replace(emissive, texture=replace(emissive.texture, cutoff=0.0)))
    if mapping is None:
        return np.add(factor, emission), None
    layers = (
        (base.texture.picture if base else None, factor),
        (emissive.texture.picture if emissive else None, emission),
    )
    return np.ones(3), replace(mapping, texture=replace(mapping.texture, layers=layers))


def _mapping(document: Document, reference: Json | None) -> Mapping | None:
    if reference is None:
        return None
    texture = document.get("textures", reference["index"])
    holders = [texture, *(extension(texture, name) for name in PICTURE_EXTENSIONS)]
    source = next((holder["source"] for holder in holders if "source" in holder), None)
    if source is None:
        names = " or ".join(texture.get("extensions", ())) or "no picture"
        document.assets.warn(f"a texture with {names} is not read, so a plain colour stands in")
        return None
    if (picture := _picture(document, source)) is None:
        return None
    sampler = document.get("samplers", texture["sampler"]) if "sampler" in texture else {}
    wraps = WRAPS.get(sampler.get("wrapS", 0), REPEAT), WRAPS.get(sampler.get("wrapT", 0), REPEAT)
    transform = extension(reference, "KHR_texture_transform")
    uv_set = (reference | transform).get("texCoord", 0)
    return Mapping(Texture(picture, wraps, sampler.get("magFilter") == NEAREST), uv_set, transform)


def _picture(document: Document, index: int) -> Picture | None:
    image = document.get("images", index)
    name = image.get("name") or f"image {index}"
    if "bufferView" in image:
        return document.assets.read_picture(name, index, lambda: bytes(document.view(image["bufferView"])))
    if image["uri"].startswith("data:"):
        return document.assets.read_picture(name, index, lambda: embedded(image["uri"]))
    return document.assets.picture(image["uri"])
