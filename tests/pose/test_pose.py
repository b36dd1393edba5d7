"""The estimator's interface and geometry, with a tiny untrained model. test_pose_accuracy.py has the trained one."""

import io
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from scipy.spatial.transform import Rotation

from capsie_hub import CapsIEError, PoseEstimator, SearchSettings
from capsie_hub.cli import main
from capsie_hub.mesh import TriangleMesh, render
from capsie_hub.pose.alignment.fitting import Matches, robust_fit
from capsie_hub.pose.alignment.outline import Edges
from capsie_hub.pose.cameras.exif import assumed_camera
from capsie_hub.pose.cameras.geometry import Photograph, degrees_between, rigid, transform
from capsie_hub.pose.found import AXIS_COLOURS, OUTLINE_COLOURS, Pose
from capsie_hub.pose.inputs import checked_mask
from capsie_hub.pose.search.pipeline import find_in_box
from capsie_hub.pose.search.proposing import poses_filling_box
from capsie_hub.pose.target.colours import FrameColours, mesh_colours, mesh_histogram
from capsie_hub.pose.target.shape import Shape
from helpers.paths import ROOT
from helpers.pose_samples import INTRINSICS, SHORT_SEARCH, SIZE, bracket, photograph, placed, tiny_model, write_mesh

TRUTH = placed(1)
IMAGE, MASK, BOX = photograph(TRUTH)
CAMERA = ["--intrinsics", "300", "305", "158.5", "121"]


@pytest.fixture(scope="module")
def estimator():
    return PoseEstimator(tiny_model(), bracket(), templates=8, settings=SHORT_SEARCH)


@pytest.fixture(scope="module")
def found(estimator):
    return estimator.estimate(IMAGE, box=BOX, intrinsics=INTRINSICS)


def encoded(image, form="PNG", *, orientation=1, **tags):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    if tags:
        exif[ExifTags.IFD.Exif] = {ExifTags.Base[name]: value for name, value in tags.items()}
    image.save(file := io.BytesIO(), form, exif=exif.tobytes())
    return file.getvalue()


def test_the_fields_describe_one_pose(found):
    assert Rotation.from_quat(found.rotation).as_matrix() == pytest.approx(found.matrix[:3, :3])
    assert found.translation.tolist() == found.matrix[:3, 3].tolist()
    rays = transform(found.matrix, bracket().vertices) @ INTRINSICS.T
    edges = rays[:, :2] / rays[:, 2:] + 0.5
    assert found.box == pytest.approx([*edges.min(0), *edges.max(0)])
    assert json.loads(json.dumps(found.to_dict()))["intrinsics_from"] == "given"


def test_the_answer_is_in_the_files_own_frame_and_units(found, tmp_path):
    mesh = bracket()
    change = rigid(Rotation.random(random_state=5).as_matrix(), (3000, -500, 90))
    in_metres = TriangleMesh(transform(change, mesh.vertices) / 1000, mesh.faces, mesh.colours)
    other = PoseEstimator(tiny_model(), in_metres, templates=8, settings=SHORT_SEARCH).estimate(
        IMAGE, box=BOX, intrinsics=INTRINSICS
    )
    assert 1000 * transform(other.matrix, in_metres.vertices) == pytest.approx(
        transform(found.matrix, mesh.vertices), abs=1
    )
    for name in ("a.ply", "another name.ply"):
        from_file = PoseEstimator(tiny_model(), write_mesh(mesh, tmp_path / name), templates=8, settings=SHORT_SEARCH)
        assert from_file.estimate(IMAGE, box=BOX, intrinsics=INTRINSICS).matrix == pytest.approx(found.matrix)


def test_a_crop_shows_a_point_where_its_window_projects_it():
    pixels = np.zeros((3000, 4000, 3), np.uint8)
    pixels[500:520, 3300:3320] = 255
    picture = Photograph(Image.fromarray(pixels), np.array([[2000, 0, 1990], [0, 2100, 1510], [0, 0, 1.0]]))
    window = picture.place((3000, 400, 3700, 1000)).window
    crop = picture.crop(window, 100)[..., 0].astype(float)
    seen = [(crop.sum(axis) @ np.arange(100)) / crop.sum() for axis in (0, 1)]
    ray = np.array([(3309.5 - 1990) / 2000, (509.5 - 1510) / 2100, 1])
    assert seen == pytest.approx((window.project(ray) + 1) * 50 - 0.5, abs=0.1)


def test_a_fit_ignores_wrong_matches():
    rng = np.random.default_rng(0)
    points = rng.uniform(-0.6, 0.6, (60, 3))
    truth = rigid(Rotation.random(random_state=0).as_matrix(), (2, -1, 8))
    window = Shape(bracket()).window(truth)
    places = window.project(transform(truth, points))
    places[:12] = rng.uniform(-1, 1, (12, 2))
    start = rigid(Rotation.from_euler("y", 15, degrees=True).as_matrix() @ truth[:3, :3], (2.3, -1, 9))
    matches = Matches(points, places, np.tile(np.eye(2), (60, 1, 1)))
    assert robust_fit(start, [matches], window, [0.3, 0.2, 0.1, 0.05, 0.03, 0.03]) == pytest.approx(truth, abs=0.01)


def test_a_term_of_another_kind_settles_what_the_matches_leave_free():
    """One match cannot tell the distance, and one depth cannot tell the direction."""
    truth = rigid(np.eye(3), (2, -1, 8))
    window = Shape(bracket()).window(truth)
    centre = np.zeros((1, 3))
    seen = Matches(centre, window.project(transform(truth, centre)), np.eye(2)[None])
    depth = SimpleNamespace(
        points=centre,
        precisions=np.ones((1, 1, 1)),
        linearised=lambda in_camera, _: (8 - in_camera[:, 2:], np.array([[[0, 0, 1.0]]])),
    )
    start = rigid(np.eye(3), (2.3, -1, 8.6))
    assert robust_fit(start, [seen, depth], window, [2] * 6) == pytest.approx(truth, abs=1e-3)
    assert robust_fit(start, [seen], window, [2] * 6)[2, 3] > 8.5


def test_the_box_and_then_the_outline_give_the_true_pose():
    shape = Shape(bracket())
    picture = Photograph(IMAGE, INTRINSICS)
    place = picture.place(BOX)
    rotation = Rotation.from_euler("x", 8, degrees=True).as_matrix() @ TRUTH[:3, :3] @ shape.axes.T
    pose = poses_filling_box((place.window.turn @ rotation)[None], shape.hull, place)[0]
    edges = Edges(picture, place.window, shape.draw(pose, place.window).mask)
    for stride in (0.036, 0.027, 0.018, 0.013):
        pose = robust_fit(
            pose, [edges.matches(shape.draw(pose, place.window), stride)], place.window, [0.1, 0.05, 0.04]
        )
    assert degrees_between(shape.camera_from_mesh(pose), TRUTH) < 2
    assert np.linalg.norm(shape.camera_from_mesh(pose)[:3, 3] - TRUTH[:3, 3]) < 6  # of 420 mm


def test_colours_mark_the_object_and_a_grey_mesh_has_none():
    mesh = bracket()
    frame = FrameColours(IMAGE)
    chances = frame.chances(mesh_histogram(mesh_colours(Shape(mesh))), np.array(IMAGE)).numpy()
    assert chances[MASK].mean() > 0.5 and chances[~MASK].max() < 0.05
    assert not mesh_histogram(mesh_colours(Shape(TriangleMesh(mesh.vertices, mesh.faces)))).any()


def test_black_counts_as_a_colour():
    mesh = bracket()
    black = Shape(TriangleMesh(mesh.vertices, mesh.faces, np.full(3, 0.1)))
    assert mesh_histogram(mesh_colours(black)).sum() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(("up", "axis"), [("z", (0, 0, 1)), ("-y", (0, -1, 0))])
def test_up_keeps_the_object_from_standing_on_its_head(up, axis):
    ready = PoseEstimator(tiny_model(), bracket(), up=up, templates=8, settings=SHORT_SEARCH)._target
    picture = Photograph(IMAGE, INTRINSICS)
    ranked = ready.shape.camera_from_mesh(find_in_box(ready, picture, picture.place(BOX)).stages["ranked"])
    _, down, away = picture.place(BOX).window.turn @ ranked[:3, :3] @ axis
    assert down + away < -0.1


def test_threads_and_a_saved_copy_give_the_same_answer(estimator, found, tmp_path):
    loaded = PoseEstimator.load(estimator.save(tmp_path / "saved"))
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda _: loaded.estimate(IMAGE, box=BOX, intrinsics=INTRINSICS), range(3)))
    assert [answer.to_dict() for answer in answers] == [found.to_dict()] * 3
    with pytest.raises(FileExistsError):
        estimator.save(tmp_path / "saved")
    config = tmp_path / "saved/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"format_version": 99}))
    with pytest.raises(CapsIEError, match="99"):
        PoseEstimator.load(tmp_path / "saved")


def test_settings_are_checked_and_saved_and_can_be_replaced_on_loading(estimator, tmp_path):
    folder = estimator.save(tmp_path / "saved")
    assert PoseEstimator.load(folder).settings == SHORT_SEARCH
    assert PoseEstimator.load(folder, settings=SearchSettings(rounds=3)).settings == SearchSettings(rounds=3)
    for wrong in ({"looks": 0}, {"rounds": 1.5}, {"refine_size": 10}, {"places": True}):
        with pytest.raises(CapsIEError, match="Give a whole number from"):
            SearchSettings(**wrong)


def test_a_pose_outside_the_range_of_distances_has_no_confidence(estimator, found):
    inside = estimator.estimate(IMAGE, box=BOX, intrinsics=INTRINSICS, distance=(200, 900))
    assert inside.to_dict() == found.to_dict() and inside.confidence > 0
    outside = estimator.estimate(IMAGE, box=BOX, intrinsics=INTRINSICS, distance=(2000, 9000))
    assert (outside.confidence, outside.alternatives) == (0, ())


@pytest.mark.parametrize("colour", ["#ffa500", "Orange", (255, 165, 0), (1.0, 165 / 255, 0.0)])
def test_a_colour_replaces_the_meshs_own(estimator, colour):
    painted = PoseEstimator(estimator.model, bracket(), colour=colour, templates=1).mesh
    assert np.abs(255 * painted.colours - (255, 165, 0)).max() < 1e-3


@pytest.mark.parametrize("side", [0, 1e-3])
def test_a_stray_face_does_not_change_the_shapes_frame(side):
    mesh = bracket()
    stray = TriangleMesh([*mesh.vertices, *(1600 + side * np.eye(3))], [*mesh.faces, len(mesh.vertices) + np.arange(3)])
    assert Shape(stray).shape_from_mesh == pytest.approx(Shape(mesh).shape_from_mesh, abs=1e-5)
    assert Shape(stray).hull == pytest.approx(Shape(mesh).hull, abs=1e-5)


def test_the_box_refers_to_the_upright_picture(estimator, found):
    sideways = encoded(IMAGE.transpose(Image.Transpose.ROTATE_90), orientation=6)
    assert estimator.estimate(io.BytesIO(sideways), box=BOX, intrinsics=INTRINSICS).to_dict() == found.to_dict()


@pytest.mark.parametrize(
    ("tags", "focal", "source"),
    [
        ({"FocalLengthIn35mmFilm": 50}, 50 * 400 / 43.267, "exif"),
        ({"FocalLength": 8.0, "FocalPlaneXResolution": 2540.0, "ExifImageWidth": 640}, 400, "exif"),  # since halved
        ({"FocalLength": 8.0}, 30 * 400 / 43.267, "guess"),
        ({"FocalLengthIn35mmFilm": 0}, 30 * 400 / 43.267, "guess"),
    ],
)
def test_the_focal_length_comes_from_exif_or_a_guess(tags, focal, source):
    camera = assumed_camera(encoded(IMAGE, "JPEG", **tags), SIZE)
    assert camera.source == source
    assert camera.intrinsics == pytest.approx(np.array([[focal, 0, 159.5], [0, focal, 119.5], [0, 0, 1]]), rel=1e-4)


def test_every_form_of_a_mask_reads_alike():
    cut_out = np.dstack([np.zeros_like(np.array(IMAGE)), 255 * MASK.astype(np.uint8)])
    sideways = encoded(Image.fromarray(cut_out).transpose(Image.Transpose.ROTATE_90), orientation=6)
    ones = encoded(Image.fromarray(MASK.astype(np.uint8)))
    specked = MASK.copy()
    specked[2, 3] = True
    for form in (
        MASK,
        specked,
        io.BytesIO(ones),
        0.9 * MASK,
        torch.tensor(MASK)[None],
        Image.fromarray(MASK),
        ones,
        cut_out,
        sideways,
    ):
        image, box = checked_mask(form, SIZE)
        assert np.array_equal(np.array(image) > 0, MASK) and box == BOX


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"box": (100, 80, 40, 50)}, "is empty"),
        ({"box": (0.1, 0.2, 0.8, 0.9)}, "not as fractions"),
        ({"box": (400, 0, 500, 100)}, "lies outside"),
        ({"box": (0, 0, np.nan, 9)}, "NaN"),
        ({"box": (1, 2, 3)}, "four numbers"),
        ({"box": BOX, "mask": MASK}, "one of them"),
        ({"mask": MASK & False}, "mask is empty"),
        ({"mask": MASK.T}, "is 240 x 320"),
        ({"mask": MASK + 1}, "several labels"),
        ({"distance": (900, 300)}, "in that order"),
        ({"distance": 500}, "the nearest and the furthest"),
        ({"distance": (0.3, 1.5)}, "Give it in the mesh's units"),
        ({"intrinsics": INTRINSICS.T}, "transposed"),
        ({"intrinsics": (4.2, 4.2, 160, 120)}, "not in millimetres"),
        ({"intrinsics": (1e12, 1e12, 160, 120)}, "impossible"),
        ({"intrinsics": (-300, 300, 160, 120)}, "impossible"),
    ],
)
def test_bad_input_is_explained(estimator, options, message):
    with pytest.raises(CapsIEError, match=message):
        estimator.estimate(IMAGE, **options)


@pytest.mark.parametrize(
    ("projector", "mesh", "options", "message"),
    [
        ("capsule", bracket(), {}, "Use capsie-dino"),
        ("geometric", TriangleMesh(np.eye(3), [[0, 1, 2]]), {}, "flat"),
        ("geometric", TriangleMesh(np.eye(3), [[0, 1, 1]]), {}, "empty"),
        ("geometric", np.eye(3), {}, "Give a path"),
        ("geometric", bracket(), {"colour": "#12"}, "a code such as"),
        ("geometric", bracket(), {"colour": (300, 0, 0)}, "integers to 255"),
        ("geometric", bracket(), {"up": "w"}, "an axis such as"),
        ("geometric", bracket(), {"templates": 0}, "from 1 to"),
        ("geometric", bracket(), {"settings": {"looks": 2}}, "Give capsie_hub.SearchSettings"),
    ],
)
def test_a_bad_model_or_mesh_is_explained(projector, mesh, options, message):
    with pytest.raises(CapsIEError, match=message):
        PoseEstimator(tiny_model(projector), mesh, **options)


def test_a_missing_extra_is_named():
    script = "import sys; sys.modules['scipy'] = sys.modules['numba'] = None; from capsie_hub import PoseEstimator"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert "pip install '.[mesh]'" in done.stderr.splitlines()[-1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [(1, 1), (400, 3), (64, 48)])
def test_a_blank_picture_of_any_size_gives_a_finite_pose(estimator, size):
    assert np.isfinite(estimator.estimate(Image.new("RGB", size)).matrix).all()


def test_the_overlay_draws_the_outline_and_the_axes_on_a_copy(estimator):
    blank = Image.new("RGB", SIZE)
    pixels = np.array(estimator.overlay(blank, Pose(TRUTH, BOX, 0.9, INTRINSICS, "given", SIZE)))
    is_outline = (pixels == OUTLINE_COLOURS[True]).all(2)
    assert Image.fromarray(is_outline).getbbox() == pytest.approx(np.add(BOX, (-1, -1, 1, 1)), abs=1)
    assert not (is_outline & render(bracket(), TRUTH, INTRINSICS, SIZE).mask).any()
    assert all((pixels == colour).all(2).any() for colour in AXIS_COLOURS)
    assert blank.getbbox() is None


@pytest.fixture
def workspace(estimator, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    estimator.save("saved")
    for folder in ("frames", "masks"):
        Path(folder).mkdir()
    for name in ("1", "2"):
        IMAGE.save(f"frames/{name}.png")
        Image.fromarray(MASK).save(f"masks/{name}.png")


def test_the_command_writes_poses_and_overlays(workspace, found, capsys):
    main(["pose", "saved", "frames", "--box", *map(str, BOX), *CAMERA, "--out", "poses.json", "--overlay", "drawn"])
    written = json.loads(Path("poses.json").read_text())
    assert written["format_version"] == 1
    for name, pose in zip("12", written["poses"], strict=True):
        assert pose.items() >= {"image": str(Path(f"frames/{name}.png")), **found.to_dict()}.items()
    assert sorted(path.name for path in Path("drawn").glob("*.jpg")) == ["1-pose.jpg", "2-pose.jpg"]
    assert "approximate" not in capsys.readouterr().err


def test_the_command_prepares_a_mesh_and_says_when_it_guesses_the_lens(workspace, capsys):
    tiny_model().save_pretrained("model")
    write_mesh(bracket(), "part.ply")
    main(["pose", "part.ply", "frames/1.png", "--mask", "masks", "--model", "model", "--up", "z", "--save", "kept"])
    assert "guessed (30 mm on 35 mm film), so the distance is approximate" in capsys.readouterr().err
    assert PoseEstimator.load("kept")._target.up is not None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--out", "masks/1.png"], "already exists"),
        (["--out", "frames/1.png", "--overwrite"], "is an input"),
        (["--out", "saved/config.json", "--overwrite"], "not a capsie-poses file"),
        (["--out", "poses.txt"], "writes JSON"),
        (["--out", "kept/config.json", "--save", "kept", "--overwrite"], "clashes"),
        (["--out", "a.json", "--overlay", "a.json"], "clashes"),
        (["--overlay", "drawn.png"], "takes a folder"),
        (["--overlay", "saved/config.json"], "takes a folder"),
        (["--up", "z"], "its own model and up axis"),
        (["--mask", "masks", "--box", "1", "2", "30", "40"], "Give one of them"),
        (["--box", "900", "900", "990", "990"], "1.png: The box"),
    ],
)
def test_the_command_refuses_what_it_would_ignore_or_destroy(workspace, capsys, flags, message):
    with pytest.raises(SystemExit):
        main(["pose", "saved", "frames", *flags])
    assert message in capsys.readouterr().err


def test_an_empty_mask_stops_the_command_before_it_writes_or_is_skipped(workspace, capsys):
    Image.new("L", SIZE).save("masks/2.png")
    command = ["pose", "saved", "frames", "--mask", "masks", "--out", "p.json", "--overlay", "drawn", "--save", "kept"]
    with pytest.raises(SystemExit):
        main(command)
    assert "2.png: The mask is empty" in capsys.readouterr().err
    main([*command, "--skip-unreadable"])
    assert [pose["image"] for pose in json.loads(Path("p.json").read_text())["poses"]] == [str(Path("frames/1.png"))]
