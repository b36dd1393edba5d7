"""An estimator's folder and a pose JSON as version 0.2.0 wrote them. The fixture never changes."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from capsie_hub import PoseEstimator
from capsie_hub.cli import main
from helpers.paths import FIXTURES
from helpers.pose_samples import INTRINSICS, bracket

BOX = ("165", "76", "239", "125")


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    with tarfile.open(FIXTURES / "estimator-v1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def stored(folder):
    return load_file(Path(folder) / "estimator.safetensors")


def test_a_version_1_estimator_opens_whole():
    loaded = PoseEstimator.load("estimator")
    assert np.array_equal(loaded.mesh.vertices, bracket().vertices)
    before, after = stored("estimator"), stored(loaded.save("again"))
    assert {"estimator.up", "estimator.textures", "estimator.tokens"} < before.keys()
    for name, tensor in before.items():
        assert torch.equal(after[name], tensor), name


def test_its_templates_are_still_those_that_its_model_and_mesh_give():
    loaded = PoseEstimator.load("estimator")
    fresh = stored(PoseEstimator(loaded.model, loaded.mesh, up="z", templates=3).save("fresh"))
    for name, tensor in stored("estimator").items():
        assert (fresh[name].double() - tensor).norm() <= 0.05 * tensor.double().norm(), name  # some CPUs use bf16


def assert_has_the_fields_of(now, released):
    """A record may gain fields. The lists of alternatives differ in length, since the search may improve."""
    assert type(now) is type(released)
    if isinstance(released, dict):
        for name, value in released.items():
            assert_has_the_fields_of(now[name], value)
    elif isinstance(released, list):
        assert len(now) == len(released) or isinstance(released[0], dict)
        for pair in zip(now, released, strict=False):
            assert_has_the_fields_of(*pair)


def test_the_pose_json_keeps_its_fields():
    camera = ["--intrinsics", "300", "305", "158.5", "121"]
    main(["pose", "estimator", "picture.png", "--box", *BOX, *camera, "--out", "now.json"])
    now, released = (json.loads(Path(name).read_text()) for name in ("now.json", "poses.json"))
    assert_has_the_fields_of(now, released)
    assert (now["format"], now["format_version"], now["mesh"]) == ("capsie-poses", 1, "estimator")
    (pose,) = now["poses"]
    assert (pose["image"], pose["intrinsics"], pose["intrinsics_from"]) == ("picture.png", INTRINSICS.tolist(), "given")
