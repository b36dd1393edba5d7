"""Timing and memory of a piece of work."""

import ctypes
import gc
import math
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

CPU = torch.device("cpu")

Result = TypeVar("Result")


class Cost(NamedTuple):
    seconds: float
    gigabytes: float  # the peak above what was held before; NaN where the system cannot tell


def side_by_side(works: Mapping[str, Callable[[], object]], device: torch.device, repeats: int) -> dict[str, Cost]:
    """The median cost of each after a warm-up, taking turns so that a drifting machine affects all alike."""
    rounds = [{name: cost(work, device) for name, work in works.items()} for _ in range(repeats + 1)][1:]
    return {
        name: Cost._make(map(statistics.median, zip(*(run[name] for run in rounds), strict=True))) for name in works
    }


def cost(work: Callable[[], object], device: torch.device) -> Cost:
    before = _restart_peak(device)
    start = time.perf_counter()
    work()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return Cost(time.perf_counter() - start, (peak_bytes(device) - before) / 1e9)


def timed(work: Callable[[], Result], repeats: int = 1) -> tuple[Result, float]:
    """The last result, and the median of the seconds. Unlike `cost`, this leaves the process's peak memory alone."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - start)
    return result, statistics.median(seconds)


def printed(figures: dict[str, float]) -> dict[str, float]:
    print("\n".join(f"{name:<40}{value:.4g}" for name, value in figures.items()))
    return figures


def _restart_peak(device: torch.device) -> float:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    elif platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)  # or memory freed by earlier work would be reused unseen
        Path("/proc/self/clear_refs").write_text("5")
    return peak_bytes(device)


def peak_bytes(device: torch.device = CPU) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return math.nan
