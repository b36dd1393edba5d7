"""One XML model part of a 3MF file. It has an element for every vertex and triangle, so it is read as a stream."""

import re
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from xml.parsers import expat

import numpy as np

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh.formats.common.markup import parse

Attributes = dict[str, str]

UNITS = {"micron": 1e-6, "millimeter": 1e-3, "centimeter": 0.01, "inch": 0.0254, "foot": 0.3048, "meter": 1.0}
READ_EXTENSIONS = re.compile(r"/3dmanufacturing/(core|material|production|trianglesets|slice)/\d{4}/")
RESOLUTIONS = ("meshresolution", "modelresolution")  # say that an object's true shape is in slices or in an alternative
UNPRINTED_TYPES = ("other", "support", "solidsupport")
CURA_MARKERS = ("anti_overhang_mesh", "support_mesh", "infill_mesh", "cutting_mesh")
# Elements and attributes that change how an object looks.
LEFT_OUT = {
    "beamlattice": "its beam lattices are left out",
    "booleanshape": "its Boolean shapes are left out",
    "displacementmesh": "its displacement meshes are left out",
    "levelset": "its volumetric shapes are left out",
}
SLICER_PAINT = ("paint_color", "http://schemas.slic3r.org/3mf/2017/06 mmu_segmentation")


@dataclass
class Link:
    """A component of an object, or an item of the build."""

    path: str | None  # of another model part
    object: int
    matrix: np.ndarray


@dataclass
class Object:
    attributes: Attributes
    coordinates: array = field(default_factory=lambda: array("d"))
    triangles: array = field(default_factory=lambda: array("i"))  # three vertices, a group, three of its members
    components: list[Link] = field(default_factory=list)
    unprinted: list[slice] = field(default_factory=list)  # ranges of its triangles

    def printed_triangles(self) -> np.ndarray:
        """(F, 7). The array is a view where all are printed."""
        triangles = np.asarray(self.triangles).reshape(-1, 7)
        is_printed = np.full(len(triangles), self.attributes.get("type") not in UNPRINTED_TYPES)
        for each in self.unprinted:
            is_printed[each] = False
        return triangles if is_printed.all() else triangles[is_printed]


@dataclass
class Resource:
    """A texture, or a group of colours, texture coordinates or layers."""

    kind: str
    attributes: Attributes
    members: list[str] = field(default_factory=list)

    @cached_property
    def table(self) -> np.ndarray:
        """A row for each member of a group: its UV, its index in the top layer, or its RGBA."""
        if self.kind == "texture2dgroup":
            return np.array([member.split() for member in self.members], np.float32)
        if self.kind == "multiproperties":
            layers = len(self.attributes["pids"].split())
            return np.array([(member.split() + ["0"] * layers)[layers - 1 : layers] for member in self.members], int)
        return np.array([list(bytes.fromhex(f"{member.strip()[1:]}ff"[:8])) for member in self.members], np.uint8)


class Model:
    def __init__(self, content: bytes, warn: Callable[[str], None]) -> None:
        self.unit: float | None = None
        self.objects: dict[int, Object] = {}
        self.resources: dict[int, Resource] = {}
        self.build: list[Link] = []
        self._warn = warn
        self._object = Object({})
        self._resource = Resource("", {})
        self._namespaces: dict[str | None, str] = {}
        self._markers: list[tuple[Object, list[str]]] = []  # Cura's settings of that kind, each with its text
        self._parser = expat.ParserCreate("utf-8", namespace_separator=" ")
        self._parser.StartNamespaceDeclHandler = self._namespaces.__setitem__
        self._parser.StartElementHandler = self._start
        parse(self._parser, content)
        del self._parser  # its handlers refer back to this model
        for marked, text in self._markers:
            if "".join(text).strip().lower() in ("true", "1"):
                marked.unprinted.append(slice(None))
                marked.components.clear()

    def _start(self, name: str, attributes: Attributes) -> None:
        match name.rpartition(" ")[2]:
            case "triangle":
                self._add_triangle(attributes)
            case "vertex" if "/slice/" not in name:
                self._object.coordinates.extend([float(attributes[axis]) for axis in "xyz"])
            case "object":
                _check_resolution(attributes)
                self._object = self.objects[int(attributes["id"])] = Object(attributes)
            case "component":
                self._object.components.append(_link(attributes))
            case "build":
                self._object = Object({})
            case "item" if attributes.get("printable") not in ("0", "false"):
                self.build.append(_link(attributes))
            case "metadata" | "setting":
                if attributes.get("name", attributes.get("key", "")).removeprefix("cura:") in CURA_MARKERS:
                    self._note_marker()
            case "basematerials" | "colorgroup" | "texture2d" | "texture2dgroup" | "multiproperties" as kind:
                self._resource = self.resources[int(attributes["id"])] = Resource(kind, attributes)
            case "base" | "color" | "multi" as kind:
                key = {"base": "displaycolor", "color": "color", "multi": "pindices"}[kind]
                self._resource.members.append(attributes.get(key, "#b3b3b3"))
            case "tex2coord":
                self._resource.members.append(f"{attributes['u']} {attributes['v']}")
            case "model":
                self.unit = UNITS.get(attributes.get("unit", "millimeter").strip().lower())
                for prefix in attributes.get("requiredextensions", "").split():
                    if not READ_EXTENSIONS.search(namespace := self._namespaces.get(prefix, prefix)):
                        raise _needs_extension(namespace)
            case kind if kind in LEFT_OUT:
                self._warn(LEFT_OUT[kind])

    def _add_triangle(self, attributes: Attributes) -> None:
        own = self._object.attributes
        triangles = self._object.triangles
        triangles.extend((int(attributes["v1"]), int(attributes["v2"]), int(attributes["v3"])))
        first = attributes.get("p1", own.get("pindex", 0))
        group = attributes.get("pid", own.get("pid", -1))
        triangles.extend(map(int, (group, first, attributes.get("p2", first), attributes.get("p3", first))))
        if len(attributes) > 3 and any(name in attributes for name in SLICER_PAINT):
            self._warn("the colours that a slicer painted on it are left out")

    def _note_marker(self) -> None:
        """Text is listened to only within such an element, since there is some after every vertex."""
        text: list[str] = []
        self._markers.append((self._object, text))
        self._parser.CharacterDataHandler = text.append
        self._parser.EndElementHandler = self._stop_listening

    def _stop_listening(self, name: str) -> None:
        self._parser.CharacterDataHandler = self._parser.EndElementHandler = None


def _check_resolution(attributes: Attributes) -> None:
    for name, value in attributes.items():
        namespace, _, key = name.rpartition(" ")
        if key in RESOLUTIONS and value != "fullres":
            raise _needs_extension(namespace, "its mesh is a placeholder, and its true shape")


def _needs_extension(namespace: str, subject: str = "it") -> CapsIEError:
    return CapsIEError(f"{subject} needs the extension {namespace}, which is not read. Export it as a plain mesh.")


def _link(attributes: Attributes) -> Link:
    matrix = np.eye(4)
    if attributes.get("transform", "").strip():
        matrix[:3] = np.array(attributes["transform"].split(), float).reshape(4, 3).T
    path = next((value for name, value in attributes.items() if name.endswith(" path")), None)
    return Link(path, int(attributes["objectid"]), matrix)
