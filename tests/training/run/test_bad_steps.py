"""A rare step that is not finite is skipped; repeated ones end the run with its last good state."""

import copy
import errno
import json
import os
import socket
from dataclasses import replace

import pytest
import torch
from torch.torch_version import TorchVersion

from capsie_hub import CapsIEError
from capsie_train.data.sources import open_views
from capsie_train.distributed import World
from capsie_train.methods import create_method
from capsie_train.methods.batches import StepBatches
from capsie_train.recipes import RECIPES
from capsie_train.run.bad_steps import BadSteps
from capsie_train.run.pretrain import RunOptions, pretrain
from capsie_train.run.state import read_state
from capsie_train.run.trainer import Trainer
from helpers.tiny_runs import FIRST_STAGE, start, write_views

RECIPE = replace(FIRST_STAGE, objective=replace(FIRST_STAGE.objective, embedding_memory=2))
CPU = World(torch.device("cpu"))
NAN = torch.tensor(torch.nan)
FAULTS = {
    "loss": lambda method: method.register_forward_hook(lambda _, __, out: (out[0] + NAN, {"loss": NAN})),
    "gradient": lambda method: next(method.parameters()).register_hook(lambda gradient: gradient * NAN),
    "input": lambda method: method.models[0].encoder.bn1.register_forward_pre_hook(lambda _, args: args[0] * NAN),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_views(tmp_path_factory.mktemp("data"))


def train(data, out, steps, bad_steps=(), **settings):
    train_step = Trainer.train_step

    def failing(trainer, batch):
        if trainer.step + 1 not in bad_steps:
            return train_step(trainer, batch)
        with trainer.method.register_forward_hook(lambda _, __, out: (out[0] + NAN, dict.fromkeys(out[1], NAN))):
            return train_step(trainer, batch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "train_step", failing)
        options = RunOptions(out=out, data=(str(data),), device="cpu", evaluate_objects=0)
        pretrain(replace(RECIPE, steps=steps, **settings), options)


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_a_bad_step_changes_no_weight_buffer_or_momentum(optimizer, data):
    recipe = replace(RECIPE, optimizer=optimizer)
    trainer = Trainer(create_method(recipe, 0), CPU, 10)
    batch = StepBatches(open_views([data], "all", image_size=32), recipe, range(4))[0]

    def learned():
        return copy.deepcopy([trainer.method.state_dict(), trainer.optimizer.state_dict()["state"]])

    trainer.train_step(batch)
    before = learned()
    for fault in FAULTS.values():
        with fault(trainer.method):
            trainer.train_step(batch)
        torch.testing.assert_close(learned(), before, rtol=0, atol=0)
    assert trainer.train_step(batch)["loss"].isfinite()
    changed = {name.rpartition(".")[2] for name, value in learned()[0].items() if not value.equal(before[0][name])}
    assert {"weight", "running_mean", "embeddings"} <= changed
    assert (trainer.step, trainer.state()["skipped_steps"]) == (5, 3)


def test_overflow_of_the_loss_scale_is_not_counted_and_frequent_bad_steps_are():
    layer = torch.nn.Linear(1, 1)
    layer.weight.grad = torch.full((1, 1), torch.inf)
    guard, one = BadSteps(layer, CPU), torch.ones(())
    assert guard.undo_if_bad(one, [], loss_scale=1024 * one) and guard.total == 0
    layer.zero_grad()
    for period, is_repeated in ((50, False), (4, True)):
        for step in range(100):
            guard.undo_if_bad(one if step % period else NAN, [], one)
        assert guard.are_repeated(1000) == is_repeated


def test_repeated_bad_steps_end_the_run_and_another_precision_resumes_it(data, tmp_path, capsys):
    with pytest.raises(CapsIEError, match="Resume with --precision full"):
        train(data, tmp_path, 8, bad_steps=(2, 4, 5, 6, 7, 8), precision="fast")
    assert [read_state(tmp_path)[key] for key in ("step", "skipped_steps")] == [3, 1]
    train(data, tmp_path, 8, bad_steps=(5,), precision="full")
    assert "skipped, 2 so far" in capsys.readouterr().out
    record = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert (record["step"], record["skipped_steps"]) == (8, 2) and torch.tensor(record["loss"]).isfinite()


def as_rank(rank, port, data, out):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_nameindex()[0][1]
    with pytest.raises(CapsIEError, match="no longer finite by step 8"):
        train(data, out, 8, bad_steps=(2, 4, 5, 6, 7, 8) if rank else ())


@pytest.mark.slow
def test_all_ranks_skip_and_end_when_one_has_bad_steps(data, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    for process in [start(as_rank, rank, port, data, tmp_path) for rank in range(2)]:
        process.join(240)
        assert process.exitcode == 0
    state = read_state(tmp_path)
    assert (state["step"], state["skipped_steps"], state["method"]["heads.0.encoder.bn1.num_batches_tracked"]) == (
        3,
        1,
        2,
    )


def test_a_disk_that_fails_between_steps_leaves_a_state(data, tmp_path, monkeypatch):
    def load(batches, first_step, **_):
        yield batches[first_step]
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(StepBatches, "load", load)
    with pytest.raises(OSError, match="Input/output"):
        train(data, tmp_path, 3)
    assert read_state(tmp_path)["step"] == 1


def test_a_cpu_trains_on_tiny_pictures_in_fp32_since_its_bf16_gradients_are_faulty(monkeypatch):
    monkeypatch.setattr("capsie_hub.layers.precision._cpu_has_bf16", lambda: True)
    dtypes = [
        replace(RECIPES[name], precision="fast").compute_dtype(torch.device("cpu")) for name in ("paper-tiny", "quick")
    ]
    assert dtypes == [torch.float32, torch.bfloat16] and RECIPES["paper-tiny"].model.image_size == 16


@pytest.mark.parametrize(("version", "dtype"), [("2.7.1", torch.float32), ("2.10.0", torch.float16)])
def test_mps_trains_in_fp16_only_where_torch_can_scale_the_loss(version, dtype, monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    assert RECIPES["paper-32"].compute_dtype(torch.device("mps")) == dtype
