"""Spreading work over processes."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Any

from capsie_hub.errors import CapsIEError

Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]

MIN_ITEMS = 8  # below this, starting processes costs more than it saves


@contextmanager
def parallel_map(workers: int | None) -> Iterator[Mapper]:
    """Yield something like `map`. None means a process for each core, up to 32; one worker means this process."""
    if workers is None:
        workers = min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, 32)
    if workers < 1:
        raise CapsIEError(f"--workers is {workers}. Give 1 or more.")
    if workers == 1:
        yield map
        return
    method = "fork" if sys.platform == "linux" else "spawn"  # a spawned worker imports torch again, for nothing
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context(method), _start_worker)
    try:
        yield lambda job, items: pool.map(job, items) if len(items) >= MIN_ITEMS else map(job, items)
    except BrokenProcessPool as error:
        raise CapsIEError("A worker died, perhaps for want of memory. Run again with fewer --workers.") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """A pool's workers would wait for ever once their parent is killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
