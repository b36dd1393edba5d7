"""glTF and GLB."""

import json
import math

import DracoPy
import numpy as np
import pytest

from capsie_hub.mesh import load_mesh
from helpers.mesh_samples import (
    BLUE,
    CORNERS,
    GREEN,
    MAGENTA,
    NOTHING,
    ORANGE,
    QUADRANTS,
    RED,
    SAMPLES,
    UV,
    Gltf,
    area,
    assert_shows,
    load,
    normals,
    png,
    refusal,
    write,
)


@pytest.fixture
def gltf():
    return Gltf()


@pytest.mark.parametrize(
    ("name", "colours"),
    [
        ("control-quadrants", QUADRANTS),
        ("texture-transform", GREEN),
        ("spec-gloss-palette", QUADRANTS),
        ("emissive-only", QUADRANTS),
        ("second-uv-set", QUADRANTS),
        ("triangle-fan", RED),
    ],
)
def test_square_samples(name, colours):
    assert_shows(load(SAMPLES / f"{name}.glb"), colours)


@pytest.mark.parametrize(
    ("name", "colours"), [("quantized-positions", [RED, BLUE]), ("skinned", [BLUE, RED]), ("gpu-instancing", [RED] * 3)]
)
def test_samples_of_equal_squares_in_a_row(name, colours):
    mesh = load(SAMPLES / f"{name}.glb")
    assert_shows(mesh, colours, len(colours), 1)
    assert area(mesh) == len(colours) * np.ptp(mesh.vertices[:, 1]) ** 2


def test_whole_numbers_may_have_a_decimal_point(gltf, tmp_path):
    gltf.material(gltf.texture())
    gltf.json = json.loads(json.dumps(gltf.json), parse_int=float)
    assert_shows(load(gltf.save(tmp_path)), QUADRANTS)


@pytest.mark.parametrize(("dtype", "top"), [("u1", 255), ("u2", 65535), ("f4", 1)])
def test_vertex_colours_are_linear_and_multiply_the_material(gltf, tmp_path, dtype, top):
    gltf.attributes["COLOR_0"] = gltf.accessor([(top, 0.22 * top, top, top)] * 4, dtype, normalized=top > 1)
    assert_shows(load(gltf.save(tmp_path)), (255, 128, 255))
    gltf.material(factor=(1, 1, 0, 1))
    assert_shows(load(gltf.save(tmp_path)), ORANGE)


def test_quantised_interleaved_and_sparse_accessors(gltf, tmp_path):
    padded = np.pad(np.array(CORNERS, "i1") * 127, ((0, 0), (1, 0)))
    padded[0, 1] = -128
    view = gltf.view(padded.tobytes(), byteStride=4)
    gltf.json["accessors"][0] |= {"bufferView": view, "byteOffset": 1, "componentType": 5120, "normalized": True}
    np.testing.assert_array_equal(load(gltf.save(tmp_path)).vertices, CORNERS)
    indices = {"bufferView": gltf.view(bytes([1, 2])), "componentType": 5121}
    values = {"bufferView": gltf.view(bytes([127, 0, 0, 0, 127, 0]))}
    gltf.json["accessors"][0]["sparse"] = {"count": 2, "indices": indices, "values": values}
    np.testing.assert_array_equal(load(gltf.save(tmp_path)).vertices, [CORNERS[0], (1, 0, 0), (0, 1, 0), CORNERS[3]])
    del gltf.json["accessors"][0]["bufferView"]
    assert area(load(gltf.save(tmp_path))) == 0.5


def test_a_strip_is_wound_one_way_and_a_mirror_keeps_the_front(gltf, tmp_path):
    gltf.primitive |= {"mode": 5, "indices": gltf.accessor([[0], [1], [3], [2]], "u2")}
    gltf.node["scale"] = [-1, 1, 1]
    np.testing.assert_array_equal(normals(load(gltf.save(tmp_path))), [(0, 0, 2)] * 2)


def test_a_texture_transform_scales_then_turns_then_moves(gltf, tmp_path):
    """The extension's own example: these values show the lower left quadrant, turned."""
    transform = {"offset": [0, 1], "rotation": math.pi / 2, "scale": [0.5, 0.5]}
    gltf.material(gltf.texture() | {"extensions": {"KHR_texture_transform": transform}})
    assert_shows(load(gltf.save(tmp_path)), BLUE)
    transform["scale"] = [1, 0.5]
    assert_shows(load(gltf.save(tmp_path)), [BLUE, RED, BLUE, RED])


@pytest.mark.parametrize(
    ("wrap", "row"), [(10497, [RED, GREEN] * 2), (33071, [RED, *[GREEN] * 3]), (33648, [RED, GREEN, GREEN, RED])]
)
def test_wrap_modes(gltf, tmp_path, wrap, row):
    gltf.attributes["TEXCOORD_0"] = gltf.accessor([(2 * u, 1.25) for u, _ in UV])
    gltf.material(gltf.texture(wrapS=wrap))
    assert_shows(load(gltf.save(tmp_path)), row, 4, 1)


def test_a_palette_is_not_blended(gltf, tmp_path):
    gltf.attributes["TEXCOORD_0"] = gltf.accessor([(0.55, 0.45)] * 4)
    gltf.material(gltf.texture(png(repeat=1), magFilter=9728))
    assert_shows(load(gltf.save(tmp_path)), GREEN)


def test_the_alpha_cutoff_and_emission(gltf, tmp_path):
    base = gltf.texture(png([[(*RED, 60), (*RED, 90)]]))
    gltf.material(base, alphaMode="MASK", alphaCutoff=0.3)
    assert_shows(load(gltf.save(tmp_path)), [NOTHING, RED], 2, 1)
    gltf.material(base, emissiveFactor=[0, 0, 1], emissiveTexture=gltf.texture(png([[RED, BLUE]])))
    assert_shows(load(gltf.save(tmp_path)), [RED, MAGENTA], 2, 1)
    gltf.material(factor=(1, 1, 1, 0.4), alphaMode="MASK")
    assert "no faces" in refusal(gltf.save(tmp_path))


def test_a_skin_follows_its_joints_and_not_its_node(gltf, tmp_path):
    gltf.node |= {"skin": 0, "scale": [50, 50, 50]}
    gltf.json["nodes"] += [{"translation": [0, 0, 1], "children": [2]}, {"translation": [4, 0, 0]}]
    unbind = np.eye(4)
    unbind[3, 0] = -2
    gltf.add("skins", {"joints": [1, 2], "inverseBindMatrices": gltf.accessor([np.eye(4).ravel(), unbind.ravel()])})
    gltf.attributes["JOINTS_0"] = gltf.accessor([(0, 1, 0, 0)] * 4, "u1")
    gltf.attributes["WEIGHTS_0"] = gltf.accessor([(1, 0, 0, 0), (0, 1, 0, 0), (0.5, 0.5, 0, 0), (np.nan,) * 4])
    np.testing.assert_allclose(load(gltf.save(tmp_path)).vertices, [(-1, -1, 1), (3, -1, 1), (2, 1, 1), (-1, 1, 1)])


def test_morph_targets_instances_and_the_default_scene(gltf, tmp_path):
    gltf.primitive["targets"] = [{"POSITION": gltf.accessor(CORNERS)}]
    gltf.json["meshes"][0]["weights"] = [0.5]
    quarter_turn = (0, math.sqrt(0.5), 0, math.sqrt(0.5))
    moves = {"TRANSLATION": gltf.accessor([(0, 0, 0), (5, 0, 0)]), "ROTATION": gltf.accessor([quarter_turn] * 2)}
    node = {"mesh": 0, "scale": [2, 1, 1], "extensions": {"EXT_mesh_gpu_instancing": {"attributes": moves}}}
    gltf.json["scene"] = gltf.add("scenes", {"nodes": [gltf.add("nodes", node)]})
    np.testing.assert_allclose(load(gltf.save(tmp_path)).bounds, [(0, -1.5, -1.5), (10, 1.5, 1.5)], atol=1e-5)


def test_a_file_without_nodes_shows_its_meshes_in_order(gltf, tmp_path):
    moved = {"attributes": {"POSITION": gltf.accessor(np.add(CORNERS, 5))}}
    gltf.add("meshes", {"primitives": [gltf.primitive | moved]})
    del gltf.json["nodes"]
    assert "item 0 of its nodes" in refusal(gltf.save(tmp_path))
    del gltf.json["scenes"]
    np.testing.assert_array_equal(load(gltf.save(tmp_path)).vertices, [*CORNERS, *np.add(CORNERS, 5)])


def test_draco(gltf, tmp_path):
    gltf.material(gltf.texture())
    uv = np.array([(u, 1 - v) for u, v in UV], float)
    content = DracoPy.encode(np.array(CORNERS, float), np.array([(0, 1, 2), (0, 2, 3)]), tex_coord=uv)
    names = {3: "POSITION", 2: "TEXCOORD_0"}
    identifiers = {names[each["num_components"]]: each["unique_id"] for each in DracoPy.decode(content).attributes}
    for accessor in gltf.json["accessors"]:
        del accessor["bufferView"]
    draco = {"bufferView": gltf.view(content), "attributes": identifiers}
    gltf.primitive["extensions"] = {"KHR_draco_mesh_compression": draco}
    gltf.json["extensionsRequired"] = ["KHR_draco_mesh_compression"]
    assert_shows(load(gltf.save(tmp_path)), QUADRANTS)
    draco["bufferView"] = gltf.view(content[:30])
    assert "Draco data is damaged" in refusal(gltf.save(tmp_path))


def test_what_is_not_read_is_named(gltf, tmp_path):
    gltf.material(gltf.texture())
    gltf.json["textures"][0] = {"extensions": {"KHR_texture_basisu": {"source": 0}}}
    with pytest.warns(UserWarning, match="KHR_texture_basisu"):
        load_mesh(gltf.save(tmp_path))
    gltf.json["extensionsRequired"] = ["EXT_meshopt_compression"]
    assert "EXT_meshopt_compression" in refusal(gltf.save(tmp_path))


@pytest.mark.parametrize("content", ['\ufeff{"asset": {', '{"asset": {"generator": "é'.encode()[:-1]])
def test_a_cut_is_called_truncated_whatever_its_characters(tmp_path, content):
    assert "truncated" in refusal(tmp_path / "a.gltf", content)


def test_bad_buffers_and_nodes(gltf, tmp_path):
    gltf.json["buffers"][0]["uri"] = "my%20data.bin"
    assert "my%20data.bin is missing" in refusal(gltf.save(tmp_path))
    write(tmp_path / "my data.bin", bytes(20))
    assert "my data.bin is truncated" in refusal(gltf.save(tmp_path))
    gltf.node["children"] = [0]
    assert "its own ancestor" in refusal(gltf.save(tmp_path))


@pytest.mark.parametrize(("count", "cause"), [(3_000_000, "6,000,000 faces"), (10**11, "limit is 5,000,000")])
def test_instances_and_accessors_without_data_are_counted_first(gltf, tmp_path, count, cause):
    nothing = gltf.add("accessors", {"componentType": 5126, "type": "VEC3", "count": count})
    gltf.node["extensions"] = {"EXT_mesh_gpu_instancing": {"attributes": {"TRANSLATION": nothing}}}
    assert cause in refusal(gltf.save(tmp_path))


def test_dark_colours_follow_the_srgb_curve(gltf, tmp_path):
    gltf.json["materials"] = [{"pbrMetallicRoughness": {"baseColorFactor": [0.01033, 0.002125, 0.21586, 1]}}]
    gltf.primitive["material"] = 0
    assert (255 * load(tmp_path / "a.gltf", json.dumps(gltf.json)).colours[0]).round().tolist() == [26, 7, 128]
