"""PLY, STL and OFF."""

import struct

import numpy as np
import pytest
import trimesh

from capsie_hub.mesh import load_mesh
from helpers.mesh_samples import (
    BLUE,
    CORNERS,
    GREY,
    MAGENTA,
    NOTHING,
    ORANGE,
    QUADRANTS,
    RED,
    SAMPLES,
    U_SHAPE,
    UV,
    YELLOW,
    Gltf,
    area,
    assert_shows,
    grid,
    lines,
    load,
    png,
    refusal,
    write,
)

CODES = {"uchar": "B", "ushort": "H", "int": "i", "uint32": "I", "float": "f", "float64": "d"}
XYZ = ["float x", "float y", "float z"]
INDICES = "list uchar int vertex_indices"
LAYOUTS = ["ascii", "binary_little_endian", "binary_big_endian"]
TRIANGLES = [CORNERS[:3], [CORNERS[0], *CORNERS[2:]]]


def ply(layout, comments=(), **elements):
    """Each element is its properties and its rows."""
    header = f"ply\nformat {layout} 1.0\n" + "".join(f"comment {comment}\n" for comment in comments)
    body = b""
    for name, (properties, rows) in elements.items():
        header += f"element {name} {len(rows)}\n" + "".join(f"property {each}\n" for each in properties)
        for row in rows:
            codes, values = "<" if "little" in layout else ">", []
            for words, value in zip(map(str.split, properties), row, strict=True):
                is_list = words[0] == "list"
                codes += CODES[words[1]] + CODES[words[2]] * len(value) if is_list else CODES[words[0]]
                values += [len(value), *value] if is_list else [value]
            body += lines([values]).encode() if layout == "ascii" else struct.pack(codes, *values)
    return f"{header}end_header\n".encode() + body


def text_stl(name):
    facets = "".join(
        f"facet normal 0 0 1\nouter loop\n{lines(each, 'vertex ')}endloop\nendfacet\n" for each in TRIANGLES
    )
    return f"solid {name}\n{facets}endsolid {name}\n"


def binary_stl(header=b"", attributes=(0, 0)):
    facets = [
        struct.pack("<12fH", 0, 0, 1, *np.ravel(each), spare) for each, spare in zip(TRIANGLES, attributes, strict=True)
    ]
    return header.ljust(80) + struct.pack("<I", 2) + b"".join(facets)


def test_samples():
    assert_shows(load(SAMPLES / "ply/colours-and-uv.ply"), ORANGE)
    assert_shows(load(SAMPLES / "ply/diffuse-colours.ply"), ORANGE)
    assert len(load(SAMPLES / "ply/mixed-binary.ply").faces) == 3
    np.testing.assert_allclose(grid(load(SAMPLES / "ply/two-texture-files.ply"))[[0, 3]], [MAGENTA, YELLOW], atol=3)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_mixed_faces_among_other_elements_and_stray_bytes(tmp_path, layout):
    faces = [(7, (8, 9, 10), *RED), (7, range(8), *BLUE), (7, (), *RED), (7, (8, 9), *RED)]
    content = ply(
        layout,
        camera=(["list int float view"], [((1, 2),), ((3,),)]),
        vertex=(["float64 x", "float y", "int z"], [*U_SHAPE, (4, 0, 0), (6, 0, 0), (6, 3, 0)]),
        face=(["ushort flags", "list uint32 ushort vertex_index", "uchar red", "uchar green", "uchar blue"], faces),
    )
    for stray in (b"", b"\n", b"\0\0\0", b"\r\nEnd of file\xff"):
        mesh = load(tmp_path / "a.ply", content + stray)
        assert area(mesh) == 7 + 3
    np.testing.assert_array_equal(grid(mesh, 6, 3)[[0, 1, 17]], [BLUE, NOTHING, RED])
    assert area(load(tmp_path / "a.ply", content.replace(b"\n", b"\r\n", 14))) == 7 + 3


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize(
    ("kind", "names", "values"),
    [
        ("uchar", "r g b", ORANGE),
        ("uchar", "Blue Green Red alpha", (0, 128, 255, 0)),
        ("ushort", "red green blue", (65535, 32896, 0)),
        ("float", "red green blue", (1, 0.5, 0)),
        ("float", "diffuse_red diffuse_green diffuse_blue", ORANGE),
        ("uint32", "rgba", (0xFFFF8000,)),
    ],
)
def test_colour_names_and_ranges(tmp_path, layout, kind, names, values):
    vertex = XYZ + [f"{kind} {name}" for name in names.split()], [(*corner, *values) for corner in CORNERS]
    assert_shows(load(tmp_path / "a.ply", ply(layout, vertex=vertex, face=([INDICES], [(range(4),)]))), ORANGE)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_textures_and_strips(tmp_path, layout):
    write(tmp_path / "my scan.png", png())
    vertex = [*XYZ, "float texture_u", "float texture_v"], np.hstack([CORNERS, UV])
    strips = ["list int int vertex_indices"], [((0, 1, 3, 2, -1),)]
    wedges = [INDICES, "list uchar float texcoord"], [(range(4), np.ravel(UV))]
    for elements in ({"vertex": vertex, "tristrips": strips}, {"vertex": (XYZ, CORNERS), "face": wedges}):
        assert_shows(load(tmp_path / "a.ply", ply(layout, ["TextureFile my scan.png"], **elements)), QUADRANTS)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_a_property_name_may_have_spaces(tmp_path, layout):
    vertex = ["float scalar_C2M signed distances", *XYZ], [(9, *corner) for corner in CORNERS]
    assert area(load(tmp_path / "a.ply", ply(layout, vertex=vertex, face=([INDICES], [(range(4),)])))) == 4


def test_colours_and_faces_that_are_not_read_are_named(tmp_path):
    wedges = [INDICES, "list uchar float color"], [(range(3), (1, 0, 0) * 3)]
    undeclared = ply("ascii", vertex=(XYZ, CORNERS), face=([INDICES], [(range(3),)])) + b"3 0 2 3\n"
    for name, content, warning in (
        ("a.ply", ply("ascii", vertex=(XYZ, CORNERS), face=wedges), "property color are not read"),
        ("a.ply", undeclared, "more numbers than its header declares"),
        ("a.stl", binary_stl().replace(b"\2", b"\1", 1), "room for 2 facets but declares 1"),
        ("a.stl", binary_stl().replace(b"\2", b"\1", 1) + b"\n", "room for 2 facets but declares 1"),
    ):
        with pytest.warns(UserWarning, match=warning):
            assert area(load_mesh(write(tmp_path / name, content))) == 2


@pytest.mark.parametrize(
    ("suffix", "counts"), [("ply", b"vertex %d"), ("ply", b"face %d"), ("off", b"\n%d "), ("off", b" %d ")]
)
def test_a_wrong_count_is_refused(tmp_path, suffix, counts):
    content = trimesh.creation.box(bounds=[(0, 0, 0), (1, 1, 1)]).export(file_type=suffix)
    content = content.encode() if suffix == "off" else content
    right = 8 if counts % 8 in content else 12
    assert area(load(tmp_path / f"a.{suffix}", content)) == 6
    for wrong in {*range(1, 20)} - {right}:
        refusal(tmp_path / f"a.{suffix}", content.replace(counts % right, counts % wrong, 1))


def test_faces_that_are_read_as_vertices_are_noticed():
    assert "other numbers of vertices or faces" in refusal(SAMPLES / "cad/binary-count-8-to-11.ply")


def test_long_runs_of_blank_lines(tmp_path):
    """With quadratic parsing this would not finish."""
    blank = "\n" * 2_000_000
    assert area(load(tmp_path / "a.stl", blank + text_stl("") + blank)) == 4
    assert "truncated" in refusal(tmp_path / "a.stl", text_stl("") + blank + "solid")
    assert "not a readable OFF" in refusal(tmp_path / "a.off", blank + "hello")


def test_stl_keywords_may_be_split(tmp_path):
    assert area(load(tmp_path / "a.stl", text_stl("front end").replace("\nend", "\nend "))) == 4


@pytest.mark.parametrize("lost", ["endloop\n", "vertex 1 -1 0\n"])
def test_a_facet_that_lacks_a_line_is_refused(tmp_path, lost):
    assert "malformed" in refusal(tmp_path / "a.stl", text_stl("").replace(lost, "", 1))


def test_a_point_cloud_is_called_one(tmp_path):
    assert "point cloud" in refusal(tmp_path / "a.ply", ply("ascii", vertex=(XYZ, CORNERS)))


@pytest.mark.parametrize("name", ["", "vertex 1 2 3", "facet normal", "endsolid solid", "outer loop endloop", "部品"])
def test_any_solid_name(tmp_path, name):
    text = text_stl(name)
    for content in (text, text.upper().replace("\n", "\r\n") + "\0", text.encode("utf-16"), text.replace("\n", " ")):
        assert area(load(tmp_path / "a.stl", content)) == 4
    assert area(load(tmp_path / "a.stl", text + text)) == 8
    for stray in (b"", b"\n", bytes(50)):
        assert area(load(tmp_path / "a.stl", binary_stl(f"solid {name}\n".encode()) + stray)) == 4


@pytest.mark.parametrize(
    ("header", "attributes", "colours"),
    [
        (b"COLOR=\xff\x80\0\xff", (31, 1 << 15), [ORANGE, RED]),
        (b"", (0x8000 | 31, 0x8000 | 31 << 10), [RED, BLUE]),
        (b"", (0xCDCD, 0xCDCD), [GREY, GREY]),
    ],
)
def test_stl_colours(tmp_path, header, attributes, colours):
    np.testing.assert_allclose(grid(load(tmp_path / "a.stl", binary_stl(header, attributes)))[[0, 3]], colours, atol=1)


@pytest.mark.parametrize(
    ("header", "after_vertex", "after_face", "colour"),
    [("OFF", "", "", GREY), ("OFF\n", "", "1 0.5 0 1", ORANGE), ("CNOFF # both\n", "0 0 1 255 128 0 255", "", ORANGE)],
)
def test_off(tmp_path, header, after_vertex, after_face, colour):
    vertices = lines([(*corner, after_vertex) for corner in U_SHAPE])
    mesh = load(tmp_path / "a.off", f"{header}8 1 0\n{vertices}8 0 1 2 3 4 5 6 7 {after_face}")
    assert area(mesh) == 7
    assert_shows(mesh, [colour, NOTHING, colour], 3, 1)


def test_every_cut_is_called_truncated(tmp_path):
    elements = {"vertex": (XYZ, CORNERS), "face": ([INDICES], [(range(3),), (range(4),)])}
    files = [("ply", ply(layout, **elements), 2) for layout in LAYOUTS]
    files += [("stl", binary_stl(b"solid\0"), 0), ("stl", text_stl("").encode(), 3)]
    files += [("off", f"OFF 4 1 0\n{lines(CORNERS)}4 0 1 2 3".encode(), 1)]
    files += [("glb", (SAMPLES / "skinned.glb").read_bytes(), 4), ("gltf", Gltf().save(tmp_path).read_bytes(), 0)]
    for suffix, content, spare in files:
        for length in range(10, len(content) - spare, 1 + len(content) // 200):
            assert "truncated" in refusal(tmp_path / f"a.{suffix}", content[:length]), content[:length]
