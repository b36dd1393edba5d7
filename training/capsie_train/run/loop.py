"""The training loop: step, report, save, and stop cleanly when asked to."""

import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

import torch
from torch import Tensor
from tqdm import tqdm

from capsie_train.evaluation.monitor import Monitor
from capsie_train.methods.batches import Batch
from capsie_train.run.logs import RunLog
from capsie_train.run.options import RunOptions
from capsie_train.run.results import validate
from capsie_train.run.state import diverged
from capsie_train.run.trainer import Trainer

REPORT_EVERY = 10  # steps; reading the loss waits for the device


def run_loop(
    trainer: Trainer, batches: Iterable[Batch], log: RunLog | None, monitor: Monitor | None, options: RunOptions
) -> bool:
    """Train to the last step or a signal, and save. Returns whether any rank had a signal.

    Only the first rank has a `log` and a `monitor`; only it evaluates and saves.
    """
    model = trainer.method.models[0]
    if monitor is not None and options.init and trainer.step == 0:  # on the final score's objects, so the two compare
        validate(monitor, model, log, 0, final=True)
    evaluate_every = max(200, trainer.steps // 10) if options.evaluate_every is None else options.evaluate_every
    pending: list[dict[str, Tensor]] = []
    images_per_step = trainer.recipe.objects_per_step * trainer.recipe.views_per_object
    saved_at = reported_at = time.monotonic()
    reported_skips = 0
    with _stop_requests() as stop_requested:
        for batch in _saving_if_unreadable(batches, trainer, options.out):
            pending.append(trainer.train_step(batch))
            stopping = trainer.world.any(stop_requested.is_set()) or trainer.step == trainer.steps
            is_shared_report = stopping or trainer.step % REPORT_EVERY == 0  # the ranks' clocks differ
            if is_shared_report and trainer.bad_steps.are_repeated(trainer.steps):
                _give_up(trainer, options.out)
            saving = stopping or time.monotonic() - saved_at >= 60 * options.save_minutes
            scoring = evaluate_every > 0 and trainer.step % evaluate_every == 0 and not stopping
            if log is not None:
                log.bar.update()
            if saving or scoring or is_shared_report:
                means = _finite_means(pending)
                speed = len(pending) * images_per_step / (time.monotonic() - reported_at)
                if log is not None:
                    rate = trainer.optimizer.param_groups[-1]["lr"]
                    if (skipped := int(trainer.bad_steps.total)) > reported_skips:
                        tqdm.write(f"Warning: steps that were not finite are skipped, {skipped:,} so far.")
                        reported_skips = skipped
                    means |= {"skipped_steps": skipped} if skipped else {}
                    log.record(trainer.step, means | {"learning_rate": rate, "images_per_second": speed})
                    if saving:
                        trainer.save(options.out)
                    if scoring and monitor is not None:
                        validate(monitor, model, log, trainer.step, final=False)
                pending = []
                reported_at = time.monotonic()
                saved_at = reported_at if saving else saved_at
            if stopping:
                break
    return trainer.world.any(stop_requested.is_set())


def _saving_if_unreadable(batches: Iterable[Batch], trainer: Trainer, out: Path) -> Iterator[Batch]:
    """A disk that fails between two steps leaves the trainer whole."""
    has_trained = False
    try:
        for batch in batches:
            yield batch
            has_trained = True
    except OSError:
        if has_trained:
            trainer.save(out)
        raise


def _give_up(trainer: Trainer, out: Path) -> NoReturn:
    error = diverged(trainer.step)
    trainer.rewind()
    if trainer.step:
        trainer.save(out)
    trainer.world.barrier()  # a launcher kills the other ranks when one exits
    raise error


def _finite_means(metrics: list[dict[str, Tensor]]) -> dict[str, float]:
    rows = torch.stack([torch.stack(list(values.values())) for values in metrics]).cpu()
    rows = rows[rows.isfinite().all(1)]
    return dict(zip(metrics[0], rows.mean(0).tolist(), strict=True)) if len(rows) else {}


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Signals only set a flag, so the step in progress ends whole."""
    requested = threading.Event()
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
    previous = {number: signal.signal(number, lambda *_: requested.set()) for number in numbers if in_main_thread}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
