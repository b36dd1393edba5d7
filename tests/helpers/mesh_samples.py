"""Small meshes, and ways to look at them."""

import base64
import io
import json
import warnings

import numpy as np
import pytest
from PIL import Image

from capsie_hub import CapsIEError
from capsie_hub.mesh import load_mesh, render
from helpers.paths import FIXTURES

SAMPLES = FIXTURES / "meshes"
RED, GREEN, BLUE, YELLOW = QUADRANTS = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0)]
ORANGE, MAGENTA, GREY, NOTHING = (255, 128, 0), (255, 0, 255), (178, 178, 178), (0, 0, 0)
CORNERS = [(-1, -1, 0), (1, -1, 0), (1, 1, 0), (-1, 1, 0)]
UV = [(0, 0), (1, 0), (1, 1), (0, 1)]
U_SHAPE = [(0, 0, 0), (3, 0, 0), (3, 3, 0), (2, 3, 0), (2, 1, 0), (1, 1, 0), (1, 3, 0), (0, 3, 0)]  # of area 7


def png(pixels=(QUADRANTS[:2], QUADRANTS[2:]), repeat=16):
    file = io.BytesIO()
    Image.fromarray(np.array(pixels, np.uint8).repeat(repeat, 0).repeat(repeat, 1)).save(file, "png")
    return file.getvalue()


def lines(rows, keyword=""):
    return "".join(f"{keyword}{' '.join(map(str, row))}\n" for row in rows)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def load(path, content=None):
    """Fails on any warning."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return load_mesh(path if content is None else write(path, content))


def refusal(path, content=None):
    with pytest.raises(CapsIEError) as error:
        load(path, content)
    assert path.name in str(error.value)
    return str(error.value).partition(path.name)[2]


def normals(mesh):
    corners = mesh.vertices[mesh.faces]
    return np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0]) / 2


def area(mesh):
    return pytest.approx(np.linalg.norm(normals(mesh), axis=1).sum(), rel=1e-4)


def grid(mesh, columns=2, rows=2, *, behind=False):
    """The colours at the centres of a grid over the bounding box, seen from +Z (or -Z), in reading order."""
    size = np.ptp(mesh.vertices, axis=0)
    distance = 100 * size.max()
    pose = np.diag([-1.0, -1, 1, 1] if behind else [1.0, -1, -1, 1])
    pose[:3, 3] = (0, 0, distance) - pose[:3, :3] @ mesh.bounds.mean(axis=0)
    width, height = 21 * columns, 21 * rows
    intrinsics = [[distance * width / size[0], 0, width / 2 - 0.5], [0, distance * height / size[1], height / 2 - 0.5]]
    image = render(mesh, pose, [*intrinsics, [0, 0, 1]], (width, height), shaded=False).image
    return image[10::21, 10::21].reshape(-1, 3)


def assert_shows(mesh, colours, columns=2, rows=2, **options):
    seen = grid(mesh, columns, rows, **options)
    np.testing.assert_allclose(seen, np.broadcast_to(colours, seen.shape), atol=3)


class Gltf:
    """Builds a .gltf file, which starts as one square."""

    def __init__(self):
        self.json = {"asset": {"version": "2.0"}, "accessors": [], "bufferViews": [], "buffers": []}
        self.attributes = {"POSITION": self.accessor(CORNERS)}
        self.primitive = {"attributes": self.attributes, "indices": self.accessor([[0], [1], [2], [0], [2], [3]], "u1")}
        self.node = {"mesh": 0}
        self.json |= {"meshes": [{"primitives": [self.primitive]}], "nodes": [self.node], "scenes": [{"nodes": [0]}]}

    def add(self, kind, item):
        self.json.setdefault(kind, []).append(item)
        return len(self.json[kind]) - 1

    def view(self, content, **fields):
        uri = "data:application/octet-stream;base64," + base64.b64encode(content).decode()
        buffer = self.add("buffers", {"uri": uri, "byteLength": len(content)})
        return self.add("bufferViews", {"buffer": buffer, "byteLength": len(content), **fields})

    def accessor(self, rows, dtype="f4", **fields):
        rows = np.array(rows, dtype)
        component = {"i1": 5120, "u1": 5121, "i2": 5122, "u2": 5123, "f4": 5126}[dtype]
        kind = {1: "SCALAR", 16: "MAT4"}.get(rows.shape[1], f"VEC{rows.shape[1]}")
        described = {"bufferView": self.view(rows.tobytes()), "componentType": component, "type": kind}
        return self.add("accessors", {**described, "count": len(rows), **fields})

    def texture(self, picture=None, **sampler):
        self.attributes.setdefault("TEXCOORD_0", self.accessor([(u, 1 - v) for u, v in UV]))
        image = self.add("images", {"bufferView": self.view(picture or png()), "mimeType": "image/png"})
        return {"index": self.add("textures", {"source": image, "sampler": self.add("samplers", sampler)})}

    def material(self, base=None, factor=(1, 1, 1, 1), **fields):
        metallic = {"baseColorFactor": factor} | ({"baseColorTexture": base} if base else {})
        self.primitive["material"] = self.add("materials", {"pbrMetallicRoughness": metallic, **fields})

    def save(self, folder):
        return write(folder / "sample.gltf", json.dumps(self.json))


WEDGE = np.array([(0, 0, 0), (1, 0, 0), (0, 2, 0), (0, 0, 4)])


def wedge(path, vertices=WEDGE):
    return write(path, lines(vertices, "v ") + "f 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n").parent


def source(name, rows, params):
    array = f'<float_array id="{name}-array">{lines(rows)}</float_array>'
    names = "".join(f'<param name="{param}"/>' for param in params)
    accessor = f'<accessor source="#{name}-array" stride="{len(params)}">{names}</accessor>'
    return f'<source id="{name}">{array}<technique_common>{accessor}</technique_common></source>'


VERTEX = '<input semantic="VERTEX" source="#vertices" offset="0"/>'


QUAD = f'<polylist count="1" material="m">{VERTEX}<vcount>4</vcount><p>0 1 2 3</p></polylist>'


BINDING = (
    '<instance_material symbol="m" target="#paint"><bind_vertex_input semantic="UV" input_set="1"/></instance_material>'
)


INSTANCE = f'<instance_geometry url="#shape"><bind_material>{BINDING}</bind_material></instance_geometry>'


def dae(primitive=QUAD, points=CORNERS, *, sources="", shader="", parameters="", node=INSTANCE, libraries=""):
    return f"""<?xml version="1.0"?><COLLADA xmlns="http://www.collada.org/2005/11/COLLADASchema">
    <asset><unit meter="0.01"/><up_axis>Z_UP</up_axis></asset>{libraries}
    <library_effects><effect id="effect"><profile_COMMON>{parameters}
      <technique><lambert>{shader}</lambert></technique></profile_COMMON></effect></library_effects>
    <library_materials><material id="paint"><instance_effect url="#effect"/></material></library_materials>
    <library_geometries><geometry id="shape"><mesh>{source("points", points, "XYZ")}{sources}
      <vertices id="vertices"><input semantic="POSITION" source="#points"/></vertices>{primitive}
    </mesh></geometry></library_geometries>
    <library_visual_scenes><visual_scene id="scene"><node>{node}</node></visual_scene></library_visual_scenes>
    <scene><instance_visual_scene url="#scene"/></scene></COLLADA>"""
