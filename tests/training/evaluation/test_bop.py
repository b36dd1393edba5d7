import json
import shutil

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from capsie_hub import CapsIEError, SearchSettings
from capsie_hub.pose.cameras.geometry import degrees_between, look_at, rigid, transform
from capsie_hub.pose.search.pipeline import Hypothesis
from capsie_hub.pose.target.templates import upright_views
from capsie_train.cli import main
from capsie_train.data.readers.bop_files import Benchmark
from capsie_train.data.sources import open_views
from capsie_train.evaluation.bop import errors, proposals, report
from capsie_train.evaluation.bop import poses as estimation
from helpers.pose_samples import INTRINSICS, SHORT_SEARCH, bracket, placed, tiny_model, write_bop

HALF_TURN = np.diag([-1.0, -1, 1, 1])
CUBE = np.array([[x, y, z] for x in (-10, 10) for y in (-10, 10) for z in (-10, 10)], dtype=float)
FAR = rigid(np.eye(3), (0, 0, 310))
NO_SYMMETRY = np.eye(4)[None]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_bop(tmp_path_factory.mktemp("sets") / "toy", [placed(n) for n in range(4)], visibility=[1, 0.5, 0, 1])


def test_views_are_the_well_visible_instances_as_a_turned_camera_sees_them(data):
    views = open_views([data], "all", image_size=32)
    assert (list(views.names), views.view_counts.tolist()) == (["obj_000007"], [2])
    read = views.read(0)
    assert read.images.shape == (2, 32, 32, 3)
    is_object = np.abs(read.images[0].astype(int) - 128).max(2) > 30
    assert max(is_object.any(0).sum(), is_object.any(1).sum()) == pytest.approx(32 / 1.15, abs=1.5)
    found = Rotation.from_quat(read.rotations[1]).as_matrix()
    assert degrees_between(found, look_at(np.array([60.0, -30, 420])) @ placed(3)[:3, :3]) < 2
    assert degrees_between(found, placed(3)) > 7


def test_the_fingerprint_follows_the_content_and_not_the_place(data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "copy")
    before = open_views([data], "all", image_size=32).fingerprint
    assert open_views([copy / "test"], "all", image_size=32).fingerprint == before
    shutil.copy(copy / "test/000002/rgb/000001.png", copy / "test/000002/rgb/000000.png")
    assert open_views([copy], "all", image_size=32).fingerprint != before


def test_targets_come_from_the_list_or_else_from_visibility(data, tmp_path):
    assert [frame.image_id for frame in Benchmark(data).frames()] == [0, 1, 3]
    assert [frame.image_id for frame in Benchmark(data / "test").frames(every=2)] == [0, 3]
    copy = shutil.copytree(data, tmp_path / "copy")
    target = {"scene_id": 2, "im_id": 1, "obj_id": 7, "inst_count": 1}
    (copy / "test_targets_bop19.json").write_text(json.dumps([target]))
    assert [frame.image_id for frame in Benchmark(copy).frames()] == [1]
    (copy / "test_targets_bop19.json").write_text(json.dumps([target, target | {"scene_id": 3}]))
    with pytest.raises(CapsIEError, match="image 1 of scene 3"):
        Benchmark(copy).frames()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("scene_gt_info.json", None, "scene_gt_info.json is missing"),
        ("rgb/000001.png", None, "no image 000001"),
        ("scene_camera.json", "{", "does not follow BOP's format"),
        ("scene_camera.json", '{"0": {}}', "'cam_K' is missing"),
    ],
)
def test_a_damaged_data_set_is_explained(data, tmp_path, name, content, message):
    path = shutil.copytree(data, tmp_path / "copy") / "test/000002" / name
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(CapsIEError, match=message):
        open_views([tmp_path / "copy"], "all", image_size=32)


def test_a_continuous_symmetry_turns_about_its_offset_axis(tmp_path):
    facts = {
        "symmetries_discrete": [np.diag([1.0, -1, -1, 1]).ravel().tolist()],
        "symmetries_continuous": [{"axis": [0, 0, 1], "offset": [5, 0, 0]}],
    }
    symmetries = Benchmark(write_bop(tmp_path, [placed(0)], facts=facts)).symmetries(7)
    assert symmetries.shape == (630, 4, 4)
    assert transform(symmetries, np.array([[5.0, 0, 0]])) == pytest.approx(np.broadcast_to([5, 0, 0], (630, 1, 3)))
    turned = rigid(Rotation.from_euler("z", 77, degrees=True).as_matrix())
    assert errors.rotation_error(turned, np.eye(4), symmetries) < 0.6


def test_errors_match_values_worked_out_by_hand():
    shifted = rigid(np.eye(3), (3, 4, 310))
    mssd, mspd = errors.mssd_and_mspd(shifted, FAR, NO_SYMMETRY, CUBE, INTRINSICS)
    # The nearest corners are 300 away, so they move by 3 * 300 / 300 and 4 * 305 / 300 pixels.
    assert (mssd, mspd) == pytest.approx((5, np.hypot(3, 4 * 305 / 300)))
    turned = FAR @ HALF_TURN
    assert errors.mssd_and_mspd(turned, FAR, NO_SYMMETRY, CUBE, INTRINSICS)[0] == pytest.approx(np.hypot(20, 20))
    assert errors.rotation_error(turned, FAR, NO_SYMMETRY) == pytest.approx(180)
    both = np.stack([np.eye(4), HALF_TURN])
    assert errors.mssd_and_mspd(turned, FAR, both, CUBE, INTRINSICS).tolist() == [0, 0]
    assert errors.rotation_error(FAR, FAR * 0.99, NO_SYMMETRY) == pytest.approx(0, abs=1e-5)


def test_each_estimate_finds_at_most_one_instance():
    assert errors.recalled(np.array([[12.0]]), errors.MSPD_THRESHOLDS).tolist() == [0.8]
    assert errors.recalled(np.array([[10.0]]), errors.MSPD_THRESHOLDS).tolist() == [0.8]  # strictly below
    assert errors.recalled(np.array([[1.0, 2], [1, 32]]), errors.MSPD_THRESHOLDS).tolist() == [1, 0.4]
    assert errors.recalled(np.zeros((0, 2)), errors.MSPD_THRESHOLDS).tolist() == [0, 0]


def pixel_rivals(images):
    pixels = torch.nn.functional.adaptive_avg_pool2d(torch.from_numpy(images).permute(0, 3, 1, 2).float(), 16)
    return dict.fromkeys([proposals.PIXELS, "patches"], pixels.flatten(2).mT)


def test_proposals_are_scored_in_the_turned_camera_with_symmetries(tmp_path, monkeypatch, capsys):
    """The pictures show templates' own views, far off the axis, so matching pixels must give no error."""
    turn = look_at(np.array([0.3, -0.1, 1])).T
    centre = bracket().vertices.mean(0)
    poses = [rigid(turn @ view, turn @ ((0, 0, 500) - view @ centre)) for view in upright_views(6)[1:4]]
    root = write_bop(tmp_path / "toy", poses, facts={"symmetries_discrete": [HALF_TURN.ravel().tolist()]})
    truth = json.loads((root / "test/000002/scene_gt.json").read_text())
    truth["0"][0]["cam_R_m2c"] = (poses[0] @ HALF_TURN)[:3, :3].ravel().tolist()
    (root / "test/000002/scene_gt.json").write_text(json.dumps(truth))
    monkeypatch.setattr(proposals, "rival_features", pixel_rivals)
    model = tiny_model("capsule").save_pretrained(tmp_path / "model")
    flags = ["--bop", str(root), "--bop-task", "proposals", "--bop-templates", "6", "--out", str(tmp_path / "out")]
    main(["evaluate", str(model), *flags])
    results = json.loads((tmp_path / "out/bop-proposals.json").read_text())
    assert (results["targets"], list(results["methods"])) == (3, [proposals.GALLERY, proposals.PIXELS, "patches"])
    for rival in (proposals.PIXELS, "patches"):
        assert results["methods"][rival]["median_degrees"] < 1.5
        assert results["methods"][rival]["within_15"] == 1
    assert "true boxes were used" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--bop-every", "4"], "Add --bop"),
        (["--bop-fast"], "Add --bop"),
        (["--bop", ".", "--bop-task", "proposals", "--bop-colourless"], "--bop-colourless does not"),
        (["--bop", ".", "--data", "builtin"], "--data does not apply"),
    ],
)
def test_no_flag_is_ignored(tmp_path, capsys, flags, message):
    with pytest.raises(SystemExit):
        main(["evaluate", "capsie-32.v1", "--out", str(tmp_path), *flags])
    assert message in capsys.readouterr().err


def test_the_estimators_stages_are_scored_and_written_as_bops_csv(data, tmp_path, monkeypatch, capsys):
    """The answers for frames 0, 1 and 3 are right, 12 mm too far, and turned by 90 degrees with little confidence."""
    quarter_turn = rigid(Rotation.from_euler("x", 90, degrees=True).as_matrix())
    answers = [placed(0), rigid(np.eye(3), (0, 0, 12)) @ placed(1), placed(3) @ quarter_turn]
    queue = list(zip(answers, (0.9, 0.8, 0.1), strict=True))

    def in_box(target, photograph, box):
        answer, confidence = queue.pop(0)
        pose = np.diag([*[1 / target.shape.radius] * 3, 1]) @ answer @ np.linalg.inv(target.shape.shape_from_mesh)
        return Hypothesis(pose, confidence, [], {"proposed": pose @ HALF_TURN})

    monkeypatch.setattr(estimation, "find_one", in_box)
    model = tiny_model().save_pretrained(tmp_path / "model")
    main(["evaluate", str(model), "--bop", str(data), "--bop-templates", "2", "--workers", "1", "--out", str(tmp_path)])
    results = json.loads((tmp_path / "bop-boxes.json").read_text())
    assert (results["targets"], results["well_visible_targets"]) == (3, 2)
    assert [(row["targets"], row["right"]) for row in results["calibration"]] == [(1, 0), (0, 0), (0, 0), (2, 2)]
    final = results["stages"]["outlined"]
    # 12 mm is 0.11 diameters, which passes 8 thresholds of 10, and it moves no vertex by 5 pixels.
    assert [final["mssd_recall"], final["mspd_recall"]] == pytest.approx([1.8 / 3, 2 / 3])
    assert [final["median_degrees"], final["within_15"]] == pytest.approx([45, 0.5], abs=0.01)
    assert results["stages"]["proposed"]["within_30"] == 0
    header, *rows = (line.split(",") for line in (tmp_path / "capsie-true-boxes_toy-test.csv").read_text().splitlines())
    assert header == ["scene_id", "im_id", "obj_id", "score", "R", "t", "time"]
    assert rows[1][:4] == ["2", "1", "7", "0.8"]
    rotation, translation = (np.array(cell.split(), float) for cell in rows[1][4:6])
    assert rigid(rotation.reshape(3, 3), translation) == pytest.approx(answers[1])
    printed = capsys.readouterr().out
    assert "true boxes were used" in printed and "VSD is left out" in printed


def test_a_search_never_sees_the_true_boxes(data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(SearchSettings, "fast", lambda: SHORT_SEARCH)
    searched = []
    find_one = estimation.find_one
    monkeypatch.setattr(estimation, "find_one", lambda *args: searched.append(args) or find_one(*args))
    model = tiny_model().save_pretrained(tmp_path / "model")
    flags = ["--bop-task", "search", "--bop-every", "2", "--bop-templates", "4", "--workers", "2"]
    flags += ["--bop-fast", "--bop-colourless"]
    threads = torch.get_num_threads()
    main(["evaluate", str(model), "--bop", str(data), *flags, "--out", str(tmp_path)])
    assert torch.get_num_threads() == threads
    for target, _, box in searched:
        assert box is None and target.settings == SHORT_SEARCH and target.shape.is_colourless
    rows = (tmp_path / "capsie_toy-test.csv").read_text().splitlines()[1:]
    assert [row.split(",")[1] for row in rows] == ["0", "3"]
    assert list(json.loads((tmp_path / "bop-search.json").read_text())["stages"]) == list(report.STAGES)
    assert "No boxes were used" in capsys.readouterr().out
