"""OBJ and MTL, and the polygons that all formats share."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from capsie_hub.mesh import load_mesh
from helpers.mesh_samples import (
    BLUE,
    CORNERS,
    GREEN,
    GREY,
    NOTHING,
    ORANGE,
    QUADRANTS,
    RED,
    SAMPLES,
    UV,
    YELLOW,
    area,
    assert_shows,
    grid,
    lines,
    load,
    normals,
    png,
    refusal,
    write,
)

SQUARE = lines(CORNERS, "v ") + lines(UV, "vt ")
POSTER = f"mtllib a.mtl\n{SQUARE}usemtl paint\nf 1/1 2/2 3/3 4/4\n"


def poster(folder, material):
    write(folder / "a.mtl", f"newmtl paint\n{material}\n")
    return write(folder / "a.obj", POSTER)


@pytest.mark.parametrize(
    ("name", "colours"),
    [
        ("no-usemtl/no-usemtl.obj", QUADRANTS),
        ("gazebo/mug/meshes/model.obj", QUADRANTS),
        ("mtl-subfolder/part.obj", QUADRANTS),
        ("map-scale/map-scale.obj", GREEN),
        ("vertex-colour-with-mtl/vertex-colour-with-mtl.obj", ORANGE),
        ("vertex-colour-255.obj", ORANGE),
        ("utf16.obj", GREY),
    ],
)
def test_samples(name, colours):
    assert_shows(load(SAMPLES / name), colours)


def test_concave_and_interleaved_samples():
    assert area(load(SAMPLES / "concave-u.obj")) == 7
    assert_shows(load(SAMPLES / "negative-interleaved.obj"), [GREY, NOTHING, GREY], 3, 1)


def test_random_polygons_keep_their_area_and_their_side(tmp_path):
    rng = np.random.default_rng(0)
    keyhole = [(0, 0), (4, 0), (4, 4), (0, 4), (0, 0), (1, 1), (1, 3), (3, 3), (3, 1), (1, 1)]
    outlines = [np.array(keyhole), np.array([(0, 0), (1, 0), (2, 0), (2, 2), (1, 1), (1, 1), (0, 2)])]
    for count in [4] * 30 + list(range(5, 40)):
        angles = (np.arange(count) + 0.9 * rng.random(count)) * 2 * np.pi / count
        outlines.append(rng.uniform(0.05, 1, (count, 1)) * np.stack([np.cos(angles), np.sin(angles)], 1))
    for outline in outlines:
        turn = Rotation.random(random_state=rng)
        points = turn.apply(np.pad(np.roll(outline, rng.integers(9), 0), ((0, 0), (0, 1)))) + 100
        mesh = load(tmp_path / "a.obj", lines(points, "v ") + lines([range(1, len(points) + 1)], "f "))
        x, y = outline.T
        expected = (x @ np.roll(y, -1) - y @ np.roll(x, -1)) / 2
        assert area(mesh) == expected
        np.testing.assert_allclose(normals(mesh).sum(0), turn.apply((0, 0, expected)), atol=1e-6)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace(" ", "\t"),
        lambda text: "  " + text.replace("\n", " \n \t"),
        lambda text: "\ufeff" + text,
        lambda text: "\ufeff" + text.replace("\n", "\n\ufeff", 1),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.strip(),
        lambda text: text.replace(" 1 ", " 1,0 "),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.replace("paint", "peinture dorée").encode("latin-1"),
        lambda text: text.replace("\n", " # a remark\n"),
        lambda text: "# C:\\models\\\n" + text.replace(" 3/3", " \\\n 3/3"),
        lambda text: text.replace("1/1 2/2 3/3 4/4", "-4/-4/1 -3/-3/1 -2/-2/1 -1/-1/1\nl 1 2\np 1\nvn 0 0 1"),
        lambda text: text.replace("4/4", "4/4\nv 9 9 9 1\no next\nvt 1\nf 1//1 1//1 2//1\nf 1 1 2"),
    ],
)
def test_spellings_of_one_file(tmp_path, change):
    write(tmp_path / "q.png", png())
    write(tmp_path / "a.mtl", change("newmtl paint\nKd 0 0 0\nmap_Kd q.png\n"))
    mesh = load(tmp_path / "a.obj", change(POSTER))
    assert area(mesh) == 4
    assert_shows(mesh, QUADRANTS)


@pytest.mark.parametrize("names", ["one.mtl\nmtllib my two.mtl", "one.mtl my two.mtl", '"one.mtl" "my two.mtl"'])
def test_several_libraries(tmp_path, names):
    write(tmp_path / "one.mtl", "newmtl a\nKd 1 0 0")
    write(tmp_path / "my two.mtl", "newmtl b\nKd 0 0 1")
    mesh = load(tmp_path / "a.obj", f"mtllib {names}\n{SQUARE}usemtl a\nf 1 2 3\nusemtl b\nf 1 3 4")
    np.testing.assert_array_equal(grid(mesh)[[0, 3]], [BLUE, RED])


@pytest.mark.parametrize(
    ("statement", "place"),
    [
        ("my q.png", "mesh/my q.png"),
        ("my%20q.png", "mesh/my q.png"),
        (r"Maps\Q.PNG", "mesh/maps/q.png"),
        (r"C:\Users\me\skins\q.png", "mesh/skins/q.png"),
        ("/home/me/q.png", "mesh/q.png"),
        ("q.png", "mesh/Textures/q.png"),
        ("q.png", "textures/q.png"),
        ("-blendu on -bm 0.5 -mm 0 1 -s 1 -clamp off 2 q.png", "mesh/2 q.png"),
    ],
)
def test_where_textures_are_found(tmp_path, statement, place):
    write(tmp_path / place, png())
    assert_shows(load(poster(tmp_path / "mesh", f"map_Kd {statement}")), QUADRANTS)


def test_an_absolute_path_is_followed(tmp_path):
    picture = write(tmp_path / "elsewhere/q.png", png())
    assert_shows(load(poster(tmp_path / "mesh", f"map_Kd {picture}")), QUADRANTS)


def test_map_options_and_opacity_maps(tmp_path):
    write(tmp_path / "q.png", png())
    write(tmp_path / "holes.png", png([[0, 255], [255, 255]]))
    assert_shows(load(poster(tmp_path, "map_Kd -o 0.5 q.png")), [GREEN, RED, YELLOW, BLUE])
    assert_shows(load(poster(tmp_path, "map_Kd -clamp on -o 0.5 q.png")), [GREEN, GREEN, YELLOW, YELLOW])
    assert_shows(load(poster(tmp_path, "map_Kd -clamp ON -o 0,5 q.png")), [GREEN, GREEN, YELLOW, YELLOW])
    assert_shows(load(poster(tmp_path, "map_Kd q.png\nmap_d holes.png")), [NOTHING, *QUADRANTS[1:]])


@pytest.mark.parametrize(
    ("material", "colour"),
    [
        ("Kd 1 0.5 0", ORANGE),
        ("kd 255 128 0", ORANGE),
        ("Kd 0.2", (51, 51, 51)),
        ("Kd 0 0 0\nKe 1 0.5 0", ORANGE),
        ("Kd 1 0 0\nd 0.4", (102, 0, 0)),
        ("Kd 1 0 0\nTr 0.6", (102, 0, 0)),
        ("Kd 1 0 0\nTr 1", RED),
    ],
)
def test_material_colours(tmp_path, material, colour):
    assert_shows(load(poster(tmp_path, material)), colour)


def test_vertex_colours_give_way_when_white_or_textured(tmp_path):
    write(tmp_path / "q.png", png())
    for material, painted, colours in (("Kd 1 0 0", "1 1 1", RED), ("map_Kd q.png", "0.5 0.5 0.5 1", QUADRANTS)):
        text = POSTER.replace(lines(CORNERS, "v "), lines([(*corner, painted) for corner in CORNERS], "v "))
        assert_shows(load(poster(tmp_path, material), text), colours)
    assert_shows(load(tmp_path / "zbrush.obj", f"{SQUARE}#MRGB {'ffff8000' * 4}\nf 1 2 3 4"), ORANGE)


@pytest.mark.parametrize(
    ("material", "extra", "warning"),
    [
        ("map_Kd gone.png", "", "gone.png is missing"),
        ("Kd spectral sky.rfl", "", "not RGB"),
        ("Kd 1 0.", "", "not RGB"),
        ("map_Kd q.png\nmap_d -s 2 2 q.png", "", "and not its own"),
        ("newmtl other\nmap_Kd q.png", "usemtl other\nf 1 2 3", "no texture coordinates"),
        ("", "usemtl other\nf 1 2 3", "other is not defined"),
        ("", "cstype bezier\nsurf 0 1 0 1 1 2 3 4", "free-form"),
    ],
)
def test_what_is_not_drawn_is_named(tmp_path, material, extra, warning):
    write(tmp_path / "q.png", png())
    with pytest.warns(UserWarning, match=warning):
        load_mesh(write(poster(tmp_path, material), POSTER + extra))


def test_an_empty_library_is_named(tmp_path):
    write(tmp_path / "a.mtl", "")
    with pytest.warns(UserWarning, match="paint is not defined"):
        load_mesh(write(tmp_path / "a.obj", POSTER))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (SQUARE + "f 1 2 3\nf 1 3", "truncated"),
        (SQUARE + "f 1/1 2/2 3/", "truncated"),
        (SQUARE + "v 1 0", "truncated"),
        (SQUARE + "f 0 1 2\n", "vertices that it does not have"),
        (SQUARE + "f -5 1 2\n", "vertices that it does not have"),
        ("v 0,5,0 0 0\n" + SQUARE + "f 1 2 3\n", "where numbers belong"),
    ],
)
def test_refusals(tmp_path, text, cause):
    assert cause in refusal(tmp_path / "a.obj", text)


@pytest.mark.parametrize("numbers", ["1 0 1 0", "0 1 0 1"])
def test_vertex_colours_after_a_weight_or_before_an_alpha(tmp_path, numbers):
    text = lines(CORNERS, "v ").replace("\n", f" {numbers}\n")
    assert_shows(load(tmp_path / "a.obj", f"{text}f 1 2 3 4\n"), GREEN)


def test_a_material_may_continue_on_the_next_line(tmp_path):
    assert_shows(load(poster(tmp_path, "Kd 0 \\\n 1 0")), GREEN)
