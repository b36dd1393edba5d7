"""One process or many: joining the others, and statistics over the batch that they hold together."""

import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from capsie_hub.layers.precision import at_least_float32, resolve_device

TIMEOUT = timedelta(hours=2)  # ranks wait while the first parses meshes or evaluates

Value = TypeVar("Value")


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    control: Any = None  # a gloo group, so that agreeing on a flag never waits for the GPU

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def share(self, count: int, rank: int | None = None) -> range:
        """A rank's part of `count` items. Where they do not divide, the first ranks take one more."""
        rank = self.rank if rank is None else rank
        each, spare = divmod(count, self.size)
        start = rank * each + min(rank, spare)
        return range(start, start + each + (rank < spare))

    def any(self, flag: bool) -> bool:
        """Whether the flag is set on any rank. Every rank must ask."""
        if self.size == 1:
            return flag
        count = torch.tensor(int(flag))
        dist.all_reduce(count, group=self.control)
        return bool(count)

    def barrier(self) -> None:
        self.any(False)

    def from_first(self, value: Value) -> Value:
        """The first rank's value. Every rank must ask."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, group=self.control)
        return values[0]

    @contextmanager
    def first_rank_first(self) -> Iterator[None]:
        """For downloads and caches, on which ranks would otherwise race."""
        if not self.is_first:
            self.barrier()
        yield
        if self.is_first:
            self.barrier()


_joined: list[World] = []  # a process can join only once, so calls inside the first share its world


@contextmanager
def join_world(device: str = "auto", patience: timedelta = TIMEOUT) -> Iterator[World]:
    """Join the ranks that torchrun or srun started, if either did. Each waits at a barrier for up to `patience`."""
    if _joined:
        yield _joined[0]
        return
    launch = launch_environment(dict(os.environ))
    rank, size = int(launch.get("RANK", 0)), int(launch.get("WORLD_SIZE", 1))
    target = resolve_device(device)
    if size == 1:
        yield World(target)
        return
    os.environ.update(launch)
    if target.type == "cuda":
        target = torch.device("cuda", int(launch.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        torch.cuda.set_device(target)
    dist.init_process_group("nccl" if target.type == "cuda" else "gloo", timeout=TIMEOUT)
    finished = False
    try:
        _joined.append(World(target, rank, size, dist.new_group(backend="gloo", timeout=patience)))
        yield _joined[0]
        finished = True
    finally:
        _joined.clear()
        # NCCL's shutdown can wait for ranks that are waiting for this one, and the error would never be printed.
        if finished or target.type != "cuda":
            dist.destroy_process_group()


def starts_as_first_rank() -> bool:
    """What `join_world` will find, for work that comes before it."""
    launch = launch_environment(dict(os.environ))
    return int(launch.get("WORLD_SIZE", 1)) == 1 or int(launch.get("RANK", 0)) == 0


def launch_environment(environment: dict[str, str]) -> dict[str, str]:
    """The variables that torch.distributed reads, worked out from srun's where torchrun has not set them."""
    # A batch script has SLURM_NTASKS too, though it runs only once; the size of the step is set by srun alone.
    tasks = environment.get("SLURM_STEP_NUM_TASKS", "1")
    # A shell from `srun --pty` has its step's variables. Tasks started from it inherit the port, but not its pid.
    in_shell = "SLURM_PTY_PORT" in environment and environment.get("SLURM_TASK_PID") != str(os.getpid())
    if "RANK" in environment or tasks == "1" or in_shell:
        return environment
    if "MASTER_ADDR" not in environment:
        command = ["scontrol", "show", "hostnames", environment["SLURM_STEP_NODELIST"]]
        environment = environment | {"MASTER_ADDR": subprocess.check_output(command, text=True).split()[0]}
    port = 20000 + int(environment["SLURM_JOB_ID"]) % 10000  # jobs that share a node must not share a port
    ranks = {"RANK": environment["SLURM_PROCID"], "LOCAL_RANK": environment["SLURM_LOCALID"], "WORLD_SIZE": tasks}
    return {"MASTER_PORT": str(port)} | environment | ranks


class _SumOverRanks(torch.autograd.Function):
    """Every rank's loss depends on every rank's input, so the gradients are summed as well."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _SumOverRanks.apply(gradient)


def gather(local: Tensor, start: int, total: int) -> Tensor:
    """All ranks' rows, given that this rank's begin at `start`. Differentiable, and the ranks' counts may differ."""
    if len(local) == total:
        return local
    before, after = (local.new_zeros(count, *local.shape[1:]) for count in (start, total - start - len(local)))
    return _SumOverRanks.apply(torch.cat([before, local, after]))


class GlobalBatchNorm(TorchFunctionMode):
    """Inside this, batch norms in training use all ranks' statistics. For CPUs, where SyncBatchNorm does not run."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.batch_norm and kwargs["training"]:
            return _global_batch_norm(*args, **kwargs)
        return func(*args, **(kwargs or {}))


def _global_batch_norm(
    values: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    axes = [0, *range(2, values.ndim)]
    per_channel = [-1] + [1] * (values.ndim - 2)
    precise = at_least_float32(values)
    sums = _SumOverRanks.apply(torch.cat([precise.sum(axes), precise.new_full((1,), values[:, 0].numel())]))
    count = sums[-1].detach()
    mean = sums[:-1] / count
    centred = precise - mean.view(per_channel)
    variance = _SumOverRanks.apply(centred.square().sum(axes)) / count
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean.detach(), momentum)
        running_var.lerp_(variance.detach() * count / (count - 1), momentum)
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    return (centred * scale.view(per_channel) + (0 if bias is None else bias.view(per_channel))).to(values.dtype)
