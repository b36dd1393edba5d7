"""The estimator with the trained model, which needs the backbone's download."""

import re
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image
from scipy.spatial.transform import Rotation

from capsie_hub import CapsIE, PoseEstimator, SearchSettings
from capsie_hub.cli import main
from capsie_hub.commands.pose import demo
from capsie_hub.mesh import TriangleMesh, render
from capsie_hub.pose.cameras.geometry import Photograph, degrees_between, rigid
from capsie_hub.pose.sample import load_pose_sample, sample_frames
from capsie_hub.pose.search.locating import FrameTokens, box_objects
from helpers.paths import FIXTURES
from helpers.pose_samples import INTRINSICS, SIZE, placed
from helpers.tiny import skip_offline

QUICK = SearchSettings(looks=4, candidates=3, finalists=1, frame_tokens=768, windows=6)


@pytest.fixture(scope="module")
def model():
    return skip_offline(CapsIE.from_pretrained, "capsie-dino.v1")


@pytest.fixture(scope="module")
def sample():
    return load_pose_sample()


def is_right(found, sample):
    distance = np.linalg.norm(found.translation - sample.pose[:3, 3])
    return degrees_between(found.matrix, sample.pose) < 3 and distance < 15  # of 520 mm


def test_the_true_pose_is_found_without_a_box_and_another_object_is_not_confident(model, sample):
    estimator = PoseEstimator(model, sample.mesh, templates=20, settings=QUICK)
    found = estimator.estimate(sample.image, intrinsics=sample.intrinsics)
    assert is_right(found, sample) and found.confidence > 0.9
    assert estimator.estimate(sample.image, box=(0, 0, 200, 150), intrinsics=sample.intrinsics).confidence < 0.5


def test_a_loose_window_is_boxed_tightly_and_is_more_like_the_object_than_a_corner(model, sample):
    target = PoseEstimator(model, sample.mesh, templates=8)._target
    picture = Photograph(sample.image, sample.intrinsics)
    boxes = sample.box, np.add(sample.box, (-60, -60, 20, 20)), (0, 0, 200, 150)
    true, loose, corner = (picture.place(box).window for box in boxes)
    (boxed, _), likenesses = box_objects(target, FrameTokens(target.network, picture, 48), [loose, corner])
    assert boxed.window.tan_half_fov == pytest.approx(true.tan_half_fov, rel=0.12)
    assert np.abs(true.project(boxed.window.turn[2])).max() < 0.1
    assert likenesses[0] > likenesses[1]


@pytest.mark.filterwarnings("ignore:The principal point")  # the picture is a crop
def test_a_colourless_mesh_is_found_where_the_object_fills_the_picture(model, sample):
    left, top, right, bottom = np.add(sample.box, (-12, -12, 12, 12))
    intrinsics = sample.intrinsics - [[0, 0, left], [0, 0, top], [0, 0, 0]]
    colourless = TriangleMesh(sample.mesh.vertices, sample.mesh.faces)
    estimator = PoseEstimator(model, colourless, templates=20, settings=replace(QUICK, frame_tokens=300))
    found = estimator.estimate(sample.image.crop((left, top, right, bottom)), intrinsics=intrinsics)
    assert is_right(found, sample)


@pytest.mark.parametrize("is_trained", [True, False])
def test_only_trained_weights_match_a_colourless_mesh_to_the_painted_object(model, sample, is_trained):
    """With the true colours and many candidates, the outline would find the pose whatever the weights."""
    torch.manual_seed(0)
    weights = model if is_trained else CapsIE(model.config).eval()
    colourless = TriangleMesh(sample.mesh.vertices, sample.mesh.faces)
    estimator = PoseEstimator(weights, colourless, templates=20, settings=QUICK)
    found = estimator.estimate(sample.image, box=sample.box, intrinsics=sample.intrinsics)
    assert is_right(found, sample) == is_trained
    assert found.confidence > 0.8 or not is_trained


def test_a_look_alike_in_other_colours_or_a_part_of_the_object_is_not_confident(model, sample):
    estimator = PoseEstimator(model, sample.mesh, templates=8, settings=QUICK)
    repainted = np.asarray(sample.image)[..., [2, 0, 1]]
    assert estimator.refine(repainted, sample.pose, intrinsics=sample.intrinsics).confidence < 0.5
    left, top, right, bottom = sample.box
    corner = (left, top, (left + right) / 2, (top + bottom) / 2)
    found = estimator.estimate(sample.image, box=corner, intrinsics=sample.intrinsics)
    assert is_right(found, sample) or found.confidence < 0.5
    grey = estimator.refine(sample.image.convert("L"), sample.pose, intrinsics=sample.intrinsics)
    assert is_right(grey, sample) and grey.confidence > 0.5


def test_the_fast_setting_finds_the_pose_in_a_box(model, sample):
    estimator = PoseEstimator(model, sample.mesh, templates=20, settings=SearchSettings.fast())
    found = estimator.estimate(sample.image, box=sample.box, intrinsics=sample.intrinsics)
    assert is_right(found, sample) and found.confidence > 0.5


def test_the_demo_writes_an_animation_of_a_track(model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(demo, "FRAMES", 3)
    monkeypatch.setattr(demo, "sample_frames", lambda sample, count: islice(sample_frames(sample, 48), count))
    monkeypatch.setattr(demo, "PoseEstimator", partial(PoseEstimator, templates=20, settings=QUICK))
    main(["demo", "--track", "--out", str(tmp_path / "track.gif")])
    assert float(re.search(r"at most ([\d.]+) degrees", capsys.readouterr().out)[1]) < 5
    with Image.open(tmp_path / "track.gif") as animation:
        assert animation.n_frames == 3


def test_a_pen_is_right_or_has_a_low_confidence(model):
    folder = FIXTURES / "pose"
    estimator = PoseEstimator(model, folder / "pen.ply", templates=12, settings=QUICK)
    found = estimator.estimate(folder / "pen.jpg", box=(310, 198, 390, 348), intrinsics=(600, 600, 319.5, 239.5))
    is_near = np.linalg.norm(found.translation - (47.2, 73.7, 414.3)) < 20
    assert found.box == pytest.approx((310, 198, 390, 348), abs=8)
    assert (is_near and found.matrix[:3, 0] @ (-0.342, -0.705, 0.622) > 0.99) or found.confidence < 0.5


def test_a_sheet_of_metal_is_found(model):
    box = trimesh.creation.box((1000, 500, 0.5))
    sheet = TriangleMesh(box.vertices, box.faces)
    truth = rigid(Rotation.from_euler("xyz", (40, 10, 25), degrees=True).as_matrix(), (50, 0, 1800))
    view = render(sheet, truth, INTRINSICS, SIZE)
    estimator = PoseEstimator(model, sheet, templates=12, settings=replace(QUICK, candidates=8, finalists=2))
    found = estimator.estimate(view.image, mask=view.mask, intrinsics=INTRINSICS)
    assert np.linalg.norm(found.translation - truth[:3, 3]) < 50 and found.confidence > 0.5
    assert np.abs(found.matrix[:3, :3].T @ truth[:3, :3]) == pytest.approx(np.eye(3), abs=0.09)  # up to half turns


def test_a_plain_brick_has_alternatives_and_is_not_found_in_a_blank_picture(model):
    box = trimesh.creation.box((50, 80, 120))
    brick = TriangleMesh(box.vertices, box.faces)
    estimator = PoseEstimator(model, brick, templates=20)
    view = render(brick, placed(1), INTRINSICS, SIZE)
    found = estimator.estimate(view.image, mask=view.mask, intrinsics=INTRINSICS)
    assert found.confidence > 0.9 and found.alternatives
    assert all(degrees_between(other.matrix, found.matrix) > 160 for other in found.alternatives[:1])
    assert estimator.estimate(Image.new("RGB", SIZE, "white"), box=(100, 70, 200, 170)).confidence < 0.5
