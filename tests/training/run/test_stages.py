"""A recipe that follows another."""

import os
import signal
from dataclasses import replace

import pytest
import torch

from capsie_hub import CapsIE, CapsIEError
from capsie_train.cli import main
from capsie_train.methods import create_method
from capsie_train.recipes import RECIPES
from capsie_train.run.state import read_state
from capsie_train.run.trainer import Trainer
from helpers.tiny_runs import FIRST_STAGE, arguments, write_views


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_views(tmp_path_factory.mktemp("data"))


@pytest.fixture(autouse=True)
def tiny_first_stage(monkeypatch):
    monkeypatch.setitem(RECIPES, "zoo", FIRST_STAGE)


def train(data, out, *more):
    command, *flags = arguments(data, out, 4, *more)
    main([command, "zoo-long", "--extra-capsules", "2", *flags])


def status(*args):
    with pytest.raises(SystemExit) as stop:
        train(*args)
    return stop.value.code


def test_one_command_trains_both_stages_and_passes_on_the_encoder_alone(data, tmp_path):
    train(data, tmp_path)
    first, second = CapsIE.from_pretrained(tmp_path / "zoo"), CapsIE.from_pretrained(tmp_path)
    assert [model.encoder.bn1.num_batches_tracked for model in (first, second)] == [3, 7]
    assert second.projector.pose_norm.num_batches_tracked == 4
    torch.testing.assert_close(
        second.encoder.bn1.weight, first.encoder.bn1.weight, atol=0, rtol=0
    )  # frozen in the second
    assert (first.encoder.bn1.weight != 1).any()


@pytest.mark.parametrize("step", [2, FIRST_STAGE.steps])
@pytest.mark.slow
def test_a_stop_in_either_stage_resumes_to_the_same_bits(step, data, tmp_path, monkeypatch):
    train(data, tmp_path / "whole")
    train_step = Trainer.train_step

    def interrupted(trainer, batch):
        if trainer.step + 1 == step:
            os.kill(os.getpid(), signal.SIGUSR1)
        return train_step(trainer, batch)

    monkeypatch.setattr(Trainer, "train_step", interrupted)
    out = tmp_path / "stopped"
    assert status(data, out) == 75
    assert read_state(out / "zoo")["step"] == step and not (out / "state.pt").exists()
    assert status(data, out) == 75
    assert (read_state(out / "zoo")["step"], read_state(out)["step"]) == (3, step)
    (out / "zoo").rename(tmp_path / "no longer needed")
    train(data, out)
    assert not (out / "zoo").exists()
    assert len({(run / "model/model.safetensors").read_bytes() for run in (out, tmp_path / "whole")}) == 1


def test_a_model_in_the_first_stages_place_is_taken_as_it_is(data, tmp_path):
    given = CapsIE(FIRST_STAGE.model)
    given.encoder.bn1.num_batches_tracked += 100
    given.save_pretrained(tmp_path / "zoo/model")
    train(data, tmp_path)
    assert CapsIE.from_pretrained(tmp_path).encoder.bn1.num_batches_tracked == 104


def test_init_takes_the_place_of_the_first_stage(data, tmp_path):
    CapsIE(FIRST_STAGE.model).save_pretrained(tmp_path / "start")
    train(data, tmp_path / "run", "--init", tmp_path / "start")
    assert read_state(tmp_path / "run")["recipe"]["follows"] is None and not (tmp_path / "run/zoo").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model.encoder", "resnet10t"], "whose encoder is test_resnet"),
        (["--follows", "zo"], "There is no recipe 'zo'"),
        (["--frozen", "stem"], "frozen names 'stem'"),
        (["--classes", "mugs"], "no class 'mugs'"),
    ],
)
def test_a_mistake_shows_before_the_first_stage(flags, message, data, tmp_path, capsys):
    assert status(data, tmp_path, *flags) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "zoo/state.pt").exists()


def test_the_first_stage_keeps_to_the_chosen_classes(data, tmp_path):
    train(data, tmp_path, "--classes", "class1")
    first, second = (read_state(run)["inputs"] for run in (tmp_path / "zoo", tmp_path))
    assert first["data_fingerprint"] == second["data_fingerprint"] and first["objects"] == second["objects"] <= 6


def test_a_supervised_recipe_can_follow_another(data, tmp_path):
    command, *flags = arguments(data, tmp_path, 1, "--follows", "zoo")
    main([command, "supervised-class", *flags])
    assert CapsIE.from_pretrained(tmp_path).encoder.bn1.num_batches_tracked == 3 + 1


def test_routing_noise_gives_each_image_its_own_activations_from_the_start():
    images = torch.randn(16, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    spreads = [
        create_method(replace(FIRST_STAGE, routing_noise=noise), 0).models[0](images).activations.std(0).mean()
        for noise in (0, 0.3)
    ]
    assert spreads[0] < 1e-6 and spreads[1] > 0.01
    with pytest.raises(CapsIEError, match="no self-routing"):
        replace(RECIPES["vicreg"], routing_noise=0.3)
