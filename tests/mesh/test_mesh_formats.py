"""Reading meshes: formats, colours, textures, axes, and what is refused."""

import io
import os
import shutil
import zipfile

import numpy as np
import pytest
import trimesh
from PIL import Image
from trimesh.visual.material import PBRMaterial

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh import limits
from capsie_hub.store.files import cache_folder
from capsie_train.render import studio_scene
from capsie_train.render.live import open_meshes
from capsie_train.render.meshes import mesh_files
from capsie_train.render.meshes.cache import read_mesh
from capsie_train.render.meshes.entry import ORIENTATIONS
from capsie_train.render.meshes.naming import variant_group
from capsie_train.render.meshes.sources import collect, has_meshes
from helpers.mesh_samples import dae

RED, GREEN, BLUE, WHITE = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255)
CORNERS = [(-1, -1, 0), (1, -1, 0), (1, 1, 0), (-1, 1, 0)]
UV = [(0, 0), (1, 0), (1, 1), (0, 1)]
POSTER = (
    "mtllib poster.mtl\n"
    + "".join(f"v {x} {y} {z}\n" for x, y, z in CORNERS)
    + "".join(f"vt {u} {v}\n" for u, v in UV)
    + "usemtl paper\nf 1/1 2/2 3/3 4/4\n"
)
WEDGE = "v 0 0 0\nv 1 0 0\nv 0 2 0\nv 0 0 4\nf 1 2 3\nf 1 2 4\nf 1 3 4\nf 2 3 4\n"


def quadrants(alpha=255):
    pixels = np.array([[(*RED, alpha), (*GREEN, 255)], [(*BLUE, 255), (*WHITE, 255)]], np.uint8)
    return Image.fromarray(pixels.repeat(16, 0).repeat(16, 1))


def poster(folder, material="Kd 0 1 0\nmap_Kd paper.png"):
    (folder / "poster.mtl").write_text(f"newmtl paper\n{material}\n")
    (folder / "poster.obj").write_text(POSTER)
    return folder / "poster.obj"


def square(**options):
    return trimesh.Trimesh(CORNERS, [(0, 1, 2), (0, 2, 3)], process=False, **options)


def load(path, up="y"):
    return read_mesh(collect([path], image_size=32, up=up).entries[0], 32)


def front_view(path):
    """The middle of each quadrant of a square that faces the camera, in reading order. The spot is cyan."""
    latent = np.array([[np.pi / 4, 0, 0, 0.85, 0, 0, 0.5]], np.float32)
    return studio_scene.views(load(path), latent, 32).images[0][[10, 10, 21, 21], [10, 21, 10, 21]]


def shows(path, colours):
    return np.array_equal(front_view(path) > 40, np.broadcast_to(colours, (4, 3)) > 0)


def refusal(path):
    with pytest.raises(CapsIEError) as error:
        collect([path], image_size=32, up="y")
    assert path.name in str(error.value)
    return str(error.value)


def library(path, catalogue, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("PluginFurnitureCatalog.properties", catalogue.encode("latin-1"))
        for name, content in members.items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize("kind", ["obj", "glb", "gltf", "stl", "stl_ascii", "ply", "off"])
def test_every_format_gives_the_same_shape(tmp_path, kind):
    wedge = trimesh.load(io.StringIO(WEDGE), "obj").apply_scale(30).apply_translation((5, 6, 7))
    path = tmp_path / f"wedge é.{kind.split('_')[0].upper()}"
    if kind == "gltf":
        wedge.export(path.with_suffix(".gltf"))
        path.with_suffix(".gltf").rename(path)
    else:
        exported = wedge.export(file_type=kind)
        path.write_bytes(exported.encode() if isinstance(exported, str) else exported)
    mesh = load(path)
    expected = np.array([(0.5, -2, -1), (-0.5, -2, -1), (0.5, -2, 1), (0.5, 2, -1)]) * 0.999 / 5.25**0.5
    assert len(mesh.faces) == 4
    np.testing.assert_allclose(np.unique(mesh.vertices.round(5), axis=0), np.unique(expected, axis=0), atol=1e-4)


def test_gltf_nodes_place_their_instances(tmp_path):
    scene = trimesh.Scene()
    scene.add_geometry(trimesh.creation.box(), geom_name="box")
    scene.graph.update("copy", matrix=trimesh.transformations.translation_matrix((0, 9, 0)), geometry="box")
    scene.export(tmp_path / "two.glb")
    mesh = load(tmp_path / "two.glb")
    width, _, height = np.ptp(mesh.vertices, axis=0)
    assert len(mesh.faces) == 24 and height / width == pytest.approx(10, rel=1e-4)


@pytest.mark.parametrize("up", ORIENTATIONS)
def test_the_up_axis_becomes_z_without_mirroring(tmp_path, up):
    axis = np.eye(3)["xyz".index(up[-1])] * (-1 if up[0] == "-" else 1)
    cone = trimesh.creation.cone(1, 5, sections=8, transform=trimesh.geometry.align_vectors((0, 0, 1), axis))
    cone.export(tmp_path / "cone.stl")
    mesh = load(tmp_path / "cone.stl", up)
    np.testing.assert_allclose(mesh.vertices[mesh.vertices[:, 2].argmax()], (0, 0, 0.9275), atol=1e-3)
    assert trimesh.Trimesh(mesh.vertices, mesh.faces).volume > 0


def test_a_dae_file_stands_as_it_says_and_leaves_its_name_to_an_older_format(tmp_path):
    (tmp_path / "part.dae").write_text(dae())  # a square in the plane z = 0, with Z up
    (tmp_path / "part.obj").write_text(WEDGE)
    entries = collect([tmp_path], image_size=32, up="y").entries
    assert [(entry.identifier, entry.origin[-4:]) for entry in entries] == [("part", ".obj"), ("part+2", ".dae")]
    assert not read_mesh(entries[1], 32).vertices[:, 2].any()


def test_curves_are_smooth_and_creases_sharp_whatever_the_winding(tmp_path):
    can = trimesh.creation.cylinder(1, 2, sections=24)
    can.faces = np.where(np.arange(len(can.faces))[:, None] % 2, can.faces, can.faces[:, ::-1])
    can.export(tmp_path / "can.stl")
    mesh = load(tmp_path / "can.stl", "z")
    on_lid = abs(mesh.normals[:, 2]) > 0.999
    assert on_lid.sum() == 2 * 24 * 3
    outwards = mesh.vertices[~on_lid, :2] / np.linalg.norm(mesh.vertices[~on_lid, :2], axis=1, keepdims=True)
    assert abs((outwards * mesh.normals[~on_lid, :2]).sum(1)).min() > 0.998  # flat faces would give 0.991


@pytest.mark.parametrize(
    "reference",
    ["my paper.png", "My Paper.PNG", r"C:\Users\me\my paper.png", "-s 1 1 1 maps/paper.png", r"maps\paper.png"],
)
def test_an_obj_texture_is_found_and_the_right_way_round(tmp_path, reference):
    (tmp_path / "maps").mkdir()
    quadrants().save(tmp_path / "my paper.png")
    quadrants().save(tmp_path / "maps/paper.png")
    assert shows(poster(tmp_path, f"Kd 0 1 0\nmap_Kd {reference}"), [RED, GREEN, BLUE, WHITE])


def test_gltf_textures_and_their_alpha_modes(tmp_path):
    for mode in ("OPAQUE", "MASK"):
        material = PBRMaterial(baseColorTexture=quadrants(alpha=0), alphaMode=mode)
        square(visual=trimesh.visual.TextureVisuals(UV, material)).export(tmp_path / f"{mode}.glb")
    assert shows(tmp_path / "OPAQUE.glb", [RED, GREEN, BLUE, WHITE])
    assert front_view(tmp_path / "MASK.glb")[0, 2] > 40  # the purple floor, through the hole


def test_training_views_show_the_front_of_faces_that_lie_back_to_back(tmp_path):
    (tmp_path / "poster.mtl").write_text("newmtl paper\nKd 0 1 0\nnewmtl back\nKd 0 0 1")
    back = "usemtl back\nf 4 3 2 1\n"
    for name, text in (("last", POSTER + back), ("first", POSTER.replace("usemtl", back + "usemtl"))):
        (tmp_path / f"{name}.obj").write_text(text)
        assert shows(tmp_path / f"{name}.obj", GREEN)


def test_a_16_bit_texture_is_scaled(tmp_path):
    Image.fromarray(np.full((4, 4), 0x4000, np.uint16)).save(tmp_path / "paper.png")
    assert (load(poster(tmp_path)).textures[:, 1:, :3] == 0x40).all()


def test_material_vertex_and_face_colours(tmp_path):
    poster(tmp_path, "Kd 0 0 1")
    square(visual=trimesh.visual.TextureVisuals(material=PBRMaterial(baseColorFactor=BLUE))).export(tmp_path / "m.glb")
    for suffix in ("ply", "obj", "glb"):
        square(vertex_colors=[BLUE] * 4).export(tmp_path / f"vertex.{suffix}")
    square(face_colors=[BLUE] * 2).export(tmp_path / "face.ply")
    rows = "".join(f"{x} {y} {z} 0 0 255 255\n" for x, y, z in CORNERS)
    (tmp_path / "vertex.off").write_text(f"COFF\n# a comment\n4 1 0\n{rows}4 0 1 2 3\n")
    paths = [path for path in tmp_path.iterdir() if path.suffix != ".mtl"]
    assert {path.name: shows(path, BLUE) for path in paths} == dict.fromkeys((path.name for path in paths), True)


def test_latin_1_text_is_read(tmp_path):
    path = poster(tmp_path, "Kd 0 0 1")
    for file in (path, path.with_suffix(".mtl")):
        file.write_bytes("# créé à Orléans\n".encode("latin-1") + file.read_bytes())
    assert shows(path, BLUE)


@pytest.mark.parametrize("kept", [None, 10, 60])
def test_a_missing_or_broken_texture_falls_back_to_the_colour_until_it_is_mended(tmp_path, caplog, kept):
    path, texture = poster(tmp_path), tmp_path / "paper.png"
    if kept:
        quadrants().save(texture)
        os.truncate(texture, kept)
    for _ in ("parsed", "cached"):
        caplog.clear()
        before = open_meshes(path, "all", image_size=32).fingerprint
        assert "poster.obj: paper.png is" in caplog.text
    assert shows(path, GREEN)
    quadrants().save(texture)
    assert shows(path, [RED, GREEN, BLUE, WHITE])
    assert open_meshes(path, "all", image_size=32).fingerprint != before


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("empty.obj", "", "no faces"),
        ("points.obj", "v 0 0 0\nv 1 0 0\nv 0 1 0\n", "no faces"),
        ("line.obj", "v 0 0 0\nv 1 0 0\nv 2 0 0\nf 1 2 3\n", "any area"),
        ("nan.obj", "v nan 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\n", "not finite"),
        ("index.obj", "v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 9\n", "vertices that it does not have"),
        ("text.glb", "hello", "not a readable glTF"),
        ("text.ply", "hello", "not a readable PLY"),
        ("pointer.stl", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("text.sh3f", "hello", "not a readable zip"),
        ("huge.off", "OFF\n3 5000001 0\n", "limit is 5,000,000"),
        ("huge.ply", "ply\nformat ascii 1.0\nelement face 900000000000\nend_header\n", "limit is 5,000,000"),
    ],
)
def test_a_bad_mesh_is_named_with_its_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    assert cause in refusal(tmp_path / name)


@pytest.mark.parametrize("suffix", ["obj", "stl", "ply", "off", "glb"])
def test_too_many_faces_are_refused(tmp_path, monkeypatch, suffix):
    trimesh.creation.box().export(path := tmp_path / f"box.{suffix}")
    monkeypatch.setattr(limits, "MAX_FACES", 11)
    assert "it has 12 faces, and the limit is 11" in refusal(path)


def test_instances_count_towards_the_face_limit(tmp_path, monkeypatch):
    scene = trimesh.Scene({"box": trimesh.creation.box()})
    scene.graph.update("copy", geometry="box")
    scene.export(tmp_path / "two.glb")
    monkeypatch.setattr(limits, "MAX_FACES", 20)
    assert "it has 24 faces" in refusal(tmp_path / "two.glb")


def test_size_and_member_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 1000)
    (tmp_path / "large.obj").write_text(WEDGE + " " * 1000)
    assert "limit is 1,000" in refusal(tmp_path / "large.obj")
    path = library(tmp_path / "large.sh3f", "model#1=/a.obj", {"a.obj": WEDGE + " " * 10**5})
    assert "a.obj holds 100,064 bytes" in refusal(path)

    monkeypatch.setattr(limits, "MAX_MEMBERS", 1)
    assert "2 members, and the limit is 1" in refusal(path)


def test_a_furniture_library(tmp_path):
    quadrants().save(texture := io.BytesIO(), "png")
    catalogue = (
        "# model#9=/commented.obj\nname=Mobilier\nlicense=CC0\n"
        "model#1=/m/poster/poster.obj\ncategory#1=Salle \\u00e0 manger\ncreator#1=Studio é\n"
        "model#2=/m/wedge.obj\ncategory#2=../../Kitchen\nmodelRotation#2=0 0 1 0 1 0 -1 0 0\n"
        "model#3=/m/wedge.obj\ncategory#3=Kitchen\nwidth#3=30\ndepth#3=10\nheight#3=20\n"
        "model#4=/m/absent.obj\nmodel#5=/m/other.3ds\n"
    )
    members = {"m/poster/poster.obj": POSTER, "m/poster/poster.mtl": "newmtl paper\nmap_Kd ../paper.png"}
    members |= {"m/paper.png": texture.getvalue(), "m/wedge.obj": WEDGE, "m/other.3ds": "<xml/>"}
    collection = collect([library(tmp_path / "a.sh3f", catalogue, members)], image_size=32, up="z")
    names = [entry.name for entry in collection.entries]
    assert names == ["Kitchen/m-wedge", "Kitchen/m-wedge+2", "Salle_à_manger/m-poster"]
    assert collection.entries[2].credit == {"creator": "Studio é", "library": "Mobilier", "licence": "CC0"}
    assert "no such member" in collection.skipped[0] and "format is not read" in collection.skipped[1]

    turned, stretched, textured = (read_mesh(entry, 32) for entry in collection.entries)
    for mesh, proportions in ((turned, (4, 1, 2)), (stretched, (3, 1, 2))):
        extents = np.ptp(mesh.vertices, axis=0)
        np.testing.assert_allclose(extents / extents[1], proportions, rtol=1e-4)
    assert turned.vertices[turned.vertices[:, 2].argmax(), 0] > 0  # the inverse rotation would put the top at -X
    assert len(textured.textures) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["a.sh3f"]


def test_classes_and_names_come_from_the_folders(tmp_path):
    files = ["03001627/1a6f/models/model_normalized.obj", "02691156/9c2e/model.obj", "mugs/old/tall.obj"]
    files += ["mugs/blue/model.obj", "vase/vase.obj", "loose.obj", ".hidden/a.obj", "mugs/._tall.obj"]
    for file in files:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text(WEDGE)
    meshes = open_meshes(tmp_path, "all", image_size=32)
    assert meshes.names == [
        *("02691156/9c2e", "03001627/1a6f", "mugs/blue", "mugs/old-tall", "unlabelled/loose", "unlabelled/vase")
    ]
    assert meshes.classes == ["02691156", "03001627", "mugs"] and meshes.labels.tolist() == [0, 1, 2, 2, -1, -1]
    assert all(np.linalg.det(turn) == 1 and turn[2, 1] == 1 for turn in mesh_files.SHAPENET_ORIENTATIONS.values())


def test_what_counts_as_a_mesh_source(tmp_path):
    assert not has_meshes(tmp_path) and not has_meshes(tmp_path / "absent")
    with pytest.raises(CapsIEError, match="holds no meshes"):
        open_meshes(tmp_path, "all", image_size=32)
    assert has_meshes(poster(tmp_path)) and has_meshes(tmp_path)
    assert not has_meshes(tmp_path / "poster.mtl")


def test_variants_share_a_group_and_serial_numbers_do_not():
    assert {variant_group(name) for name in ("chair", "chair_01", "Chair-2", "chair_A", "redChairFolded")} == {"chair"}
    assert len({variant_group(name) for name in ("chair_0001", "chair_0002", "armchair", "1", "2")}) == 5


def test_the_split_keeps_variants_together_and_ignores_other_objects(tmp_path):
    def val_names():
        return set(open_meshes(tmp_path, "val", image_size=32).names)

    def add(*stems):
        for stem in stems:
            (tmp_path / f"{stem}.obj").write_text(WEDGE)

    add("bed_01", "bed_02")
    assert len(val_names()) == 1  # one group alone: neither side stays empty
    add("door_01", "door_B", "lamp", "mug")
    assert val_names() & {"unlabelled/door_01", "unlabelled/door_B"} == {"unlabelled/door_01", "unlabelled/door_B"}
    before, present = val_names(), set(open_meshes(tmp_path, "all", image_size=32).names)
    add("plug", "window", "vase", "door_open")
    assert val_names() & present == before and "unlabelled/door_open" in val_names()
    assert not val_names() & set(open_meshes(tmp_path, "train", image_size=32).names)


def test_the_cache_spares_parsing_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("CAPSIE_CACHE", str(tmp_path / "cache"))
    (path := tmp_path / "wedge.obj").write_text(WEDGE)
    meshes = open_meshes(path, "all", image_size=32, views=1)
    with monkeypatch.context() as patch:
        patch.setattr(mesh_files, "parse_mesh", None)
        expected = open_meshes(path, "all", image_size=32, views=1).read(0).images
    os.truncate(next(cache_folder().glob("meshes-v*/*")), 300)
    np.testing.assert_array_equal(open_meshes(path, "all", image_size=32, views=1).read(0).images, expected)
    shutil.rmtree(cache_folder())
    np.testing.assert_array_equal(meshes.read(0).images, expected)

    (moved := tmp_path / "moved").mkdir()
    assert open_meshes(shutil.copy(path, moved), "all", image_size=32, views=1).fingerprint == meshes.fingerprint
    path.write_text(WEDGE.replace("0 0 4", "0 0 4.5"))
    assert open_meshes(path, "all", image_size=32, views=1).fingerprint != meshes.fingerprint


def test_real_gltf_files_with_an_atlas(third_party):
    collection = collect(sorted(third_party("kaykit.tar.xz").rglob("chair_*.gltf")), image_size=32, up="y")
    assert len(collection.entries) > 3 and not collection.skipped and not collection.problems
    assert all(len(read_mesh(entry, 32).textures) == 1 for entry in collection.entries)
