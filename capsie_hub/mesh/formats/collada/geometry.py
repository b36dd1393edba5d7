"""The primitives of a COLLADA mesh."""

from dataclasses import replace
from xml.etree.ElementTree import Element

import numpy as np

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh.formats.collada.document import Document, numbers
from capsie_hub.mesh.formats.common.polygons import ears, split_runs, triangulate
from capsie_hub.mesh.formats.common.text import word_starts
from capsie_hub.mesh.limits import check_faces
from capsie_hub.mesh.parts import NO_MATERIAL, Material, Part, check_indices, from_corners, unit_range

PRIMITIVES = ("triangles", "polylist", "polygons", "tristrips", "trifans")


def primitives(geometry: Element) -> list[Element]:
    """Those that hold indices or should. Their attribute `count` may be wrong."""
    found = [each for each in geometry.findall("mesh/*") if each.tag in PRIMITIVES and len(each)]
    return [each for each in found if each.get("count") != "0" or any(map(str.strip, each.itertext()))]


def read_primitive(document: Document, primitive: Element, material: Material) -> Part:
    inputs = _inputs(document, primitive)
    width = 1 + max(int(each.get("offset", 0)) for each in primitive.iterfind("input"))

    def inputs_of(semantic: str) -> list[Element]:
        return [each for each in inputs if each.get("semantic") == semantic]

    position = inputs_of("POSITION")[0]
    vertices = document.source(position.get("source"))[:, :3]
    corners = _triangles(primitive, width, vertices, inputs[position])  # (F, 3, width)
    if _held_count(primitive, len(corners)) < int(primitive.get("count", 0)):
        document.assets.warn(f"its <{primitive.tag}> holds fewer than it declares, so faces may be missing")

    def at_corners(chosen: Element) -> np.ndarray:
        table = document.source(chosen.get("source"))
        check_indices(corners[..., inputs[chosen]], len(table), "colours or texture coordinates")
        return table[corners[..., inputs[chosen]]]

    colours = material.colour
    for each in inputs_of("COLOR")[:1]:
        painted = unit_range(at_corners(each)[..., :3])
        if material is NO_MATERIAL or (painted < 1).any():  # exporters write white for unpainted vertices
            colours = painted
    faces = corners[..., inputs[position]]
    uv_sets = inputs_of("TEXCOORD")
    uv = None
    if material.texture is not None and uv_sets:
        uv_set = next((each for each in uv_sets if each.get("set") == material.uv_set), uv_sets[0])
        uv = at_corners(uv_set)[..., :2] * material.scale + material.offset
    elif material.texture is not None:
        document.assets.warn("a textured part has no texture coordinates, so a plain colour stands in")
    return replace(from_corners(vertices, faces, colours, uv, material.texture), opacity=material.opacity)


def _held_count(primitive: Element, triangles: int) -> int:
    """Of what the attribute `count` counts: triangles, polygons, strips or fans."""
    if primitive.tag == "polylist":
        return len(word_starts(primitive.findtext("vcount", "").encode()))
    return triangles if primitive.tag == "triangles" else sum(each.tag in ("p", "ph") for each in primitive)


def _inputs(document: Document, primitive: Element) -> dict[Element, int]:
    """Each input with its offset. VERTEX stands for the inputs of a vertices element, which share its index."""
    offsets: dict[Element, int] = {}
    for shared in primitive.iterfind("input"):
        is_vertex = shared.get("semantic") == "VERTEX"
        for each in document.get(shared.get("source"), "vertices").iterfind("input") if is_vertex else [shared]:
            offsets.setdefault(each, int(shared.get("offset", 0)))
    return offsets


def _triangles(primitive: Element, width: int, vertices: np.ndarray, column: int) -> np.ndarray:
    """The indices of all inputs at each corner. Those in `column` are into `vertices`."""

    def rows(elements: list[Element]) -> tuple[np.ndarray, np.ndarray]:
        lists = [numbers(each, np.int64) for each in elements]
        sizes = np.array([len(each) // width for each in lists], np.int64)
        return np.concatenate([np.zeros(0, np.int64), *lists]).reshape(-1, width), sizes

    corners, sizes = rows(primitive.findall("p"))
    if primitive.tag == "triangles":
        check_faces(len(corners) // 3)
        return corners.reshape(-1, 3, width)
    if primitive.tag in ("tristrips", "trifans"):
        return corners[split_runs(sizes, as_strips=primitive.tag == "tristrips")]
    if primitive.tag == "polylist":
        sizes = numbers(primitive.find("vcount"), np.int64)
        if sizes.sum() != len(corners):
            raise CapsIEError("the sizes of its polygons do not add up to their corners. Export it again.")
    pieces = [corners[triangulate(vertices, corners[:, column], sizes)[0]]]
    for holed in primitive.iterfind("ph"):
        corners, sizes = rows(list(holed))
        check_indices(corners[:, column], len(vertices))
        pieces.append(corners[ears(vertices[corners[:, column]], np.cumsum(sizes))])
    return np.concatenate(pieces)
