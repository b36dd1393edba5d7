"""The visual scene of a DAE file."""

from functools import partial
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
from scipy.spatial.transform import Rotation

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh.assets import Assets
from capsie_hub.mesh.formats.collada.document import Document, numbers
from capsie_hub.mesh.formats.collada.geometry import primitives, read_primitive
from capsie_hub.mesh.formats.collada.materials import read_material
from capsie_hub.mesh.formats.common.assembly import placements, rescaling
from capsie_hub.mesh.limits import check_faces
from capsie_hub.mesh.parts import NO_MATERIAL, Part

INSTANCES = ("instance_geometry", "instance_controller")
UP_AXES = {"X_UP": "x", "Z_UP": "z"}


class Node(NamedTuple):
    element: Element
    unit: float | None  # one element may be used where different units hold


def read_dae(content: bytes, assets: Assets) -> list[Part]:
    document = Document(content, assets)
    assets.up_axis = UP_AXES.get(document.root.findtext("asset/up_axis", "").strip())
    own_axes = [each for tag in ("node", "geometry") for each in document.root.iterfind(f".//{tag}/asset/up_axis")]
    if any(UP_AXES.get((each.text or "").strip()) != assets.up_axis for each in own_axes):
        assets.warn("some of its parts state an up axis of their own, and are not turned by it")
    chosen = document.root.find("scene/instance_visual_scene")
    scene = document.root.find(".//visual_scene") if chosen is None else document.get(chosen.get("url"), "visual_scene")
    if scene is None:  # a library of meshes
        scene = Element("visual_scene")
        scene.extend([Element("instance_geometry", url=each.get("id", "")) for each in document.root.iter("geometry")])

    parts = []
    count = 0
    assets.unit = document.unit(scene, document.unit(document.root, 1.0))
    places = placements(Node(scene, assets.unit), partial(_children, document), partial(_face_count, document))
    for (instance, unit), matrices in places.items():
        geometry, bind_shape = _geometry(document, instance)
        matrices = matrices @ bind_shape @ rescaling(document.unit(geometry, unit), unit)
        bindings = {each.get("symbol"): each for each in instance.iter("instance_material")}
        only = next(iter(bindings.values())) if len(bindings) == 1 else None  # it applies whatever its symbol
        for primitive in primitives(geometry):
            binding = bindings.get(primitive.get("material"), only)
            if binding is None and primitive.get("material"):
                assets.warn(f"the material {primitive.get('material')} is not bound, so a plain colour stands in")
            material = NO_MATERIAL if binding is None else read_material(document, binding)
            part = read_primitive(document, primitive, material)
            count += len(part.faces) * len(matrices)
            check_faces(count)
            parts.append(part.placed(matrices))
    return parts


def _children(document: Document, parent: Node) -> list[tuple[Node, np.ndarray]]:
    element, outer = parent
    children = [child for child in element if child.tag in ("node", *INSTANCES)]
    children += [document.get(child.get("url"), "node") for child in element.iterfind("instance_node")]
    nodes = [Node(child, document.unit(child, outer)) for child in children]
    return [(node, rescaling(node.unit, outer) @ _matrix(node.element)) for node in nodes]


def _face_count(document: Document, node: Node) -> int:
    """As the file declares it. A polygon counts as one here, and its triangles are counted once it is read."""
    if node.element.tag not in INSTANCES:
        return 0
    return sum(max(int(each.get("count", 1)), 1) for each in primitives(_geometry(document, node.element)[0]))


def _geometry(document: Document, instance: Element) -> tuple[Element, np.ndarray]:
    """The geometry behind any controllers, and the matrix that they apply to it."""
    matrix = np.eye(4)
    tags = ("geometry",) if instance.tag == "instance_geometry" else ("controller",)
    element = document.get(instance.get("url"), *tags)
    for _ in range(8):
        if element.tag == "geometry":
            if element.find("mesh") is None:
                document.assets.warn("its splines and boundary representations (brep) are left out")
            return element, matrix
        controller = next(each for each in element if each.tag in ("skin", "morph"))
        document.assets.warn(f"its {controller.tag} controller is not applied, so the mesh is in its bind pose")
        if (bind_shape := controller.find("bind_shape_matrix")) is not None:
            matrix = matrix @ numbers(bind_shape).reshape(4, 4)
        element = document.get(controller.get("source"), "geometry", "controller")
    raise CapsIEError("one of its controllers contains itself. Export it again.")


def _matrix(node: Element) -> np.ndarray:
    matrix = np.eye(4)
    for step in node:
        own = np.eye(4)
        match step.tag:
            case "matrix":
                own = numbers(step).reshape(4, 4)
            case "translate":
                own[:3, 3] = numbers(step)
            case "scale":
                own[:3, :3] = np.diag(numbers(step))
            case "rotate":
                axis, degrees = np.split(numbers(step), [3])
                turn = degrees * axis / max(float(np.linalg.norm(axis)), 1e-30)
                own[:3, :3] = Rotation.from_rotvec(turn, degrees=True).as_matrix()
            case "lookat" | "skew" if any(each.tag in (*INSTANCES, "instance_node") for each in node.iter()):
                raise CapsIEError(f"it places a mesh by <{step.tag}>, which is not read. Export it with matrices.")
        matrix = matrix @ own
    return matrix
