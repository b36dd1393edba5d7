"""The paper's network and 3DIEBench-T's translations, and runs and renders that version 0.1.0 began without them.

recipes-v1.json holds what that version made of each command, without the settings that are at their defaults.
"""

import json
import os
import shutil
import signal
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation
from torch.utils.flop_counter import FlopCounterMode

from capsie_hub import Encoding, ModelConfig
from capsie_hub.layers.encoders.backbones import create_encoder
from capsie_train.cli import main
from capsie_train.compare import command as compare
from capsie_train.data.sources import open_views
from capsie_train.methods.batches import StepBatches
from capsie_train.recipe import Objective, Recipe
from capsie_train.recipes import RECIPES
from capsie_train.recipes.corrections import as_begun
from capsie_train.render import studio_scene
from capsie_train.run import pretrain
from capsie_train.run.logs import RunLog
from capsie_train.run.options import RunOptions
from capsie_train.run.state import read_state
from helpers.command_lines import parsed, render
from helpers.paths import FIXTURES, unpack
from helpers.tiny import StandInEncoder
from helpers.tiny_runs import after_step, small_method, write_views

RELEASED = json.loads((FIXTURES / "recipes-v1.json").read_text())
SMALL = "--model.image-size 16 --model.capsules 2 --objects-per-step 2 --views-per-object 2 --steps 2 --precision full"


def released_recipe(command):
    stored = {name: tuple(value) if isinstance(value, list) else value for name, value in RELEASED[command].items()}
    nested = {
        "model": ModelConfig.from_dict(stored.get("model", {})),
        "objective": Objective(**stored.get("objective", {})),
    }
    return Recipe(**stored | nested)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_views(tmp_path_factory.mktemp("data"))


@pytest.fixture
def train(data, tmp_path, monkeypatch):
    def train(command):
        main(["pretrain", *command.split(), "--data", str(data), "--out", str(tmp_path), "--evaluate-objects", "0"])
        return read_state(tmp_path)

    monkeypatch.setattr(
        "capsie_hub.layers.architecture.create_encoder", StandInEncoder
    )  # whose width differs by its name
    monkeypatch.setattr(RunLog, "draw_curves", lambda log: None)
    return train


def test_the_papers_recipes_train_the_network_whose_cost_its_table_1_gives():
    names = [name for name, recipe in RECIPES.items() if recipe.model.frame == "object" and "tiny" not in name]
    names = [name for name in names if not name.startswith("dino")]
    assert {"paper-64", "sie", "supervised-class"} < set(names)
    (encoder,) = {RECIPES[name].model.encoder for name in names}
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        create_encoder(encoder, 256)(torch.zeros(1, 3, 256, 256))
    assert counter.get_total_flops() / 2 == pytest.approx(3.09e9, rel=0.015)


def test_every_released_command_is_recognised_and_no_other():
    for command in RELEASED:
        readings = [RECIPES.get(command)]
        if command not in RECIPES:
            recipe, options = parsed(command)
            readings = [recipe, options.flags.literal]
        stored = released_recipe(command)
        assert as_begun(readings, stored.to_dict()) == stored, command
        assert as_begun(readings, replace(stored, epochs=7).to_dict()) is None


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("--epochs 1", "steps was 800 and is now None"),
        ("--method vicreg", "objective.variance was 0.0 and is now 10.0"),
        ("only-equivariance --", "objective.prediction_variance was 0.0 and is now 5.0"),
    ],
)
def test_a_released_run_resumes_as_it_began(part, change, train, data, tmp_path, monkeypatch, caplog):
    command = next(command for command in RELEASED if part in command)
    for step in (1, 2):
        after_step(monkeypatch, step, lambda trainer: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit, match="75"):
        pretrain.pretrain(released_recipe(command), RunOptions(out=tmp_path, data=(str(data),), evaluate_objects=0))
    began = read_state(tmp_path)
    with pytest.raises(SystemExit, match="75") if began["steps"] > 2 else nullcontext():
        train(command)
    state = read_state(tmp_path)
    assert (state["step"], state["steps"], state["recipe"]) == (2, began["steps"], began["recipe"])
    assert change in caplog.text


def test_timms_weights_and_first_stages_still_start_the_papers_recipes(train, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(pretrain, "pretrained_encoder_weights", lambda name, *_: StandInEncoder(name, 16).state_dict())
    monkeypatch.setitem(RECIPES, "timm", parsed("fast", SMALL)[0])
    monkeypatch.setitem(RECIPES, "paper", parsed("paper-16", SMALL)[0])
    for command in ("paper-16 --encoder-weights a1_in1k", "paper-16 --follows timm", "fast --follows paper"):
        shutil.rmtree(tmp_path)
        for _ in ("begin", "resume"):
            assert train(f"{command} {SMALL}")["recipe"]["model"]["encoder"] == "resnet18"
    assert "--model.encoder is resnet18" in caplog.text


@pytest.mark.parametrize(("began_with", "expected"), [("resnet18", "resnet18"), (None, "sie_resnet18")])
def test_a_released_comparison_keeps_one_encoder(began_with, expected, tmp_path, monkeypatch, caplog):
    if began_with:
        (tmp_path / "sie").mkdir()
        (tmp_path / "sie/recipe.json").write_text(json.dumps({"recipe": released_recipe("sie").to_dict()}))
    plans = {}
    monkeypatch.setattr("capsie_hub.layers.architecture.create_encoder", StandInEncoder)
    monkeypatch.setattr(compare, "_train_and_score", lambda given, *_: plans.update(given))
    compare.compare(("vicreg",), out=tmp_path, steps=1, capsules=4, projector_width=8)
    assert plans["vicreg"].recipe.model.encoder == expected
    assert [message.partition(":")[0] for message in caplog.messages] == ["--capsules has no effect"]


def test_translations_along_the_worlds_axes_are_never_mixed_with_todays(tmp_path, capsys):
    def picture():
        return np.asarray(Image.open(tmp_path / "rendered/unlabelled/wedge/image_1.jpg"), int)

    unpack("translated-render-v1", tmp_path)
    before = picture()
    assert open_views([tmp_path / "rendered"], "all", image_size=32).read(0).latents.shape == (2, 10)
    with pytest.raises(SystemExit):
        render(tmp_path / "wedge.obj", tmp_path / "rendered", "--translation")
    assert "translation_axes" in capsys.readouterr().err and (picture() == before).all()
    render(tmp_path / "wedge.obj", tmp_path / "rendered", "--translation", "--overwrite")
    assert np.abs(picture() - before).mean() > 0.1


def test_poses_read_off_the_drawn_placements_satisfy_equicaps_4x4(tmp_path, monkeypatch):
    """The ideal pose is [[R, t], [0, 1]], where t is the drawn object's position along its own axes."""
    shots = []
    draw = studio_scene.draw
    monkeypatch.setattr(studio_scene, "draw", lambda mesh, shot: shots.append(shot) or draw(mesh, shot))
    unpack("translated-render-v1", tmp_path)
    render(tmp_path / "wedge.obj", tmp_path / "new", "--translation")
    method = small_method("equicaps-4x4", objects_per_step=2)
    batch = StepBatches(open_views([tmp_path / "new"], "all", image_size=32), method.recipe, range(2))[0]

    def ideal_pose(quaternion):
        shot = next(shot for shot in shots if np.allclose(shot.rotation, Rotation.from_quat(quaternion).as_matrix()))
        position = shot.position - (0, 0, studio_scene.CAMERA_DISTANCE)
        turn = studio_scene.WORLD_TO_CAMERA.as_matrix().T @ shot.rotation
        return np.block([[turn, shot.rotation.T @ position[:, None]], [np.eye(4)[3:]]])

    poses = torch.tensor(np.array([[[ideal_pose(view)] for view in pair] for pair in batch.rotations.numpy()])).float()
    terms = method.terms(method.models[0], Encoding(None, torch.ones(2, 2, 1), poses), batch)
    assert terms["equivariance"][1] < 1e-10
