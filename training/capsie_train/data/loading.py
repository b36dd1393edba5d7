"""Reading ahead in worker processes, for training and for the evaluation."""

import atexit
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from capsie_hub.errors import CapsIEError

Item = TypeVar("Item")


def read_ahead(read: Callable[[int], Item], indices: range, *, workers: int, pin: bool = False) -> Iterator[Item]:
    """`map(read, indices)`. With workers, `read` must be picklable."""
    loader = DataLoader(
        _ItemsOrErrors(read),
        batch_size=None,
        sampler=indices,
        num_workers=workers,
        pin_memory=pin,
        prefetch_factor=1 if workers else None,  # a batch of the paper's is 400 MB
        worker_init_fn=partial(_leave_signals_to_the_parent, _exit_flag()) if workers else None,
        multiprocessing_context="spawn" if workers else None,
        generator=torch.Generator(),  # or the loader would draw its seed from the caller's stream
    )
    for item in _start(loader):
        if isinstance(item, Exception):
            raise item
        yield item


def default_workers(device: torch.device) -> int:
    """None on a CPU, whose cores the step needs. Beside a GPU, this rank's share of the cores, up to 12."""
    if device.type == "cpu":
        return 0
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(12, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1))


def _start(loader: DataLoader[Any]) -> Iterator[Any]:
    """The processes started here inherit a blocked SIGUSR1, which a cluster may send to every process of the job.

    It would kill the workers, and multiprocessing's resource tracker, whose successor then fills the log with errors.
    """
    if os.name != "posix":
        return iter(loader)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    try:
        return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class _ItemsOrErrors(Dataset[Any]):
    """An error raised in a worker would arrive with the whole traceback in its message."""

    def __init__(self, read: Callable[[int], Any]) -> None:
        self.read = read

    def __getitem__(self, index: int) -> Any:
        try:
            return self.read(index)
        except (CapsIEError, OSError) as error:
            return error


@cache
def _exit_flag() -> Any:
    """Shared with the workers, and set just before Python ends any that are left with a SIGTERM of its own."""
    flag = multiprocessing.get_context("spawn").RawValue("b", 0)
    atexit.register(setattr, flag, "value", 1)
    return flag


def _leave_signals_to_the_parent(parent_exits: Any, worker: int) -> None:
    """A worker that died of a signal to the whole job would abort the step before the trainer could save."""
    if os.name == "posix":
        os.setpgid(0, 0)
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0) if parent_exits.value else None)  # SLURM signals all
