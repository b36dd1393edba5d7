"""The default scene of a glTF file, at rest: nodes, instances, skins and morph targets, but no animation."""

from collections import defaultdict
from dataclasses import replace
from itertools import count

import numpy as np
from scipy.spatial.transform import Rotation

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh.assets import Assets
from capsie_hub.mesh.formats.gltf.document import Document, Json, extension
from capsie_hub.mesh.formats.gltf.materials import PICTURE_EXTENSIONS, Materials, displayed
from capsie_hub.mesh.formats.gltf.primitives import DRACO, Primitive, face_count
from capsie_hub.mesh.limits import check_copies, check_faces
from capsie_hub.mesh.parts import Part, check_indices
from capsie_hub.mesh.triangle_mesh import GREY

MOVES = ("translation", "rotation", "scale")
INSTANCING = "EXT_mesh_gpu_instancing"
# The extensions that a file may require. The harmless families concern lighting, or are dealt with where they occur.
READ = (DRACO, INSTANCING, "KHR_mesh_quantization", "KHR_node_visibility", *PICTURE_EXTENSIONS)
HARMLESS = ("KHR_materials_", "KHR_texture_", "KHR_lights_", "EXT_lights_", "KHR_animation_", "KHR_xmp")


def read_gltf(content: bytes, assets: Assets) -> list[Part]:
    document = Document(content, assets)
    assets.unit = 1.0
    for name in document.json.get("extensionsRequired", ()):
        if name not in READ and not name.startswith(HARMLESS):
            raise CapsIEError(f"it needs the extension {name}, which is not read. Export it without that.")
    nodes = document.json.get("nodes", [])
    worlds = _world_matrices(document, _roots(document), hidden_too=True)
    shown = [index for index in _shown_nodes(document) if "mesh" in nodes[index]]
    check_faces(sum(_face_count(document, nodes[index]) for index in shown))
    check_copies(sum(_copy_count(document, nodes[index]) for index in shown))

    # Nodes that show the same shape are read once.
    places: dict[tuple[int, int | None, tuple[float, ...]], list[np.ndarray]] = defaultdict(list)
    for index in shown:
        node = nodes[index]
        weights = node.get("weights", document.get("meshes", node["mesh"]).get("weights", ()))
        places[node["mesh"], node.get("skin"), tuple(weights)].append(worlds[index] @ _instances(document, node))
    if not nodes:  # a library of meshes
        meshes = range(len(document.json.get("meshes", ())))
        check_faces(sum(_face_count(document, {"mesh": mesh}) for mesh in meshes))
        places = {(mesh, None, ()): [np.eye(4)[None]] for mesh in meshes}

    materials = Materials(document)
    parts = []
    for (mesh, skin, weights), matrices in places.items():
        for item in document.get("meshes", mesh)["primitives"]:
            if not face_count(document, item):
                continue
            primitive = Primitive(document, item)
            part = _part(primitive, materials, list(weights))
            if skin is not None and "JOINTS_0" in item["attributes"]:  # the joints alone place a skinned mesh
                parts.append(_skinned(part, primitive, _joint_matrices(document, skin, worlds)))
            else:
                parts.append(part.placed(np.concatenate(matrices)))
    return parts


def _face_count(document: Document, node: Json) -> int:
    primitives = document.get("meshes", node["mesh"])["primitives"]
    return _copy_count(document, node) * sum(face_count(document, primitive) for primitive in primitives)


def _copy_count(document: Document, node: Json) -> int:
    return max(map(document.count, extension(node, INSTANCING).get("attributes", {}).values()), default=1)


def _roots(document: Document) -> list[int]:
    nodes = document.json.get("nodes", [])
    children = {child for node in nodes for child in node.get("children", ())}
    return [index for index in range(len(nodes)) if index not in children]


def _world_matrices(document: Document, roots: list[int], *, hidden_too: bool) -> dict[int, np.ndarray]:
    """Of each node at or below the roots."""
    worlds = {}
    waiting = [(root, np.eye(4)) for root in dict.fromkeys(roots)]
    while waiting:
        index, parent = waiting.pop()
        if index in worlds:
            raise CapsIEError(f"its node {index} has two parents, or is its own ancestor. Export it again.")
        node = document.get("nodes", index)
        if hidden_too or extension(node, "KHR_node_visibility").get("visible", True):
            moves = {name: np.array([node[name]], float) for name in MOVES if name in node}
            worlds[index] = parent @ (np.reshape(node["matrix"], (4, 4)).T if "matrix" in node else _matrices(moves)[0])
            waiting += [(child, worlds[index]) for child in node.get("children", ())]
    return worlds


def _shown_nodes(document: Document) -> list[int]:
    has_scenes = bool(document.json.get("scenes"))
    roots = document.get("scenes", document.json.get("scene", 0)).get("nodes", []) if has_scenes else _roots(document)
    return list(_world_matrices(document, roots, hidden_too=False))


def _instances(document: Document, node: Json) -> np.ndarray:
    attributes = extension(node, INSTANCING).get("attributes", {})
    return _matrices({name: document.floats(attributes[name.upper()]) for name in MOVES if name.upper() in attributes})


def _matrices(moves: dict[str, np.ndarray]) -> np.ndarray:
    """(N, 4, 4) from N translations, rotations and scales, any of which may be left out."""
    matrices = np.tile(np.eye(4), (max(map(len, moves.values()), default=1), 1, 1))
    if "rotation" in moves and moves["rotation"].any():
        matrices[:, :3, :3] = Rotation.from_quat(moves["rotation"]).as_matrix()
    if "scale" in moves:
        matrices[:, :3, :3] *= moves["scale"][:, None]
    matrices[:, :3, 3] = moves.get("translation", 0.0)
    return matrices


def _part(primitive: Primitive, materials: Materials, weights: list[float]) -> Part:
    vertices = primitive.attribute("POSITION", weights)
    assert vertices is not None
    painted = primitive.attribute("COLOR_0", weights)
    if painted is not None:
        painted = displayed(painted[:, :3] / (255 if painted.max() >= 2 else 1))
    if "material" not in primitive.json:
        return Part(vertices, primitive.faces, GREY if painted is None else painted)
    material = materials.get(primitive.json["material"])
    if material.is_cut_away:
        return Part(vertices, primitive.faces[:0])
    colours = material.colour if painted is None else material.colour * painted
    part = Part(vertices, primitive.faces, colours, material.opacity, is_tinted=True)
    if material.mapping is None:
        return part
    uv = primitive.attribute(f"TEXCOORD_{material.mapping.uv_set}", weights)
    if uv is None:
        primitive.document.assets.warn("a textured part has no texture coordinates, so a plain colour stands in")
        return part
    return replace(part, uv=material.mapping.apply(uv), texture=material.mapping.texture)


def _joint_matrices(document: Document, index: int, worlds: dict[int, np.ndarray]) -> np.ndarray:
    skin = document.get("skins", index)
    matrices = np.stack([worlds[joint] for joint in skin["joints"]])
    if "inverseBindMatrices" not in skin:
        return matrices
    return matrices @ document.floats(skin["inverseBindMatrices"]).reshape(-1, 4, 4).transpose(0, 2, 1)[: len(matrices)]


def _skinned(part: Part, primitive: Primitive, matrices: np.ndarray) -> Part:
    points = np.column_stack([part.vertices, np.ones(len(part.vertices))])
    moved = np.zeros_like(points)  # the last column sums the weights
    for number in count():
        joints = primitive.attribute(f"JOINTS_{number}", [])
        weights = primitive.attribute(f"WEIGHTS_{number}", [])
        if joints is None or weights is None:
            break
        weights = np.nan_to_num(weights)  # exporters divide by a sum of zero
        joints = np.where(weights > 0, joints, 0).astype(np.int64)
        check_indices(joints, len(matrices), "joints")
        for joint, weight in zip(joints.T, weights.T, strict=True):
            moved += weight[:, None] * np.einsum("vij,vj->vi", matrices[joint], points)
    is_loose = moved[:, 3] <= 0
    moved[is_loose] = points[is_loose] @ matrices[0].T
    is_mirrored = np.linalg.det(matrices[:, :3, :3]).max() < 0
    return replace(part, vertices=moved[:, :3] / moved[:, 3:], faces=part.faces[:, ::-1] if is_mirrored else part.faces)
