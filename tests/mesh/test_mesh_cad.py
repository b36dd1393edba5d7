"""STEP, 3MF and DAE."""

import io
import json
import math
import pickle
import re
import zipfile

import numpy as np
import pytest

from capsie_hub import CapsIEError, PoseEstimator
from capsie_hub.mesh import TriangleMesh, limits, load_mesh
from capsie_hub.mesh.formats import step
from helpers.mesh_samples import (
    BINDING,
    CORNERS,
    INSTANCE,
    NOTHING,
    ORANGE,
    QUAD,
    QUADRANTS,
    RED,
    SAMPLES,
    U_SHAPE,
    UV,
    VERTEX,
    area,
    assert_shows,
    dae,
    grid,
    load,
    normals,
    png,
    refusal,
    source,
    write,
)
from helpers.pose_samples import bracket, tiny_model

CAD = SAMPLES / "cad"
CURA = '<metadatagroup><metadata name="cura:{}" type="xs:string">{}</metadata></metadatagroup><mesh>'
NAMESPACES = (
    'xmlns="http://schemas.microsoft.com/3dmanufacturing/core/2015/02" '
    'xmlns:m="http://schemas.microsoft.com/3dmanufacturing/material/2015/02" '
    'xmlns:p="http://schemas.microsoft.com/3dmanufacturing/production/2015/06" '
    'xmlns:b="http://schemas.microsoft.com/3dmanufacturing/beamlattice/2017/02"'
)


def model(resources, build='<item objectid="1"/>', required="p"):
    start = f'<model unit="inch" requiredextensions="{required}" {NAMESPACES}>'
    return f"{start}<resources>{resources}</resources><build>{build}</build></model>"


def square(own="", first="", second="", number=1):
    vertices = "".join(f'<vertex x="{x}" y="{y}" z="{z}"/>' for x, y, z in CORNERS)
    triangles = f'<triangle v1="0" v2="1" v3="2" {first}/><triangle v1="0" v2="2" v3="3" {second}/>'
    mesh = f"<mesh><vertices>{vertices}</vertices><triangles>{triangles}</triangles></mesh>"
    return f'<object id="{number}" {own}>{mesh}</object>'


def package(root, members=None):
    relationship = '<Relationship Target="/3D/My%20Part.model" Type="http://schemas.microsoft.com/2013/01/3dmodel"/>'
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in {"_rels/.rels": relationship, "3D/my part.model": root, **(members or {})}.items():
            archive.writestr(name, content)
    return file.getvalue()


def test_a_mesh_has_the_unit_that_its_file_or_format_states(tmp_path):
    for unit, expected in (('unit="inch"', 0.0254), ('unit="micron"', 1e-6), ("", 0.001), ('unit="cubit"', None)):
        assert load(tmp_path / "a.3mf", package(model(square()).replace('unit="inch"', unit))).unit == expected
    for unit, expected in (('<unit meter="0,0254"/>', 0.0254), ("", 1), ('<unit meter="0"/>', None)):
        assert load(tmp_path / "a.dae", dae().replace('<unit meter="0.01"/>', unit)).unit == expected
    assert load(SAMPLES / "skinned.glb").unit == 1 and load(SAMPLES / "concave-u.obj").unit is None
    assert pickle.loads(pickle.dumps(TriangleMesh(CORNERS, [(0, 1, 2)], unit=0.001))).unit == 0.001
    for unit in ("mm", 0, math.nan):
        with pytest.raises(CapsIEError, match="metres in one unit"):
            TriangleMesh(CORNERS, [(0, 1, 2)], unit=unit)


def test_a_saved_estimator_keeps_the_unit_and_one_from_before_units_has_none(tmp_path):
    mesh = TriangleMesh(bracket().vertices, bracket().faces, unit=0.0254)
    config = PoseEstimator(tiny_model(), mesh, templates=1).save(tmp_path) / "config.json"
    assert PoseEstimator.load(tmp_path).mesh.unit == 0.0254
    config.write_text(
        json.dumps({key: value for key, value in json.loads(config.read_text()).items() if key != "unit"})
    )
    assert PoseEstimator.load(tmp_path).mesh.unit is None


def test_step_keeps_its_frame_units_assembly_and_colours():
    pytest.importorskip("cascadio")
    pins = load(SAMPLES / "two-pins-mm.step")
    np.testing.assert_allclose(pins.bounds, [(-5, -5, 0), (35, 5, 20)], atol=0.02)
    assert np.linalg.norm(normals(pins), axis=1).sum() == pytest.approx(2 * 250 * math.pi, rel=0.005)
    assert_shows(pins, [ORANGE, NOTHING, NOTHING, ORANGE], 4, 1)
    pin = load(SAMPLES / "pin-inch.stp")
    np.testing.assert_allclose(pin.bounds, [(-1, -1, 0), (1, 1, 4)], atol=0.004)
    assert (pins.unit, pin.unit) == (0.001, 0.0254)


def test_a_comment_does_not_hide_the_step_unit(tmp_path):
    pytest.importorskip("cascadio")
    content = (SAMPLES / "pin-inch.stp").read_bytes().replace(b"(#69,#73", b"/* units (all); */ (#69,#73")
    np.testing.assert_allclose(load(tmp_path / "a.step", content).bounds, [(-1, -1, 0), (1, 1, 4)], atol=0.004)


def test_step_refusals(tmp_path, monkeypatch):
    content = (SAMPLES / "pin-inch.stp").read_bytes()
    assert "truncated" in refusal(tmp_path / "a.step", content[:-100])
    assert "not a readable STEP" in refusal(tmp_path / "a.step", "hello")
    with monkeypatch.context() as patch:
        patch.setattr(step.importlib.util, "find_spec", lambda name: None)
        assert "step extra" in refusal(tmp_path / "a.step", content)
    pytest.importorskip("cascadio")
    assert "no faces" in refusal(tmp_path / "a.step", "ISO-10303-21;\nnothing\nEND-ISO-10303-21;")
    monkeypatch.setattr(step, "CONVERTER", "import os; os._exit(3)")
    assert "Open CASCADE failed on it (status 3)" in refusal(tmp_path / "a.step", content)


def test_a_damaged_step_entity_is_named(tmp_path):
    pytest.importorskip("cascadio")
    content = (SAMPLES / "pin-inch.stp").read_text().replace("CYLINDRICAL_SURFACE(", "CYLINDRICAL_SURFACE((")
    with pytest.warns(UserWarning) as caught:
        load_mesh(write(tmp_path / "a.step", content))
    assert "faces may be missing" in str(caught[0].message)


def test_a_step_face_that_cannot_be_drawn_is_counted(tmp_path):
    pytest.importorskip("cascadio")
    content = re.sub(r"(CYLINDRICAL_SURFACE\('',#\d+,)[^)]*", r"\g<1>0.", (SAMPLES / "pin-inch.stp").read_text())
    for path in (
        write(tmp_path / "a.step", content),
        CAD / "lostface-two-pins-mm.step",
    ):  # a part, and one placed twice
        with pytest.warns(UserWarning, match=" 1 of its faces could not be turned into triangles"):
            load_mesh(path)


def test_3mf_from_slicers(tmp_path):
    path = tmp_path / "a.3mf"
    slices = '<slicestack xmlns="http://schemas.microsoft.com/3dmanufacturing/slice/2015/07" id="9">{}</slicestack>'
    root = model(slices.format('<slice><vertices><vertex x="7" y="7"/></vertices></slice>') + square())
    assert area(load(path, package(root))) == 4
    np.testing.assert_array_equal(load(CAD / "bambu-modifier.3mf").bounds, [(0, 0, 0), (20, 20, 20)])
    np.testing.assert_array_equal(load(CAD / "plate-placement.3mf").bounds, [(128, 98, 0), (138, 128, 20)])
    for settings in ("<config><", ""):
        with pytest.warns(UserWarning, match="model_settings.config is damaged"):
            assert area(load_mesh(write(path, package(root, {"Metadata/model_settings.config": settings})))) == 4


def slicer_project(slicer, role):
    """A square of area 4, and a shape of the given role that would make it 2 larger or 4 larger."""
    if slicer == "prusa":
        volume = (
            '<volume firstid="{0}" lastid="{0}"><metadata type="volume" key="volume_type" value="{1}"/>{2}</volume>'
        )
        volumes = "".join(volume.format(*each) for each in [(0, "ModelPart", ""), (1, role, "<slic3rpe:text/>")])
        volumes += '<volume firstid="2" lastid="2"/>'
        root = model(square().replace("</triangles>", '<triangle v1="0" v2="2" v3="3"/></triangles>'))
        return package(root, {"Metadata/Slic3r_PE_model.config": f'<config><object id="1">{volumes}</object></config>'})
    other = 1 if slicer == "bambu-shared-mesh" else 2
    links = f'<component objectid="1"/><component objectid="{other}" transform="1 0 0 0 1 0 0 0 1 0 0 9"/>'
    objects = f'{square()}{square(number=2)}<object id="3"><components>{links}</components></object>'
    if slicer == "prusa-3":
        volumes = [{"id": 1, "type": "ModelPart"}, {"id": 2, "type": role}]
        settings = {"Metadata/PrusaSlicer3_project.json": json.dumps({"objects": [{"id": 3, "volumes": volumes}]})}
    else:
        parts = f'<part id="1" subtype="normal_part"/><part subtype="{role}" id="{other}"/>'
        settings = {"Metadata/model_settings.config": f'<config><object id="3">{parts}</object><plate/></config>'}
    return package(model(objects, '<item objectid="3"/>'), settings)


@pytest.mark.parametrize("slicer", ["prusa", "prusa-3", "bambu", "bambu-shared-mesh"])
def test_only_the_printed_volumes_of_a_slicer_project_are_drawn(tmp_path, slicer):
    path = tmp_path / "a.3mf"
    prusa = ["ModelPart", "NegativeVolume", "ParameterModifier", "SupportBlocker", "SupportEnforcer"]
    bambu = ["normal_part", "negative_part", "modifier_part", "support_blocker", "support_enforcer"]
    solid, cut, *markers = prusa if "prusa" in slicer else bambu
    assert area(load(path, slicer_project(slicer, solid))) == (6 if slicer == "prusa" else 8)
    meshes = [load(path, slicer_project(slicer, role)) for role in markers]
    with pytest.warns(UserWarning, match="negative volumes are not cut out"):
        meshes.append(load_mesh(write(path, slicer_project(slicer, cut))))
    for mesh in meshes:
        assert area(mesh) == 4 and not mesh.vertices[:, 2].any()


@pytest.mark.parametrize(
    ("second", "item", "expected"),
    [
        (square('type="support"', number=2), "", 4),
        (square('type="solidsupport"', number=2), "", 4),
        (square('type="surface"', number=2), "", 8),
        (square(number=2), 'printable="0"', 4),
        (square(number=2), 'printable="1"', 8),
        (square(number=2).replace("<mesh>", CURA.format("anti_overhang_mesh", "True")), "", 4),
        (square(number=2).replace("<mesh>", CURA.format("infill_mesh", "False")), "", 8),
    ],
    ids=range(7),
)
def test_3mf_supports_and_unprintable_items_are_left_out(tmp_path, second, item, expected):
    path = tmp_path / "a.3mf"
    alone = f'<item objectid="2" {item}/>'
    assert area(load(path, package(model(square() + second, f'<item objectid="1"/>{alone}')))) == expected
    if expected == 4:
        assert "no faces that are printed" in refusal(path, package(model(second, alone)))


def test_a_3mf_placeholder_is_refused_with_the_extension_that_holds_the_true_shape(tmp_path):
    assert "3dmanufacturing/slice/2015/07" in refusal(CAD / "sliced-lowres.3mf")
    namespace = "http://schemas.microsoft.com/3dmanufacturing/production/alternatives/2021/04"
    for root in (model(square(), required="a"), model(square('a:modelresolution="obfuscated"'))):
        assert namespace in refusal(tmp_path / "a.3mf", package(root.replace(" ", f' xmlns:a="{namespace}" ', 1)))


def test_a_part_with_its_own_unit_is_scaled_to_the_files(tmp_path):
    root = model('<object id="1"><components><component objectid="1" p:path="/a.model"/></components></object>')
    mesh = load(tmp_path / "a.3mf", package(root, {"a.model": model(square(), "").replace("inch", "foot")}))
    assert mesh.unit == 0.0254 and area(mesh) == 24 * 24
    assert load(CAD / "inch-cube.dae").unit == 0.0254
    np.testing.assert_allclose(load(CAD / "node-unit.dae").bounds, [(0, 0, 0), (2.5, 1, 1)])
    for start in ("<node>", '<geometry id="shape">', "<library_geometries>"):
        mesh = load(tmp_path / "a.dae", dae().replace(start, f'{start}<asset><unit meter="0.1"/></asset>'))
        assert mesh.unit == 0.01 and area(mesh) == 20 * 20
    with pytest.warns(UserWarning, match="up axis of their own"):
        load_mesh(write(tmp_path / "a.dae", dae(node=f"<asset><up_axis>Y_UP</up_axis></asset>{INSTANCE}")))


@pytest.mark.parametrize(
    ("declared", "encoding", "name"),
    [
        ("Shift_JIS", "shift_jis", "木目"),
        ("GB2312", "gb2312", "木目"),
        ("utf-16", "utf-16", "木目"),
        ("utf-16", "utf-8-sig", "木目"),
        ("utf-8", "latin-1", "chêne"),
        ("ANSI_Western", "latin-1", "chêne"),
    ],
)
def test_xml_in_any_encoding_and_with_padding(tmp_path, declared, encoding, name):
    def saved(text):
        return f'\r\n<?xml version="1.0" encoding="{declared}"?>{text}\r\n\0\0\r\n'.encode(encoding)

    write(tmp_path / f"{name}.png", png())
    image = f'<library_images><image id="q"><init_from>{name}.png</init_from></image></library_images>'
    quad = QUAD.replace("<vcount>", '<input semantic="TEXCOORD" source="#uv" offset="0"/><vcount>')
    shader = '<diffuse><texture texture="q"/></diffuse>'
    text = dae(quad, sources=source("uv", UV, "ST"), shader=shader, libraries=image).partition("?>")[2]
    assert len(load(tmp_path / "a.dae", saved(text)).paint.textures) == 1
    assert area(load(tmp_path / "a.3mf", package(saved(model(square(f'name="{name}"')))))) == 4


@pytest.mark.parametrize("name", ["trailing-nul.dae", "shift-jis.dae"])
def test_dae_files_as_makers_ship_them(name):
    np.testing.assert_array_equal(load(CAD / name).bounds, [(0, 0, 0), (1, 1, 1)])


def test_wrong_dae_counts(tmp_path):
    path = tmp_path / "a.dae"
    assert area(load(path, dae(QUAD.replace('count="1"', 'count="0"')))) == 4
    for content, warning in (
        (dae(QUAD.replace('count="1"', 'count="2"')), "fewer than it declares"),
        (dae(f'<triangles count="2">{VERTEX}<p>0 1 2</p></triangles>'), "fewer than it declares"),
        (dae().replace('"points-array">', '"points-array" count="12">7 '), "a number too many"),
    ):
        with pytest.warns(UserWarning, match=warning):
            load_mesh(write(path, content))


def test_3mf_places_components_from_other_parts(tmp_path):
    link = '<component objectid="1" p:path="/3D/Objects/a.model" transform="{}"/>'
    links = link.format("1 0 0 0 1 0 0 0 1 0 0 0") + link.format("0 2 0 -1 0 0 0 0 1 10 0 0")
    unbuilt = f'{square()}<object id="2"><components>{links}</components></object>'
    root = model(unbuilt, '<item objectid="2" transform="2 0 0 0 1 0 0 0 1 0 0 5"/>')
    mesh = load(tmp_path / "a.3mf", package(root, {"3D/Objects/a.model": model(square(), "")}))
    np.testing.assert_array_equal(mesh.bounds, [(-2, -2, 5), (22, 2, 5)])
    assert area(mesh) == 8 + 16


def test_3mf_colours_and_textures(tmp_path):
    bases = '<basematerials id="5"><base displaycolor="#0000FF"/><base displaycolor="#FF8000FF"/></basematerials>'
    colours = '<m:colorgroup id="6"><m:color color="#FF0000"/></m:colorgroup>'
    mesh = load(tmp_path / "a.3mf", package(model(bases + colours + square('pid="5" pindex="1"', 'pid="6" p1="0"'))))
    np.testing.assert_array_equal(grid(mesh)[[0, 3]], [ORANGE, RED])
    uv = "".join(f'<m:tex2coord u="{u}" v="{v}"/>' for u, v in UV)
    texture = f'<m:texture2d id="7" path="/3D/q.png"/><m:texture2dgroup id="8" texid="7">{uv}</m:texture2dgroup>'
    root = model(texture + square("", 'pid="8" p1="0" p2="1" p3="2"', 'pid="8" p1="0" p2="2" p3="3"'))
    assert_shows(load(tmp_path / "a.3mf", package(root, {"3D/q.png": png()})), QUADRANTS)


def test_3mf_refusals(tmp_path, monkeypatch):
    path = tmp_path / "a.3mf"
    assert "truncated" in refusal(path, package(model(square()))[:-30])
    assert "truncated" in refusal(path, package(model(square())[:-30]))
    assert "beamlattice" in refusal(path, package(model(square(), required="b")))
    nested = '<object id="{}"><components><component objectid="{}"/><component objectid="{}"/></components></object>'
    doubled = square() + "".join(nested.format(level + 1, level, level) for level in range(1, 41))
    assert f"{2**41:,} faces" in refusal(path, package(model(doubled, '<item objectid="41"/>')))
    assert "contains itself" in refusal(path, package(model(nested.format(1, 1, 1))))
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 2000)
    assert "limit is 2,000" in refusal(path, package(model(square()) + " " * 2000))


@pytest.mark.parametrize(
    ("kind", "body", "points", "expected"),
    [
        ("triangles", "<p>0 1 2 0 2 3</p>", CORNERS, 4),
        ("tristrips", "<p>0 1 3 2</p>", CORNERS, 4),
        ("trifans", "<p>0 1 2 3</p>", CORNERS, 4),
        ("polylist", "<vcount>8</vcount><p>0 1 2 3 4 5 6 7</p>", U_SHAPE, 7),
        ("polygons", "<p>0 1 2 3 4 5 6 7</p>", U_SHAPE, 7),
        ("polygons", "<ph><p>0 1 2 3</p><h>4 5 6 7</h></ph>", [*CORNERS, *np.divide(CORNERS, 2)], 3),
    ],
)
def test_dae_primitives(tmp_path, kind, body, points, expected):
    mesh = load(tmp_path / "a.dae", dae(f'<{kind} count="1">{VERTEX}{body}</{kind}><{kind} count="0"/>', points))
    assert area(mesh) == expected == normals(mesh)[:, 2].sum()


def test_dae_nodes_keep_the_files_frame_and_units(tmp_path):
    library = f'<library_nodes><node id="wide"><scale>2 1 1</scale>{INSTANCE}</node></library_nodes>'
    moves = "<matrix>1 0 0 10 0 1 0 0 0 0 1 0 0 0 0 1</matrix><rotate>0 0 1 90</rotate><translate>1 0 3</translate>"
    mesh = load(tmp_path / "a.dae", dae(node=f'{moves}<instance_node url="#wide"/>', libraries=library))
    np.testing.assert_allclose(mesh.bounds, [(9, -1, 3), (11, 3, 3)])


def test_dae_colours_and_textures(tmp_path):
    path = tmp_path / "a.dae"
    assert_shows(load(path, dae(shader="<diffuse><color>1 0.5 0 1</color></diffuse>")), ORANGE)
    glass = "<diffuse><color>1 0 0 1</color></diffuse><transparent><color>0 0 0 0.4</color></transparent>"
    assert_shows(load(path, dae(shader=glass)), (102, 0, 0))
    painted = QUAD.replace("<vcount>", '<input semantic="COLOR" source="#colours" offset="0"/><vcount>')
    assert_shows(load(path, dae(painted, sources=source("colours", [(1, 0.5, 0)] * 4, "RGB"))), ORANGE)

    write(tmp_path / "maps/my q.png", png())
    inputs = "".join(f'<input semantic="TEXCOORD" source="#uv{each}" offset="1" set="{each}"/>' for each in (0, 1))
    content = dae(
        QUAD.replace("<vcount>", f"{inputs}<vcount>").replace("0 1 2 3", "0 3 1 2 2 1 3 0"),
        sources=source("uv0", UV, "ST") + source("uv1", UV[::-1], "ST"),
        shader='<diffuse><texture texture="sampler" texcoord="UV"/></diffuse>',
        parameters='<newparam sid="surface"><surface><init_from>q</init_from></surface></newparam>'
        '<newparam sid="sampler"><sampler2D><source>surface</source></sampler2D></newparam>',
        libraries='<library_images><image id="q"><init_from>file:///C:/maps/my%20q.png</init_from></image></library_images>',
    )
    assert_shows(load(path, content), QUADRANTS)
    masked = content.replace("</diffuse>", '</diffuse><transparent><texture texture="q"/></transparent>')
    assert_shows(load(path, masked), QUADRANTS)
    for changed, warning in (
        (masked.replace("diffuse>", "specular>"), "opacity map"),
        (content.replace('texcoord="UV"/>', "><extra><rotateUV>90</rotateUV></extra></texture>"), "rotateUV"),
        (content.replace(BINDING, ""), "material m is not bound"),
    ):
        with pytest.warns(UserWarning, match=warning):
            load_mesh(write(path, changed))


def test_dae_warnings_and_refusals(tmp_path):
    path = tmp_path / "a.dae"
    skin = '<controller id="c"><skin source="#shape"/></controller>'
    with pytest.warns(UserWarning, match="bind pose"):
        assert area(load_mesh(write(path, dae(node='<instance_controller url="#c"/>', libraries=skin)))) == 4
    assert "truncated" in refusal(path, dae()[:-40])
    assert "another file" in refusal(path, dae(node='<instance_node url="other.dae#a"/>'))
    level = '<node id="n{0}"><instance_node url="#n{1}"/><instance_node url="#n{1}"/></node>'
    doubled = "".join(level.format(each, each + 1) for each in range(40)) + f'<node id="n40">{INSTANCE}</node>'
    assert "limit is 5,000,000" in refusal(path, dae(node='<instance_node url="#n0"/>', libraries=doubled))
