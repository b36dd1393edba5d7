"""The colour, opacity and texture of a material of COLLADA's common profile."""

from xml.etree.ElementTree import Element

import numpy as np

from capsie_hub.mesh.drawing.texture import CLAMP, MIRROR, REPEAT
from capsie_hub.mesh.formats.collada.document import Document, numbers
from capsie_hub.mesh.parts import NO_MATERIAL, Material, eight_bit
from capsie_hub.mesh.pictures import Texture
from capsie_hub.mesh.triangle_mesh import GREY

SHADERS = ("phong", "blinn", "lambert", "constant")
WRAPS = {"MIRROR": MIRROR, "CLAMP": CLAMP, "BORDER": CLAMP}
LUMINANCE = (0.212671, 0.715160, 0.072169)


def read_material(document: Document, binding: Element) -> Material:
    """`binding` is an instance_material."""
    material = document.find(binding.get("target"), "material")
    instance = None if material is None else material.find("instance_effect")
    effect = None if instance is None else document.find(instance.get("url"), "effect")
    shaders = [] if effect is None else effect.findall("profile_COMMON/technique/*")
    shader = next((each for each in shaders if each.tag in SHADERS), None)
    if effect is None or shader is None:
        document.assets.warn(f"the material {binding.get('target')} is not of the common profile, so grey stands in")
        return NO_MATERIAL
    colour = _colour(effect, shader.find("diffuse"))
    reference = shader.find("diffuse/texture")
    if reference is None and (colour is None or not colour[:3].any()):  # it shows by its own light
        reference = shader.find("emission/texture")
        emission = _colour(effect, shader.find("emission"))
        colour = emission if emission is not None and emission[:3].any() else colour
    shown = GREY if colour is None else eight_bit(colour[:3])
    opacity = _opacity(effect, shader)
    mask = shader.find("transparent/texture")
    texture = None if reference is None else _texture(document, effect, reference.get("texture"))
    if mask is not None and _texture(document, effect, mask.get("texture")) != texture:
        document.assets.warn("an opacity map other than the colour texture's own alpha is ignored")
    if reference is None:
        return Material(shown, opacity)
    if _number(reference, ".//rotateUV", 0.0):
        document.assets.warn("the rotation of a texture (rotateUV) is ignored")
    sets = {each.get("semantic"): each.get("input_set") for each in binding.iter("bind_vertex_input")}
    scale = tuple(_number(reference, f".//repeat{axis}", 1.0) for axis in "UV")
    offset = tuple(_number(reference, f".//offset{axis}", 0.0) for axis in "UV")
    return Material(shown, opacity, texture, scale, offset, sets.get(reference.get("texcoord")))


def _number(parent: Element, path: str, default: float) -> float:
    return float(next(iter(numbers(parent.find(path))), default))


def _parameter(effect: Element, name: str | None) -> Element | None:
    return next((each for each in effect.iter("newparam") if each.get("sid") == (name or "").strip()), None)


def _colour(effect: Element, slot: Element | None) -> np.ndarray | None:
    """RGBA"""
    if slot is not None and (reference := slot.find("param")) is not None:
        slot = _parameter(effect, reference.get("ref"))
    holders = [] if slot is None else [each for each in slot if each.tag in ("color", "float3", "float4")]
    return np.append(numbers(holders[0]), 1.0)[:4] if holders else None


def _opacity(effect: Element, shader: Element) -> float:
    transparent = shader.find("transparent")
    colour = _colour(effect, transparent)
    if transparent is None or colour is None:
        return 1.0
    mode = transparent.get("opaque", "A_ONE")
    factor = _number(shader, "transparency/float", 1.0)
    value = factor * float(colour[:3] @ LUMINANCE if mode.startswith("RGB") else colour[3])
    # Older exporters have the scale the wrong way round, and nobody means a material to be invisible.
    opacity = value if mode.endswith("ONE") else 1 - value
    return opacity if opacity > 1e-3 else 1.0


def _texture(document: Document, effect: Element, name: str | None) -> Texture | None:
    """A texture names a sampler, which names a surface, which names an image. Exporters skip any of these steps."""
    wraps = REPEAT, REPEAT
    if (sampler := _parameter(effect, name)) is not None:
        along_u, along_v = (WRAPS.get(sampler.findtext(f".//wrap_{axis}", "").strip(), REPEAT) for axis in "st")
        wraps = along_u, along_v
        instance = sampler.find(".//instance_image")
        name = sampler.findtext(".//source", name) if instance is None else instance.get("url")
    if (surface := _parameter(effect, name)) is not None:
        name = surface.findtext(".//init_from", name)
    image = document.find(name, "image")
    if image is None:
        document.assets.warn(f"the image {name} is not defined, so a plain colour stands in")
        return None
    if data := image.findtext("data") or image.findtext("init_from/hex"):
        picture = document.assets.read_picture(str(name), "#", lambda: bytes.fromhex(data))
    else:
        picture = document.assets.picture((image.findtext("init_from/ref") or image.findtext("init_from", "")).strip())
    return None if picture is None else Texture(picture, wraps)
