"""The release command that fits the confidence."""

import json

import numpy as np
import pytest
import trimesh
from PIL import Image
from scipy.spatial.transform import Rotation
from scipy.special import expit

from capsie_hub import CapsIE, PoseEstimator
from capsie_hub.mesh import TriangleMesh, render
from capsie_hub.pose.cameras.geometry import rigid
from capsie_hub.pose.search.scoring import Cues
from capsie_release import confidence, pose_trials
from capsie_train.benchmarks.scenes import INTRINSICS, SIDE, Instance, as_triangle_mesh, table_scene
from capsie_train.render import builtin
from capsie_train.render.cluttered.photographs import PhotographPool
from helpers.pose_samples import SHORT_SEARCH, bracket, tiny_model


def test_the_fit_recovers_known_weights():
    rng = np.random.default_rng(0)
    cues = rng.normal((0.3, 5), (0.1, 2), (20_000, 2))
    bias, weights = confidence.logistic_fit(cues, rng.random(len(cues)) < 0.95 * expit(cues @ (12, -0.5) - 1))
    assert [bias, *weights] == pytest.approx([-1, 12, -0.5], rel=0.1)


def test_a_scenes_pose_draws_the_mesh_in_its_box():
    mesh = builtin.build("cow", 0)
    (instance,) = table_scene([mesh], PhotographPool(None, "val"), np.random.default_rng(0)).instances
    view = render(as_triangle_mesh(mesh), instance.camera_from_mesh, INTRINSICS, (SIDE, SIDE))
    assert Image.fromarray(view.mask).getbbox() == pytest.approx(instance.box, abs=8)


def test_only_a_symmetric_mesh_is_right_after_a_half_turn():
    box = trimesh.creation.box((50, 80, 120))
    true = rigid(Rotation.from_euler("xy", (30, 40), degrees=True).as_matrix(), (0, 0, 600))
    for mesh, is_symmetric in ((TriangleMesh(box.vertices, box.faces), True), (bracket(), False)):
        target = PoseEstimator(tiny_model(), mesh, templates=1)._target
        pose = target.shape.camera_from_shape(true)
        options = pose, pose @ np.diag([-1, -1, 1, 1]), rigid(pose[:3, :3], 1.3 * pose[:3, 3])
        rights = [pose_trials.is_right(target, option, Instance(true, None, 1)) for option in options]
        assert rights == [True, is_symmetric, False]


def test_the_command_writes_a_weight_for_each_cue(tmp_path, monkeypatch):
    monkeypatch.setattr(builtin, "CLASSES", ("hammer",))
    monkeypatch.setattr(CapsIE, "from_pretrained", lambda _: tiny_model())
    monkeypatch.setattr(confidence, "FIT_FILE", tmp_path / "fit.json")
    for name, value in {"SCENES": 1, "TEMPLATES": 2, "SETTINGS": SHORT_SEARCH}.items():
        monkeypatch.setattr(pose_trials, name, value)
    monkeypatch.setattr(pose_trials, "is_right", lambda *_, answers=[True]: bool(answers and answers.pop()))
    Image.new("RGB", (64, 64), "teal").save(tmp_path / "table.png")
    confidence.fit_confidence("tiny", data=["builtin"], backgrounds=tmp_path, groups=1)
    fit = json.loads((tmp_path / "fit.json").read_text())
    assert list(fit["weights"]) == list(Cues._fields) and fit["estimates"] > fit["right"] == 1
