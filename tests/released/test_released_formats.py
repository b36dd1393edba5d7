"""A model folder and a run as format version 1 wrote them. These files never change; later releases must open them."""

from pathlib import Path

import numpy as np
import pytest
import torch

from capsie_hub import CapsIE, ModelConfig
from capsie_train.cli import main
from capsie_train.recipes import stored_recipe
from capsie_train.render.live import MeshViews, Settings
from capsie_train.run.pretrain import RunOptions, pretrain
from capsie_train.run.state import read_state
from helpers.paths import unpack


def test_a_version_1_model_gives_the_same_outputs(tmp_path):
    unpack("model-v1", tmp_path)
    model, expected = CapsIE.from_pretrained(tmp_path / "model"), np.load(tmp_path / "expected.npz")
    found = model.encode(expected["images"])._asdict()
    found["predicted"] = model.predict(found["poses"], [1, 2, 3, 4])
    for name, values in found.items():
        np.testing.assert_allclose(values, expected[name], atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("name", ["run-v1", "mesh-run-v1"])
def test_a_version_1_run_exports_and_resumes(name, tmp_path):
    unpack(name, tmp_path)
    main(["export", str(tmp_path / "run"), str(tmp_path / "early")])
    stored = read_state(tmp_path / "run")["recipe"]
    options = RunOptions(out=tmp_path / "run", data=(str(tmp_path / "data"),), device="cpu", evaluate_objects=0)
    pretrain(stored_recipe(stored), options)
    steps = [CapsIE.from_pretrained(tmp_path / folder).encoder.bn1.num_batches_tracked for folder in ("early", "run")]
    assert steps == [1, 2]


def test_a_feature_cached_run_of_0_2_0_resumes_with_the_full_fingerprint(tmp_path, monkeypatch):
    """It has meshes before photographs, and stored views in each format whose fingerprint was of a sample."""
    unpack("cached-run-v1", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CAPSIE_CACHE", "cache")
    command = """pretrain dino --data meshes folder photographs bop --backgrounds backgrounds --no-hold-out --out run
        --model.encoder test_vit --model.blocks 1 --model.image-size 32 --model.projector-width 32 --model.capsules 2
        --model.neck-layers 0 --encoder-weights None --objects-per-step 4 --views-per-object 2 --renders-per-object 1
        --steps 2 --precision full --device cpu --evaluate-objects 0""".split()  # noqa: SIM905
    before = read_state(Path("run"))
    main(command)
    after = read_state(Path("run"))
    assert (before["step"], after["step"], after["skipped_steps"]) == (1, 2, 0)
    changed = {
        name.removeprefix("heads.0.").split(".")[0]
        for name, value in before["method"].items()
        if not value.equal(after["method"][name])
    }
    assert "projector" in changed and "encoder" not in changed
    assert after["inputs"]["data_fingerprint"] != before["inputs"]["data_fingerprint"]


def test_a_config_that_predates_a_setting_keeps_the_network_that_it_had():
    old = {"encoder": "vit_tiny_patch16_224", "projector": "geometric", "projector_width": 32, "image_size": 32}
    with torch.device("meta"):
        stored, new = CapsIE(ModelConfig.from_dict(old)), CapsIE(ModelConfig(**old))
    assert stored.encoder.pos_embed.shape[1] == 1 + 2 * 2 < new.encoder.pos_embed.shape[1]
    assert new.projector.routed_activations and not stored.projector.routed_activations
    assert ModelConfig.from_dict({}) == ModelConfig()  # neither applies to a ResNet with learned votes


def test_the_fingerprint_of_meshes_is_that_of_stored_runs():
    views = MeshViews([], "all", Settings(size=32, scene="mixed", views=2, seed=0))
    assert views.fingerprint == "c42163dedeaed7040d0c77e8741703509af2aab48a25770c81e84b9788eb4edd"
