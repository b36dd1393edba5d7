"""Real processes on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import time
from dataclasses import replace

import pytest
import torch

from capsie_hub import CapsIE
from capsie_train.cli import main
from capsie_train.data.sources import open_views
from capsie_train.distributed import World, join_world, launch_environment
from capsie_train.methods import create_method
from capsie_train.methods.batches import StepBatches
from capsie_train.recipes import RECIPES
from capsie_train.run.state import read_state
from capsie_train.run.trainer import Trainer, synchronize_batch_norms
from helpers.paths import ROOT
from helpers.tiny_runs import FIRST_STAGE, arguments, start, torchrun, write_views

LAUNCHER = ROOT / "training/pretrain.py"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_views(tmp_path_factory.mktemp("data"))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def under_srun(rank, port, function, *args):
    os.environ.update(SLURM_STEP_NUM_TASKS="2", SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank), SLURM_JOB_ID="7")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, GLOO_SOCKET_IFNAME=socket.if_nameindex()[0][1])
    function(*args)


def two_steps(data, folder):
    """Losses, gradients and batch norm statistics in float64, of 5 objects, which two ranks cannot share evenly."""
    views, results = open_views([data], "all", image_size=32), {}
    with join_world("cpu") as world:
        for name in ("paper-16", "zoo-long"):
            model = replace(RECIPES[name].model, encoder="test_resnet", image_size=32, capsules=3)
            extra = (2,) if RECIPES[name].extra_capsules else ()
            recipe = replace(RECIPES[name], model=model, objects_per_step=5, extra_capsules=extra, precision="full")
            trainer = Trainer(create_method(recipe, 0).double(), world, 10)
            for step in range(2):
                batch = StepBatches(views, recipe, world.share(5))[step]
                results[name, step] = trainer.train_step(batch._replace(rotations=batch.rotations.double()))
            results[name] = {key: value.grad for key, value in trainer.method.named_parameters() if value.requires_grad}
            results[name] |= dict(trainer.method.named_buffers())
    torch.save(results, folder / f"{world.rank}-of-{world.size}.pt")


@pytest.mark.slow
def test_two_ranks_give_the_loss_and_gradients_of_one(data, tmp_path):
    port = free_port()
    ranks = [start(under_srun, rank, port, two_steps, data, tmp_path) for rank in range(2)]
    two_steps(data, tmp_path)
    for rank, process in enumerate(ranks):
        process.join(240)
        assert process.exitcode == 0
        found, expected = torch.load(tmp_path / f"{rank}-of-2.pt"), torch.load(tmp_path / "0-of-1.pt")
        torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-5)


@pytest.mark.slow
def test_a_signal_to_one_rank_stops_both_and_one_rank_resumes(data, tmp_path):
    port, command = free_port(), arguments(data, tmp_path, 25, "--save-minutes", 0)
    ranks = [start(under_srun, rank, port, main, command) for rank in range(2)]
    while ranks[0].is_alive() and ranks[1].is_alive() and not (tmp_path / "state.pt").exists():
        time.sleep(0.01)
    os.kill(ranks[1].pid, signal.SIGUSR1)
    for process in ranks:
        process.join(240)
        assert process.exitcode == 75
    assert read_state(tmp_path)["step"] < 25
    main(arguments(data, tmp_path, 25))
    assert CapsIE.from_pretrained(tmp_path).projector.pose_norm.num_batches_tracked == 25


def two_stages(command):
    RECIPES["first"] = FIRST_STAGE
    main([*command, "--follows", "first", "--objective.embedding-memory", "2"])


@pytest.mark.slow
def test_two_ranks_train_both_stages(data, tmp_path):
    port, command = free_port(), arguments(data, tmp_path, 2)
    for process in [start(under_srun, rank, port, two_stages, command) for rank in range(2)]:
        process.join(240)
        assert process.exitcode == 0
    assert CapsIE.from_pretrained(tmp_path).encoder.bn1.num_batches_tracked == 3 + 2


@pytest.mark.slow
def test_two_torchrun_nodes_train_together(data, tmp_path):
    job = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    environment = {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
    script = [LAUNCHER, *arguments(data, tmp_path, 3)[1:]]
    logs = [tmp_path / f"node{rank}.log" for rank in range(2)]
    for node in [start(torchrun, logs[rank], environment, *job, f"--node-rank={rank}", *script) for rank in range(2)]:
        node.join(240)
        assert node.exitcode == 0
    printed = [log.read_text() for log in logs]
    assert "2 ranks take 3, 2 objects" in printed[0] and "Training" not in printed[1]
    assert CapsIE.from_pretrained(tmp_path).projector.pose_norm.num_batches_tracked == 3


def test_synchronized_batch_norms_leave_a_shared_encoders_function_as_it_is():
    model = replace(RECIPES["zoo"].model, encoder="test_efficientnet", image_size=32, capsules=3)
    method = create_method(replace(RECIPES["zoo"], model=model, extra_capsules=(2,), frozen=()), 0).eval()
    images = torch.randn(2, 3, 32, 32)
    expected = [model(images) for model in method.models]
    synchronize_batch_norms(method)
    norms = [part for part in method.modules() if isinstance(part, torch.nn.modules.batchnorm._BatchNorm)]
    assert all(isinstance(norm, torch.nn.SyncBatchNorm) for norm in norms)
    torch.testing.assert_close([model(images) for model in method.models], expected, atol=0, rtol=0)


def test_the_papers_batch_on_three_ranks():
    shares = [World(torch.device("cpu"), rank, 3).share(1024) for rank in range(3)]
    assert shares == [range(342), range(342, 683), range(683, 1024)]


def test_srun_is_recognised_and_a_batch_script_alone_is_not(tmp_path, monkeypatch):
    (tmp_path / "scontrol").write_text('#!/bin/sh\n[ "$3" = "gpu[3-4]" ] && printf "gpu3\\ngpu4\\n"\n')
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    job = {"SLURM_NTASKS": "6", "SLURM_PROCID": "4", "SLURM_LOCALID": "1", "SLURM_JOB_ID": "10123"}
    assert launch_environment(job) == job
    step = job | {"SLURM_STEP_NUM_TASKS": "6", "SLURM_STEP_NODELIST": "gpu[3-4]"}
    ranks = {"RANK": "4", "LOCAL_RANK": "1", "WORLD_SIZE": "6", "MASTER_ADDR": "gpu3", "MASTER_PORT": "20123"}
    assert launch_environment(step) == step | ranks
    assert launch_environment(step | {"RANK": "9"})["RANK"] == "9"


def test_an_interactive_shell_is_one_process_and_a_step_started_from_it_is_not():
    shell = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_JOB_ID": "7"}
    shell |= {"MASTER_ADDR": "127.0.0.1", "SLURM_PTY_PORT": "40001", "SLURM_TASK_PID": str(os.getppid())}
    assert "WORLD_SIZE" not in launch_environment(shell)
    assert launch_environment(shell | {"SLURM_TASK_PID": str(os.getpid())})["WORLD_SIZE"] == "4"


@pytest.mark.parametrize(("status", "asked"), [(75, "requeue 7\n"), (1, ""), (0, "")])
def test_the_batch_script_requeues_a_saved_run_where_slurm_kills_on_a_bad_exit(status, asked, tmp_path):
    stand_ins = {
        "srun": f'[ -z "$SLURM_PTY_PORT" ] && case "$*" in *--kill-on-bad-exit=0*) exit {status};; esac; exit 143',
        "scontrol": 'echo "$*"',
    }
    for name, script in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    job = {"PATH": str(tmp_path), "SLURM_JOB_ID": "7", "SLURM_PTY_PORT": "40001"}
    command = [shutil.which("bash"), LAUNCHER.with_name("paper.sbatch"), "paper-32", "pack"]
    done = subprocess.run(command, env=job, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (status, asked)
