"""The default scene of a glTF file, at rest: nodes, instances, skins and morph targets, but no animation."""

from collections import defaultdict
from dataclasses import replace
from itertools import count

import numpy as np
from scipy.spatial.transform import Rotation

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh.assets import Assets
from capsie_hub.mesh.formats.gltf.document import Document, Json, extension
from capsie_hub.mesh.formats.gltf.materials import PICTURE_EXTENSIONS, apply_material, displayed
from capsie_hub.mesh.formats.gltf.primitives import DRACO, Primitive, face_count
from capsie_hub.mesh.limits import check_copies, check_faces
from capsie_hub.mesh.parts import Part, check_indices
from capsie_hub.mesh.triangle_mesh import GREY

TRS = ("translation", "rotation", "scale")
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
    if not any(holder.get("nodes") for holder in (document.json, *(document.json.get("scenes") or ()))):
        meshes = reversed(range(len(document.json.get("meshes", ()))))  # a library; the last root is visited first
        document.json |= {"nodes": [{"mesh": mesh, "weights": ()} for mesh in meshes], "scenes": []}
    nodes = document.json.get("nodes", [])
    children = {child for node in nodes for child in node.get("children", ())}
    roots = [index for index in range(len(nodes)) if index not in children]
    worlds = _world_matrices(document, roots, hidden_too=True)  # a skin's joints need not be in the scene
    if document.json.get("scenes"):
        roots = document.get("scenes", document.json.get("scene", 0)).get("nodes", [])
    shown = [index for index in _world_matrices(document, roots, hidden_too=False) if "mesh" in nodes[index]]
    faces = copies = 0
    for node in (nodes[index] for index in shown):
        repeats = max(map(document.count, extension(node, INSTANCING).get("attributes", {}).values()), default=1)
        copies += repeats
        faces += repeats * sum(
            face_count(document, item) for item in document.get("meshes", node["mesh"])["primitives"]
        )
    check_faces(faces)
    check_copies(copies)

    # Nodes that show the same shape are read once.
    places: dict[tuple[int, int | None, tuple[float, ...]], list[np.ndarray]] = defaultdict(list)
    for index in shown:
        node = nodes[index]
        weights = node.get("weights", document.get("meshes", node["mesh"]).get("weights", ()))
        places[node["mesh"], node.get("skin"), tuple(weights)].append(worlds[index] @ _instances(document, node))

    parts = []
    for (mesh, skin, weights), matrices in places.items():
        for item in document.get("meshes", mesh)["primitives"]:
            if not face_count(document, item):
                continue
            primitive = Primitive(document, item, weights)
            part = _part(primitive)
            if skin is not None and "JOINTS_0" in item["attributes"]:  # the joints alone place a skinned mesh
                parts.append(_skinned(part, primitive, _joint_matrices(document, skin, worlds)))
            else:
                parts.append(part.placed(np.concatenate(matrices)))
    return parts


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
            trs = {name: np.array([node[name]], float) for name in TRS if name in node}
            worlds[index] = parent @ (np.reshape(node["matrix"], (4, 4)).T if "matrix" in node else _matrices(trs)[0])
            waiting += [(child, worlds[index]) for child in node.get("children", ())]
    return worlds


def _instances(document: Document, node: Json) -> np.ndarray:
    attributes = extension(node, INSTANCING).get("attributes", {})
    return _matrices({name: document.floats(attributes[name.upper()]) for name in TRS if name.upper() in attributes})


def _matrices(trs: dict[str, np.ndarray]) -> np.ndarray:
    """(N, 4, 4) from N translations, rotations and scales, any of which may be left out."""
    matrices = np.tile(np.eye(4), (max(map(len, trs.values()), default=1), 1, 1))
    if "rotation" in trs and trs["rotation"].any():
        matrices[:, :3, :3] = Rotation.from_quat(trs["rotation"]).as_matrix()
    if "scale" in trs:
        matrices[:, :3, :3] *= trs["scale"][:, None]
    matrices[:, :3, 3] = trs.get("translation", 0.0)
    return matrices


def _part(primitive: Primitive) -> Part:
    vertices = primitive.attribute("POSITION")
    assert vertices is not None
    has_material = "material" in primitive.json
    colours = np.ones(3) if has_material else GREY
    if (painted := primitive.attribute("COLOR_0")) is not None:
        colours = displayed(painted[:, :3] / (255 if painted.max() >= 2 else 1))
    part = Part(vertices, primitive.faces, colours)
    return apply_material(part, primitive) if has_material else part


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
        joints = primitive.attribute(f"JOINTS_{number}")
        weights = primitive.attribute(f"WEIGHTS_{number}")
        if joints is None or weights is None:
            break
        weights = np.nan_to_num(weights)  # exporters divide by a sum of zero
        joints = np.where(weights > 0, joints, 0).astype(np.int64)
        check_indices(joints, len(matrices), "joints")
        for joint, weight in zip(joints.T, weights.T, strict=True):
            moved += weight[:, None] * np.einsum("vij,vj->vi", matrices[joint], points)
    is_unweighted = moved[:, 3] <= 0
    moved[is_unweighted] = points[is_unweighted] @ matrices[0].T
    is_mirrored = np.linalg.det(matrices[:, :3, :3]).max() < 0
    return replace(part, vertices=moved[:, :3] / moved[:, 3:], faces=part.faces[:, ::-1] if is_mirrored else part.faces)
