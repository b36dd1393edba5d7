"""One XML model part of a 3MF file. It has an element for every vertex and triangle, so it is read as a stream."""

from array import array
from dataclasses import dataclass, field
from xml.parsers import expat

import numpy as np

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh.formats.common.xml_errors import explain

Attributes = dict[str, str]

UNITS = {"micron": 1e-6, "millimeter": 1e-3, "centimeter": 0.01, "inch": 0.0254, "foot": 0.3048, "meter": 1.0}
READ_EXTENSIONS = ("/core/", "/material/", "/production/", "/trianglesets/", "/slice/")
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


@dataclass
class Resource:
    """A texture, or a group of colours, texture coordinates or layers."""

    kind: str
    attributes: Attributes
    members: list[str] = field(default_factory=list)


class Model:
    def __init__(self, content: bytes) -> None:
        self.unit: float | None = None
        self.objects: dict[int, Object] = {}
        self.resources: dict[int, Resource] = {}
        self.build: list[Link] = []
        self.problems: set[str] = set()
        self._object = Object({})
        self._resource = Resource("", {})
        self._namespaces: dict[str | None, str] = {}
        parser = expat.ParserCreate(namespace_separator=" ")
        parser.StartNamespaceDeclHandler = self._namespaces.__setitem__
        parser.StartElementHandler = self._start
        try:
            parser.Parse(content, True)
        except expat.ExpatError as error:
            raise explain(error) from error

    def _start(self, name: str, attributes: Attributes) -> None:
        match name.rpartition(" ")[2]:
            case "triangle":
                self._add_triangle(attributes)
            case "vertex" if "/slice/" not in name:
                self._object.coordinates.extend([float(attributes[axis]) for axis in "xyz"])
            case "object":
                self._object = self.objects[int(attributes["id"])] = Object(attributes)
            case "component":
                self._object.components.append(_link(attributes))
            case "item":
                self.build.append(_link(attributes))
            case "basematerials" | "colorgroup" | "texture2d" | "texture2dgroup" | "multiproperties" as kind:
                self._resource = self.resources[int(attributes["id"])] = Resource(kind, attributes)
            case "base" | "color" | "multi" as kind:
                key = {"base": "displaycolor", "color": "color", "multi": "pindices"}[kind]
                self._resource.members.append(attributes.get(key, "#b3b3b3"))
            case "tex2coord":
                self._resource.members.append(f"{attributes['u']} {attributes['v']}")
            case "model":
                self.unit = UNITS.get(attributes.get("unit", "millimeter").strip().lower())
                self._check_extensions(attributes.get("requiredextensions", "").split())
            case kind if kind in LEFT_OUT:
                self.problems.add(LEFT_OUT[kind])

    def _add_triangle(self, attributes: Attributes) -> None:
        own = self._object.attributes
        triangles = self._object.triangles
        triangles.extend((int(attributes["v1"]), int(attributes["v2"]), int(attributes["v3"])))
        first = attributes.get("p1", own.get("pindex", 0))
        group = attributes.get("pid", own.get("pid", -1))
        triangles.extend(map(int, (group, first, attributes.get("p2", first), attributes.get("p3", first))))
        if len(attributes) > 3 and any(name in attributes for name in SLICER_PAINT):
            self.problems.add("the colours that a slicer painted on it are left out")

    def _check_extensions(self, prefixes: list[str]) -> None:
        for namespace in (self._namespaces.get(prefix, prefix) for prefix in prefixes):
            if not any(extension in namespace for extension in READ_EXTENSIONS):
                raise CapsIEError(f"it needs the extension {namespace}, which is not read. Export it as a plain mesh.")


def _link(attributes: Attributes) -> Link:
    matrix = np.eye(4)
    if attributes.get("transform", "").strip():
        matrix[:3] = np.array(attributes["transform"].split(), float).reshape(4, 3).T
    path = next((value for name, value in attributes.items() if name.endswith(" path")), None)
    return Link(path, int(attributes["objectid"]), matrix)
