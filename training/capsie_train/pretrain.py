"""A pretraining run from start to finish: data, model, loop, export and scores."""

import json
import os
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from capsie_hub import CapsIE, CapsIEError
from capsie_hub.store.backbones import pretrained_encoder_weights
from capsie_hub.store.files import write_text
from capsie_hub.store.registry import find_model
from capsie_train.data.sources import EmptySplit, open_views
from capsie_train.distributed import World, join_world
from capsie_train.evaluation.monitor import Monitor
from capsie_train.methods import create_method
from capsie_train.methods.batches import StepBatches
from capsie_train.recipe import Recipe
from capsie_train.recipes import first_stage
from capsie_train.run.export import models_in
from capsie_train.run.folder import RECIPE_NAME, SCORES_NAME, claim, resumable_state
from capsie_train.run.logs import RunLog
from capsie_train.run.loop import run_loop
from capsie_train.run.state import STATE_NAME, write_state
from capsie_train.run.trainer import Trainer

STOPPED_STATUS = 75  # EX_TEMPFAIL: the state is saved, and the same command goes on


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """Where and how a run executes. All but the data and the starting model may change when it resumes."""

    out: Path = Path("runs/pretrain")
    """The run's folder. The trained model lands in its model/."""
    data: tuple[str, ...] = ("builtin",)
    """Any of: a 3DIEBench folder, a pack, a folder with views.csv, meshes, or builtin."""
    init: str | None = None
    """Continue from this model (zoo name, folder or Hub id), whose config replaces the recipe's."""
    device: str = "auto"
    workers: int | None = None
    """Loader processes for each rank. By default none on a CPU, and up to 12 beside a GPU."""
    compile: bool = False
    """Run the encoder through torch.compile."""
    save_minutes: float = 5.0
    evaluate_every: int | None = None
    """Steps between held-out scores: 0 for none; by default a tenth of the run, and at least 200."""
    evaluate_objects: int = 200
    """The final score uses at most this many held-out objects, and those on the way a fifth as many. 0 skips both."""
    tensorboard: bool = False


class Outcome(NamedTuple):
    finished: bool
    signalled: bool  # in the last step, a run is both


def pretrain(recipe: Recipe, options: RunOptions) -> None:
    """Train, or resume the run in `options.out`. A signal saves the state and exits with status 75."""
    with join_world(options.device) as world:
        finished = _run(recipe, options, world).finished
    if not finished:
        raise SystemExit(STOPPED_STATUS)


def _run(recipe: Recipe, options: RunOptions, world: World) -> Outcome:
    with ExitStack() as stack:
        if recipe.objects_per_step < world.size:
            raise CapsIEError(f"{world.size} ranks cannot share {recipe.objects_per_step} objects a step. Use fewer.")
        if world.is_first:
            stack.enter_context(claim(options.out))
        if options.init:
            recipe = replace(recipe, follows=None)
        if recipe.follows and not _run_first_stage(recipe, recipe.follows, options, world):
            return Outcome(finished=False, signalled=True)
        with world.first_rank_first():
            initial = CapsIE.from_pretrained(options.init) if options.init else None
            if initial is not None:
                recipe = replace(recipe, model=initial.config, encoder_weights=None)
            config = recipe.model
            settings: dict[str, Any] = {"image_size": config.image_size, "resize": config.resize}
            settings |= {"scene": recipe.scene, "classes": recipe.classes, "rotation_range": recipe.rotation_range}
            views = open_views(options.data, "train", **settings)
            inputs = {
                "data": list(options.data),
                "data_fingerprint": views.fingerprint,
                "objects": len(views),
                "init": options.init,
                "init_fingerprint": sorted(find_model(options.init).checksums.values()) if options.init else None,
            }
            state = resumable_state(options.out, recipe, inputs)
            method = create_method(recipe, len(views.classes))
            if state is None and initial is not None:
                method.models[0].load_state_dict(initial.state_dict())
            elif state is None and recipe.follows:
                start = CapsIE.from_pretrained(options.out / recipe.follows / "model")
                method.models[0].encoder.load_state_dict(start.encoder.state_dict())
                del start
            elif state is None and recipe.encoder_weights:
                weights = pretrained_encoder_weights(config.encoder, recipe.encoder_weights, config.image_size)
                method.models[0].encoder.load_state_dict(weights)
            monitor = None
            if world.is_first and options.evaluate_objects > 0:
                held_out = None
                with suppress(EmptySplit):
                    held_out = open_views(options.data, "val", **settings)
                monitor = Monitor(views, held_out, options.evaluate_objects)

        batches = StepBatches(views, recipe, world.share(recipe.objects_per_step))
        trainer = Trainer(method, world, batches.steps, compiled=options.compile)
        started = time.monotonic()
        if state is not None:
            trainer.restore(state)
            inputs["init_fingerprint"] = state["inputs"]["init_fingerprint"]
            started -= state["seconds"]
        del state, initial

        log = None
        if world.is_first:
            print(_describe(trainer, len(views)), flush=True)
            write_text(options.out / RECIPE_NAME, json.dumps({"recipe": recipe.to_dict(), **inputs}, indent=2) + "\n")
            log = RunLog(options.out, trainer.step, trainer.steps, tensorboard=options.tensorboard)
            stack.enter_context(closing(log))

        def save() -> None:
            write_state(options.out, trainer.state() | {"inputs": inputs, "seconds": time.monotonic() - started})

        def evaluate() -> None:
            if monitor is not None and log is not None:
                _score(monitor, method.models[0], log, trainer.step, final=False)

        every = max(200, trainer.steps // 10) if options.evaluate_every is None else options.evaluate_every
        signalled = run_loop(
            trainer,
            batches.load(trainer.step, workers=_workers(options, world), device=world.device),
            log,
            save=save,
            save_seconds=60 * options.save_minutes,
            evaluate=evaluate,
            evaluate_every=every,
        )
        world.barrier()  # a launcher kills the other ranks when one exits, so none may leave before the save
        if log is not None:
            log.bar.close()
            _finish(trainer, monitor, log, options.out)
    return Outcome(trainer.step == trainer.steps, signalled)


def _run_first_stage(recipe: Recipe, name: str, options: RunOptions, world: World) -> bool:
    """Returns whether the second stage can go ahead. A model that lies there without a run is taken as it is."""
    first, folder = first_stage(recipe), options.out / name
    if not world.any(world.is_first and not (options.out / STATE_NAME).exists()):
        return True
    with torch.device("meta"):  # a mistake in the second stage should not show only after the first
        create_method(recipe, classes=2)
    is_given = world.any(world.is_first and (folder / "model").is_dir() and not (folder / STATE_NAME).exists())
    encoder = (CapsIE.from_pretrained(folder / "model").config if is_given else first.model).encoder
    if encoder != recipe.model.encoder:
        raise CapsIEError(
            f"The run follows {name}, whose encoder is {encoder}, but its own is {recipe.model.encoder}. "
            "Use the same encoder, or pass --follows None."
        )
    if is_given:
        return True
    own_settings = f"The first stage, {name}, has its own model, objective and length; --follows None skips it."
    if world.is_first:
        print(own_settings, flush=True)
    try:
        return not _run(first, replace(options, out=folder), world).signalled
    except CapsIEError as error:
        raise CapsIEError(f"{error} {own_settings}") from None


def _finish(trainer: Trainer, monitor: Monitor | None, log: RunLog, out: Path) -> None:
    if trainer.step < trainer.steps:
        print(f"Stopped at step {trainer.step:,} and saved. The same command resumes.")
        return
    scores = {}
    for index, model in enumerate(models_in(trainer.state())):
        folder = out / ("model" if index == 0 else f"model-{model.config.capsules}")
        _save_once(model, folder)
        print(f"Model: {folder}")
        if monitor is not None:
            model.to(trainer.world.device)
            scores[folder.name] = _score(monitor, model, log if index == 0 else None, trainer.step, final=True)
    if scores:
        write_text(out / SCORES_NAME, json.dumps(scores, indent=2) + "\n")
    log.draw_curves()


def _save_once(model: CapsIE, folder: Path) -> None:
    """An export made on the way must neither be replaced unasked nor pass for the result."""
    if not (folder / "config.json").exists():
        model.save_pretrained(folder)
        return
    found, final = CapsIE.from_pretrained(folder).state_dict(), model.state_dict()
    if found.keys() != final.keys() or not all(found[name].equal(final[name]) for name in final):
        raise FileExistsError(
            f"The run is finished and saved, but {folder} holds other weights than its final ones. "
            "Move that folder away, and repeat the command."
        )


def _score(monitor: Monitor, model: CapsIE, log: RunLog | None, step: int, *, final: bool) -> dict[str, float]:
    report = monitor.score(model, final=final)
    tqdm.write("\n".join([f"Step {step:,}: {report.summary}", *(f"Warning: {text}" for text in report.warnings)]))
    if log is not None:
        log.record(step, {f"val/{name}": value for name, value in report.scores.items()})
        if not final:
            log.draw_curves()
    return report.scores


def _workers(options: RunOptions, world: World) -> int:
    if options.workers is not None or world.device.type == "cpu":
        return max(0, options.workers or 0)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(12, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1))


def _describe(trainer: Trainer, objects: int) -> str:
    recipe, world = trainer.recipe, trainer.world
    lines = [
        f"Training {recipe.method} on {objects:,} objects: {trainer.steps:,} steps of {recipe.objects_per_step:,} "
        f"objects x {recipe.views_per_object} views at {recipe.model.image_size} px, on {world.device.type} in "
        f"{str(trainer.dtype).removeprefix('torch.')}."
    ]
    if world.size > 1:
        shares = ", ".join(str(len(world.share(recipe.objects_per_step, rank))) for rank in range(world.size))
        mode = "gloo, summed over ranks" if trainer.sync_on_cpu else "NCCL, SyncBatchNorm"
        lines.append(f"{world.size} ranks take {shares} objects a step. Batch norm ({mode}) and losses see them all.")
    if trainer.step:
        lines.append(f"Resuming after step {trainer.step:,}.")
    return "\n".join(lines)
