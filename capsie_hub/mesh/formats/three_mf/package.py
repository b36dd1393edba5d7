"""The build of a 3MF file: its objects, placed and coloured."""

import io
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from urllib.parse import unquote

import numpy as np

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh.assets import Assets
from capsie_hub.mesh.drawing.texture import CLAMP, MIRROR, REPEAT
from capsie_hub.mesh.formats.common.archive import ZIP_ERRORS, read_member
from capsie_hub.mesh.formats.common.assembly import placements, rescaling
from capsie_hub.mesh.formats.common.markup import read_tree
from capsie_hub.mesh.formats.three_mf.model import Model, Object, Resource
from capsie_hub.mesh.formats.three_mf.slicers import keep_printed_volumes
from capsie_hub.mesh.limits import check_bytes, check_faces, check_members
from capsie_hub.mesh.parts import Part, check_indices, from_corners, groups
from capsie_hub.mesh.pictures import Texture

WRAPS = {"wrap": REPEAT, "mirror": MIRROR, "clamp": CLAMP, "none": CLAMP}
BUILD = -1

Key = tuple[str, int]  # a model part, and an object in it or BUILD


def read_3mf(content: bytes, assets: Assets) -> list[Part]:
    check_members(io.BytesIO(content))
    try:
        archive = zipfile.ZipFile(io.BytesIO(content))
    except ZIP_ERRORS as error:
        raise CapsIEError("it is truncated or is not a readable 3MF file, which is a zip. Export it again.") from error
    package = _Package(archive, assets)
    root = package.root()
    assets.unit = package.model(root).unit
    keep_printed_volumes(package.model(root), package.read, assets)
    places = placements((root, BUILD), package.children, package.face_count)
    if not places and any(each.triangles or each.components for each in package.model(root).objects.values()):
        raise CapsIEError("it holds no faces that are printed. Put the part on the build plate, and make it printable.")
    return [part.placed(matrices) for key, matrices in places.items() for part in package.parts(key)]


class _Package:
    def __init__(self, archive: zipfile.ZipFile, assets: Assets) -> None:
        self.archive = archive
        self.assets = assets
        self.members = {_normal(member.filename): member for member in archive.infolist()}
        self.models: dict[str, Model] = {}
        self.bytes_read = 0
        self.faces_read = 0

    def root(self) -> str:
        for relationship in read_tree(self.read("_rels/.rels") or b"<Relationships/>").iter("Relationship"):
            if relationship.get("Type", "").endswith("/3dmodel"):
                return _normal(relationship.attrib["Target"])
        return "3d/3dmodel.model"

    def children(self, key: Key) -> list[tuple[Key, np.ndarray]]:
        path, number = key
        children = []
        for link in self.model(path).build if number == BUILD else self._object(key).components:
            other = _normal(link.path) if link.path else path
            to_parent_unit = rescaling(self.model(other).unit, self.model(path).unit)
            children.append(((other, link.object), link.matrix @ to_parent_unit))
        return children

    def face_count(self, key: Key) -> int:
        return 0 if key[1] == BUILD else len(self._object(key).printed_triangles())

    def parts(self, key: Key) -> Iterator[Part]:
        own = self._object(key)
        vertices = np.array(own.coordinates).reshape(-1, 3)
        triangles = own.printed_triangles()
        for group, members in groups(triangles[:, 3]):
            yield from self._painted(key[0], vertices, triangles[members, :3], group, triangles[members, 4:])

    def _painted(
        self, path: str, vertices: np.ndarray, faces: np.ndarray, group: int, indices: np.ndarray
    ) -> Iterator[Part]:
        """`indices` gives each corner's member of the group."""
        resources = self.model(path).resources
        resource = resources.get(group)
        if resource is not None and resource.kind == "multiproperties":
            self.assets.warn("of its layered materials (multiproperties) only the top layer is drawn")
            check_indices(indices, len(resource.members), "colours")
            indices = resource.table[indices, 0]
            group = int(resource.attributes["pids"].split()[-1])
            resource = resources.get(group)
        if resource is None:
            if group >= 0:
                self.assets.warn(f"its material {group} is a composite or is not defined, so grey stands in")
            yield from_corners(vertices, faces)
            return
        check_indices(indices, len(resource.members), "colours")
        values = resource.table[indices]
        if resource.kind == "texture2dgroup":
            texture = self._texture(resources[int(resource.attributes["texid"])])
            yield from_corners(vertices, faces, uv=values, texture=texture)
            return
        # Only a base material can be seen through. The alpha of a colour blends it with the layers below.
        alphas = values[:, 0, 3] if resource.kind == "basematerials" else np.full(len(faces), 255)
        for alpha, members in groups(alphas):
            yield replace(from_corners(vertices, faces[members], values[members, :, :3] / 255), opacity=alpha / 255)

    def _texture(self, resource: Resource) -> Texture | None:
        name = resource.attributes["path"]
        if (picture := self.assets.read_picture(name, "", lambda: self.read(_normal(name)))) is None:
            return None
        along_u, along_v = (WRAPS[resource.attributes.get(f"tilestyle{axis}", "wrap")] for axis in "uv")
        return Texture(picture, (along_u, along_v), resource.attributes.get("filter") == "nearest", cutoff=0.0)

    def _object(self, key: Key) -> Object:
        if (found := self.model(key[0]).objects.get(key[1])) is None:
            raise CapsIEError(f"it names the object {key[1]}, which it does not have. Export it again.")
        return found

    def model(self, path: str) -> Model:
        if path not in self.models:
            if (content := self.read(path)) is None:
                raise CapsIEError(f"it lacks the model {path}. Export it again.")
            self.faces_read += content.count(b"v1=")
            check_faces(self.faces_read)
            self.models[path] = Model(content, self.assets.warn)
        return self.models[path]

    def read(self, path: str) -> bytes | None:
        if (member := self.members.get(path)) is None:
            return None
        self.bytes_read += member.file_size
        check_bytes("it, once unpacked,", self.bytes_read)
        return read_member(self.archive, member.filename)


def _normal(path: str) -> str:
    """Part names are URIs, and ignore case."""
    return unquote(path).replace("\\", "/").lstrip("/").lower()
