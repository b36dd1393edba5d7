"""The paper's network and 3DIEBench-T's translations, and runs and renders that 0.1.0 began without them."""

import os
import signal

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation
from torch.utils.flop_counter import FlopCounterMode

from capsie_hub import Encoding
from capsie_hub.layers.encoders.backbones import create_encoder
from capsie_train.cli import main
from capsie_train.data.sources import open_views
from capsie_train.methods.batches import StepBatches
from capsie_train.recipes import RECIPES, stored_recipe
from capsie_train.render import studio_scene
from capsie_train.run import pretrain
from capsie_train.run.options import RunOptions
from capsie_train.run.state import read_state
from helpers.command_lines import parsed, render
from helpers.paths import unpack
from helpers.tiny import StandInEncoder, use_stand_in_encoder
from helpers.tiny_runs import after_step, small_method, write_views

SMALL = "--model.image-size 16 --model.capsules 2 --objects-per-step 2 --views-per-object 2 --steps 2 --precision full"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_views(tmp_path_factory.mktemp("data"))


@pytest.fixture
def train(data, tmp_path, monkeypatch):
    def train(command):
        main(["pretrain", *command.split(), "--data", str(data), "--out", str(tmp_path), "--evaluate-objects", "0"])
        return read_state(tmp_path)

    use_stand_in_encoder(monkeypatch)  # whose width differs by its name
    return train


def test_the_papers_recipes_train_the_network_whose_cost_its_table_1_gives():
    names = [name for name, recipe in RECIPES.items() if recipe.model.frame == "object" and "tiny" not in name]
    names = [name for name in names if not name.startswith("dino")]
    assert {"paper-64", "sie", "supervised-class"} < set(names)
    (encoder,) = {RECIPES[name].model.encoder for name in names}
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        create_encoder(encoder, 256)(torch.zeros(1, 3, 256, 256))
    assert counter.get_total_flops() / 2 == pytest.approx(3.09e9, rel=0.015)


@pytest.mark.parametrize(
    ("command", "began", "change"),
    [
        ("quick --epochs 1", {"steps": 3}, "steps was 3 and is now None"),
        ("only-equivariance --epochs 1", {"objective": {"prediction_variance": 0.0, "mask": 0.0}}, "variance was 0.0"),
        ("paper-16 --epochs 1", {"model": {"encoder": "resnet18"}}, "encoder was 'resnet18'"),
    ],
)
def test_a_run_resumes_as_it_began_where_its_command_now_means_more(
    command, began, change, train, data, tmp_path, monkeypatch, caplog
):
    command += " " + SMALL.replace("--steps 2", "--model.projector-width 8")
    now = parsed(command)[0].to_dict()
    then = now | {name: now[name] | value if isinstance(value, dict) else value for name, value in began.items()}
    after_step(monkeypatch, 1, lambda trainer: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit, match="75"):
        pretrain.pretrain(stored_recipe(then), RunOptions(out=tmp_path, data=(str(data),), evaluate_objects=0))
    first = read_state(tmp_path)
    with pytest.raises(SystemExit, match="1"):
        train(f"simclr {SMALL.replace('--steps 2', '')}")
    state = train(command)
    assert (state["step"], state["recipe"]) == (first["steps"], first["recipe"])
    assert change in caplog.text


def test_timms_weights_start_the_papers_recipes_on_timms_network(train, monkeypatch, caplog):
    monkeypatch.setattr(pretrain, "pretrained_encoder_weights", lambda name, *_: StandInEncoder(name, 16).state_dict())
    for _ in ("begin", "resume"):
        assert train(f"paper-16 --encoder-weights a1_in1k {SMALL}")["recipe"]["model"]["encoder"] == "resnet18"
    assert "--model.encoder is resnet18" in caplog.text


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
