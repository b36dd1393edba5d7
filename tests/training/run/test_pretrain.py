import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from capsie_hub import CapsIE, CapsIEError
from capsie_train.cli import main
from capsie_train.data.sources import open_views
from capsie_train.distributed import World
from capsie_train.evaluation.monitor import Monitor, Report
from capsie_train.methods import create_method
from capsie_train.methods.batches import Batch, StepBatches
from capsie_train.recipes import RECIPES
from capsie_train.run.folder import claim
from capsie_train.run.logs import RunLog
from capsie_train.run.state import read_state
from capsie_train.run.trainer import Trainer
from helpers.tiny import random_images, tiny_model
from helpers.tiny_runs import after_step, arguments, start, write_views
from helpers.zoo import add_to_zoo

STEPS = 30


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_views(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    main(arguments(data, out, STEPS))
    return out


def records(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def refusal(capsys, argv):
    with pytest.raises(SystemExit) as stop:
        main(argv)
    assert stop.value.code == 1
    return capsys.readouterr().err.splitlines()[-1]


def assert_same_model(out, expected):
    assert (out / "model/model.safetensors").read_bytes() == (expected / "model/model.safetensors").read_bytes()


@pytest.mark.slow
def test_the_default_run_learns_and_reports(draw_curves, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(RunLog, "draw_curves", draw_curves)
    monkeypatch.chdir(tmp_path)
    small = "--model.encoder test_resnet --model.image-size 32 --model.capsules 4 --evaluate-objects 5"
    main(["pretrain", *small.split(), "--steps", "40", "--evaluate-every", "20", "--tensorboard"])
    out = tmp_path / "runs/quick"
    assert "chance 0.090" in capsys.readouterr().out
    assert CapsIE.from_pretrained(out / "model").config.capsules == 4
    losses = [record["loss"] for record in records(out) if "loss" in record]
    assert losses[-1] < losses[0] - 0.2
    assert [record["step"] for record in records(out) if "val/mrr" in record] == [20, 40]
    assert json.loads((out / "recipe.json").read_text())["recipe"]["steps"] == 40
    assert (out / "curves.png").read_bytes().startswith(b"\x89PNG") and any((out / "tensorboard").iterdir())


@pytest.mark.parametrize("name", ["paper-16", "fast", "zoo"])
def test_named_recipes_train_and_export(name, data, tmp_path):
    command, *flags = arguments(data, tmp_path, 2, "--encoder-weights", "None", "--views-per-object", 2)
    main([command, name, *flags])
    model = CapsIE.from_pretrained(tmp_path)
    assert model.config.predictor == RECIPES[name].model.predictor and model.projector.routing.route_weight.any()
    for capsules in RECIPES[name].extra_capsules:
        other = CapsIE.from_pretrained(tmp_path / f"model-{capsules}")
        assert other.config.capsules == capsules and other.projector.routing.route_weight.any()
        assert_close(other.encoder.state_dict(), model.encoder.state_dict())


def test_init_continues_from_a_model_and_frozen_parts_stay(data, tmp_path):
    before = tiny_model(capsules=3, predictor="hypernetwork")
    before.save_pretrained(tmp_path / "start")
    main(arguments(data, tmp_path / "run", 2, "--init", tmp_path / "start", "--frozen", "layer1"))
    after = CapsIE.from_pretrained(tmp_path / "run")
    assert after.config == before.config
    assert_close(list(after.encoder.layer1.parameters()), list(before.encoder.layer1.parameters()), atol=0, rtol=0)
    assert 0 < (after.predictor.weight - before.predictor.weight).abs().max() < 0.01


def test_adapting_scores_the_starting_model_once_and_as_it_scores_the_last(data, tmp_path, monkeypatch, capsys):
    start = tiny_model(capsules=3)
    start.save_pretrained(tmp_path / "start")
    scored = []

    def score(monitor, model, *, final):
        scored.append((final, model.encoder.bn1.weight.equal(start.encoder.bn1.weight)))
        return Report({"mrr": len(scored) / 4}, "", [])

    monkeypatch.setattr(Monitor, "score", score)
    command = arguments(data, tmp_path / "run", 2, "--init", tmp_path / "start")
    command[command.index("--evaluate-objects") + 1] = "2"
    after_step(monkeypatch, 1, lambda trainer: os.kill(os.getpid(), signal.SIGUSR1))
    with pytest.raises(SystemExit):
        main(command)
    main(command)
    assert scored == [(True, True), (True, False)]
    assert json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[0]) == {"step": 0, "val/mrr": 0.25}
    assert "adapted one: MRR 0.250 to 0.500" in capsys.readouterr().out


def test_a_run_resumes_after_an_upgrade_moves_the_plain_name_it_began_with(data, tmp_path, monkeypatch, capsys):
    before, after = tiny_model(capsules=16), tiny_model(capsules=16)
    after.encoder.bn1.num_batches_tracked += 100
    add_to_zoo(monkeypatch, tmp_path, {"capsie-test.v1": before})
    command = arguments(data, tmp_path / "run", 2, "--init", "capsie-test")
    after_step(monkeypatch, 1, lambda trainer: os.kill(os.getpid(), signal.SIGUSR1))
    with pytest.raises(SystemExit):
        main(command)
    add_to_zoo(monkeypatch, tmp_path, {"capsie-test.v2": after})
    began_with = read_state(tmp_path / "run")["inputs"]
    assert began_with["init"] == "capsie-test.v1"
    assert "--init has other content" in refusal(capsys, [*command[:-1], "capsie-test.v2"])
    main(command)
    trained = CapsIE.from_pretrained(tmp_path / "run")
    assert trained.encoder.bn1.num_batches_tracked == before.encoder.bn1.num_batches_tracked + 2
    assert read_state(tmp_path / "run")["inputs"] == began_with


def test_data_with_nothing_held_out_still_trains(tmp_path, capsys):
    data = write_views(tmp_path / "data")
    np.save(data / "train_images.npy", [f"/{path.parent.name}/{path.name}/" for path in data.glob("*/*")])
    main(arguments(data, tmp_path / "run", 1, "--evaluate-objects", 5))
    assert "no objects are held out" in capsys.readouterr().out


def test_classes_narrow_the_data(data, tmp_path, capsys):
    main(arguments(data, tmp_path, 1, "--classes", "class1"))
    whole = open_views([data], "train", image_size=32)
    assert read_state(tmp_path)["inputs"]["objects"] == (whole.labels == 1).sum() < len(whole)
    assert "class0, class1" in refusal(capsys, arguments(data, tmp_path / "mugs", 1, "--classes", "mugs"))


def test_an_epoch_shows_every_object_once(data):
    views = open_views([data], "all", image_size=32)
    batches = StepBatches(views, replace(RECIPES["quick"], objects_per_step=6, views_per_object=4, steps=2), range(6))
    seen = np.concatenate([batches[step].latents.amax((1, 2)) for step in range(2)])
    assert sorted(seen) == sorted(views.read(index).latents.max() for index in range(12))


@pytest.mark.slow
def test_a_worker_gives_the_same_batches_outlives_a_sigterm_to_the_job_and_names_a_broken_file_in_one_line(tmp_path):
    views = open_views([write_views(tmp_path)], "all", image_size=32)
    batches = StepBatches(views, replace(RECIPES["quick"], objects_per_step=2, views_per_object=4, steps=6), range(2))
    last = batches[5].latents[0, 0].numpy()
    broken = next(path for path in tmp_path.rglob("latent_*") if np.allclose(np.load(path), last))
    broken.unlink()
    before = set(multiprocessing.active_children())
    loaded = batches.load(1, workers=1, device=torch.device("cpu"))
    assert_close(tuple(next(loaded)), tuple(batches[1]))
    (worker,) = set(multiprocessing.active_children()) - before
    os.kill(worker.pid, signal.SIGTERM)
    for step in (2, 3, 4):  # more than it has read ahead
        assert_close(tuple(next(loaded)), tuple(batches[step]))
    with pytest.raises(CapsIEError) as caught:
        next(loaded)
    assert str(caught.value).startswith(f"{broken} is missing")


def test_the_encoder_learns_at_its_own_rate_on_a_plateau():
    model = replace(RECIPES["quick"].model, encoder="test_resnet", image_size=32, capsules=2)
    recipe = replace(
        RECIPES["quick"], model=model, schedule="plateau", warmup=0.1, learning_rate=0.01, precision="full"
    )
    assert [recipe.rate_at(step, 100) for step in (0, 9, 70, 85)] == pytest.approx([0.001, 0.01, 0.01, 0.005])
    trainer = Trainer(create_method(replace(recipe, encoder_rate=0.25), 0), World(torch.device("cpu")), 10)
    model = trainer.method.models[0]
    weights = model.encoder.bn1.weight, model.projector.routing.pose_weight
    before = [weight.clone() for weight in weights]
    images, rotations = torch.tensor(np.stack(random_images(6))), torch.nn.functional.normalize(torch.randn(6, 4))
    trainer.train_step(Batch(images.unflatten(0, (3, 2)), rotations.view(3, 2, 4), None, None, 0, 3, 0.0))
    moves = [(weight - old).abs().max().item() for weight, old in zip(weights, before, strict=True)]
    assert moves == pytest.approx([0.0025, 0.01], rel=1e-3)  # Adam's first step has the size of the rate


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_saves_and_the_same_command_resumes(number, data, finished, tmp_path, monkeypatch):
    after_step(monkeypatch, 7, lambda trainer: os.kill(os.getpid(), number))
    with pytest.raises(SystemExit, match="75"):
        main(arguments(data, tmp_path, STEPS))
    assert read_state(tmp_path)["step"] == 7 and not (tmp_path / "model").exists()
    if number == signal.SIGTERM:
        main(["export", str(tmp_path), str(tmp_path / "early")])
        assert CapsIE.from_pretrained(tmp_path / "early").projector.pose_norm.num_batches_tracked == 7
        main(arguments(data, tmp_path, STEPS))
        assert_same_model(tmp_path, finished)


@pytest.mark.slow
def test_kill_9_at_a_random_moment_and_during_a_save(data, finished, tmp_path):
    command = arguments(data, tmp_path, STEPS, "--save-minutes", 0)

    def wait_for(process, pattern):
        while process.is_alive() and not any(tmp_path.glob(pattern)):
            time.sleep(0.001)

    process = start(main, command)
    wait_for(process, "state.pt")
    time.sleep(random.Random(0).uniform(0, 0.3))
    process.kill()
    process.join()
    assert read_state(tmp_path)["step"] < STEPS
    for leftover in tmp_path.glob(".partial-*"):
        shutil.rmtree(leftover)

    process = start(main, command)
    while process.is_alive():  # freeze it, so that the kill lands while the file is half written
        wait_for(process, ".partial-*/state.pt")
        os.kill(process.pid, signal.SIGSTOP)
        time.sleep(0.05)
        if any(tmp_path.glob(".partial-*/state.pt")):
            process.kill()
            process.join()
        else:
            os.kill(process.pid, signal.SIGCONT)
    assert process.exitcode == -signal.SIGKILL and any(tmp_path.glob(".partial-*/state.pt"))

    main(arguments(data, tmp_path, STEPS))
    assert_same_model(tmp_path, finished)
    steps = [record["step"] for record in records(tmp_path)]
    assert steps == sorted(set(steps)) and not any(tmp_path.glob(".partial-*"))


def test_another_recipe_or_other_data_is_refused(data, finished, tmp_path, capsys):
    message = refusal(capsys, arguments(data, finished, STEPS, "--objective.entropy", 2))
    assert "objective.entropy was 1.0 and is now 2.0" in message
    assert "--data has other content" in refusal(capsys, arguments(write_views(tmp_path, seed=1), finished, STEPS))


def test_a_run_resumes_without_its_flags_but_not_under_another_recipes_name(data, finished, tmp_path, capsys, caplog):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    where = ["--data", str(data), "--out", str(tmp_path), "--evaluate-objects", "0"]
    assert "the recipe was quick and is now fast" in refusal(capsys, ["pretrain", "fast", *where])
    main(["pretrain", *where])
    assert "keeps its own recipe" in caplog.text and read_state(tmp_path)["recipe"] == read_state(finished)["recipe"]


def test_running_a_finished_command_again_changes_nothing(data, finished):
    files = [finished / "state.pt", finished / "model/model.safetensors"]
    written = [path.stat().st_mtime_ns for path in files]
    main(arguments(data, finished, STEPS))
    assert [path.stat().st_mtime_ns for path in files] == written


def test_an_export_made_on_the_way_never_passes_for_the_result(data, tmp_path, monkeypatch, capsys):
    after_step(monkeypatch, 1, lambda trainer: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit, match="75"):
        main(arguments(data, tmp_path, 2))
    main(["export", str(tmp_path), str(tmp_path / "model")])
    assert "other weights" in refusal(capsys, arguments(data, tmp_path, 2))
    (tmp_path / "model").rename(tmp_path / "early")
    main(arguments(data, tmp_path, 2))
    models = [CapsIE.from_pretrained(tmp_path / name) for name in ("early", "model")]
    assert [model.projector.pose_norm.num_batches_tracked for model in models] == [1, 2]


def test_nan_never_replaces_the_last_good_state(data, tmp_path, monkeypatch, capsys):
    after_step(monkeypatch, 3, lambda trainer: next(trainer.method.parameters()).data.fill_(float("nan")))
    assert "no longer finite" in refusal(capsys, arguments(data, tmp_path, STEPS, "--save-minutes", 0))
    assert read_state(tmp_path)["step"] == 2


def test_a_full_disk_never_replaces_the_last_good_state(data, tmp_path, monkeypatch, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    after_step(monkeypatch, 3, lambda trainer: resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1])))
    try:
        assert "free some space" in refusal(capsys, arguments(data, tmp_path, STEPS, "--save-minutes", 0))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_state(tmp_path)["step"] == 2


def test_a_folder_in_use_or_with_a_model_is_refused(data, tmp_path, capsys):
    with claim(tmp_path):
        assert "Another run" in refusal(capsys, arguments(data, tmp_path, 1))
    tiny_model().save_pretrained(tmp_path / "model")
    assert "Choose another --out" in refusal(capsys, arguments(data, tmp_path, 1))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--method", "magic"], "Choose from: capsie"),
        (["--frozen", "roof"], "encoder's parts"),
        (["--encoder-weights", "no_such_tag"], "--encoder-weights None"),
    ],
)
def test_bad_settings_get_one_line(flags, message, data, tmp_path, capsys):
    assert message in refusal(capsys, arguments(data, tmp_path, 1, *flags))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--stpes", "3"], "--stpes"),
        (["--steps", "0"], "at least 1"),
        (["--learning-rate", "nan"], "learning_rate is nan"),
        (["--model.capsules", "0"], "from 1 to 1024"),
    ],
)
def test_a_mistake_in_the_flags_is_named(flags, message, data, tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        main(arguments(data, tmp_path, 1, *flags))
    assert message in capsys.readouterr().err


def test_an_unknown_recipe_lists_the_known(capsys):
    assert "paper-32" in refusal(capsys, ["pretrain", "paper"])


def test_a_damaged_or_newer_state_is_refused(finished, tmp_path):
    (tmp_path / "state.pt").write_bytes((finished / "state.pt").read_bytes()[:9999])
    with pytest.raises(CapsIEError, match="truncated"):
        read_state(tmp_path)
    torch.save(read_state(finished) | {"format_version": 2}, tmp_path / "state.pt")
    with pytest.raises(CapsIEError, match="Upgrade"):
        read_state(tmp_path)
