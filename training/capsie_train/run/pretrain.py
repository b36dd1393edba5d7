"""A pretraining run from start to finish: data, model, loop, export and scores."""

import json
import logging
import os
import time
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from capsie_hub import CapsIE, CapsIEError
from capsie_hub.store.backbones import pretrained_encoder_weights
from capsie_hub.store.checkpoint import stored_config
from capsie_hub.store.files import write_text
from capsie_hub.store.registry import find_model
from capsie_hub.store.zoo import ZOO, resolve_name
from capsie_train.data.sources import EmptySplit, open_views, subset
from capsie_train.data.views.fingerprints import fingerprint_of
from capsie_train.data.views.splits import MESH_READING
from capsie_train.data.views.view_set import Split, ViewSet
from capsie_train.distributed import World, join_world
from capsie_train.evaluation.cache import weights_key
from capsie_train.evaluation.monitor import Monitor
from capsie_train.methods import create_method
from capsie_train.methods.batches import StepBatches
from capsie_train.recipe import Recipe
from capsie_train.recipes import first_stage
from capsie_train.recipes.corrections import TIMM_RESNET, as_begun, with_timm_resnet
from capsie_train.render.cluttered.photographs import PhotographPool
from capsie_train.run.feature_cache import CachedBatches
from capsie_train.run.flags import review_flags
from capsie_train.run.folder import RECIPE_NAME, check_resumable, claim
from capsie_train.run.growing import grow_head
from capsie_train.run.logs import RunLog
from capsie_train.run.loop import run_loop
from capsie_train.run.options import RunOptions
from capsie_train.run.results import finish, validate
from capsie_train.run.state import STATE_NAME, read_state, write_state
from capsie_train.run.teacher import TaughtBatches
from capsie_train.run.trainer import Trainer

STOPPED_STATUS = 75  # EX_TEMPFAIL: the state is saved, and the same command goes on

logger = logging.getLogger(__name__)


class RunEnding(NamedTuple):
    finished: bool
    signalled: bool  # in the last step, a run is both


def pretrain(recipe: Recipe, options: RunOptions) -> None:
    """Train, or resume the run in `options.out`. A signal saves the state and exits with status 75."""
    with join_world(options.device) as world:
        finished = _run(recipe, options, world).finished
    if not finished:
        raise SystemExit(STOPPED_STATUS)


def _run(recipe: Recipe, options: RunOptions, world: World, second_stage: Recipe | None = None) -> RunEnding:
    """The flags are those of any `second_stage`, and a useless one should not be named only after the first."""
    if recipe.objects_per_step < world.size:
        raise CapsIEError(f"{world.size} ranks cannot share {recipe.objects_per_step} objects a step. Use fewer.")
    with claim(options.out) if world.is_first else nullcontext():
        if recipe.follows and not options.init and not _run_first_stage(recipe, recipe.follows, options, world):
            return RunEnding(finished=False, signalled=True)

        with world.first_rank_first():  # the first rank downloads and fills caches for the others
            state = read_state(options.out) if (options.out / STATE_NAME).exists() else None
            options = replace(options, init=options.init and _tagged_init(options.init, state))
            initial = CapsIE.from_pretrained(options.init) if options.init else None
            if state is not None and state["step"] < state["steps"]:
                _allow_other_precision(state["recipe"], recipe, world)
            recipe = _settle(recipe, options, initial, state, world)
            teacher = CapsIE.from_pretrained(recipe.teacher) if recipe.teacher else None
            split: Split = "train" if options.hold_out else "all"
            opened = _open_split(recipe, options, split, teacher)
            photographs = _open_photographs(recipe, options)
            views = subset(opened, range(len(opened)), recipe.fixed_views) if recipe.fixed_views else opened
            inputs = _identify_inputs(options, views)
            if teacher is not None:
                taught_from = [weights_key(teacher), *(folder.fingerprint for folder in photographs)]
                inputs["teaching_fingerprint"] = fingerprint_of(*taught_from)
            if state is not None:
                if state["inputs"]["data_fingerprint"] == views.sampled_fingerprint:
                    state["inputs"]["data_fingerprint"] = views.fingerprint
                check_resumable(options.out, state, recipe, inputs)
            method = create_method(recipe, len(views.classes))
            if world.is_first:
                review_flags(second_stage or recipe, options, opened, world.device)
            if state is None:
                _load_starting_weights(method.models[0], recipe, initial, teacher, options.out)
            validates = world.is_first and options.evaluate_objects > 0
            scored = _open_split(recipe, options, split) if teacher and validates else views
            monitor = _create_monitor(recipe, options, scored) if validates else None

        batches = StepBatches(views, recipe, world.share(recipe.objects_per_step), method.grid, photographs)
        batches.steps = _planned_steps(recipe, state, inputs)
        trainer = Trainer(method, world, batches.steps, compiled=options.compile)
        earlier_seconds = 0.0 if state is None else _resume(trainer, state, inputs)
        source = _with_cache(batches, trainer, options, teacher)
        del state, initial  # each holds a second copy of the weights

        with closing(_open_log(trainer, inputs, options)) if world.is_first else nullcontext() as log:
            signalled = _train(trainer, source, monitor, log, inputs, earlier_seconds, options)
            world.barrier()  # a launcher kills the other ranks when one exits, so none may leave before the save
            if log is not None:
                finish(trainer, monitor, log, options.out)
    return RunEnding(finished=trainer.step == trainer.steps, signalled=signalled)


def _tagged_init(name: str, state: dict[str, Any] | None) -> str:
    """A plain zoo name means its newest tag, or the one that the run began with."""
    began_with = ZOO.get(state["inputs"]["init"]) if state else None
    return began_with.name if began_with and began_with.plain_name == name else resolve_name(name)


def _allow_other_precision(stored: dict[str, Any], recipe: Recipe, world: World) -> None:
    """The weights are in fp32 either way, and a run that overflows may go on in full precision."""
    if stored["precision"] != recipe.precision and world.is_first:
        logger.warning("The run had --precision %s, and now has %s.", stored["precision"], recipe.precision)
    stored["precision"] = recipe.precision


def _settle(
    recipe: Recipe, options: RunOptions, initial: CapsIE | None, state: dict[str, Any] | None, world: World
) -> Recipe:
    """The recipe that fits the run's starting weights or, if the run has begun, what the command meant then."""
    readings = [recipe] if options.flags is None else [recipe, options.flags.literal]
    if initial is not None:
        readings = [
            replace(one, model=initial.config, encoder_weights=None, follows=None, grows_from=None) for one in readings
        ]
    recipe = readings[0]
    if state is not None:
        settled = as_begun(readings, state["recipe"]) or recipe
        changes = "; ".join(recipe.differences(settled.to_dict()))
        note = f"The run goes on as it began, though its command can now mean another recipe: {changes}."
    else:
        settled = with_timm_resnet(recipe) if _starts_from_timm_resnet(recipe, options.out) else recipe
        note = f"The starting weights do not fit {recipe.model.encoder}, so --model.encoder is {TIMM_RESNET}."
    if settled != recipe and world.is_first:
        logger.warning("%s", note)
    return settled


def _starts_from_timm_resnet(recipe: Recipe, out: Path) -> bool:
    if recipe.follows:
        return stored_config(find_model(out / recipe.follows / "model")).encoder == TIMM_RESNET
    return bool(recipe.encoder_weights)


def _run_first_stage(recipe: Recipe, name: str, options: RunOptions, world: World) -> bool:
    """Returns whether the second stage can go ahead. A model that lies there without a run is taken as it is."""
    first = first_stage(recipe)
    if recipe.model.encoder == TIMM_RESNET:
        first = with_timm_resnet(first)
    folder = options.out / name
    if not world.any(world.is_first and not (options.out / STATE_NAME).exists()):
        return True
    with torch.device("meta"):  # a mistake in the second stage should not show only after the first
        create_method(recipe, classes=2)
    is_given = world.any(world.is_first and (folder / "model").is_dir() and not (folder / STATE_NAME).exists())
    encoder = (CapsIE.from_pretrained(folder / "model").config if is_given else first.model).encoder
    if encoder not in (recipe.model.encoder, with_timm_resnet(recipe).model.encoder):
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
        return not _run(first, replace(options, out=folder), world, recipe).signalled
    except CapsIEError as error:
        raise CapsIEError(f"{error} {own_settings}") from None


def _open_split(recipe: Recipe, options: RunOptions, split: Split, teacher: CapsIE | None = None) -> ViewSet:
    return open_views(
        options.data,
        split,
        image_size=(teacher.config if teacher else recipe.model).image_size,
        resize=recipe.model.resize,
        scene=recipe.scene,
        classes=recipe.classes,
        rotation_range=recipe.rotation_range,
        backgrounds=options.backgrounds,
        up=options.up,
    )


def _open_photographs(recipe: Recipe, options: RunOptions) -> list[PhotographPool]:
    if options.photographs and recipe.teacher is None:
        raise CapsIEError(
            "--photographs have no poses, so they need a --teacher. Use the recipe distil, or leave them out."
        )
    return [PhotographPool(folder, "train" if options.hold_out else "all") for folder in options.photographs]


def _identify_inputs(options: RunOptions, views: ViewSet) -> dict[str, Any]:
    return {
        "data": list(options.data),
        "data_fingerprint": views.fingerprint,
        "up": options.up,
        "hold_out": options.hold_out,
        "mesh_reading": MESH_READING,
        "objects": len(views),
        "init": options.init,
        "init_fingerprint": sorted(find_model(options.init).checksums.values()) if options.init else None,
    }


def _planned_steps(recipe: Recipe, state: dict[str, Any] | None, inputs: dict[str, Any]) -> int:
    """A run keeps the length that it began with, even where an upgrade reads more of its meshes."""
    began = inputs if state is None else state["inputs"]
    inputs["steps"] = began.get("steps") or recipe.total_steps(began["objects"])
    return inputs["steps"]


def _load_starting_weights(
    model: CapsIE, recipe: Recipe, initial: CapsIE | None, teacher: CapsIE | None, out: Path
) -> None:
    """A new run starts from a whole model, from its first stage's encoder, or from timm's. Otherwise it is random."""
    if initial is not None:
        model.load_state_dict(initial.state_dict())
    elif recipe.follows:
        model.encoder.load_state_dict(CapsIE.from_pretrained(out / recipe.follows / "model").encoder.state_dict())
    elif recipe.encoder_weights:
        weights = pretrained_encoder_weights(model.config.encoder, recipe.encoder_weights, model.config.encoder_size)
        model.encoder.load_state_dict(weights)
    if teacher is not None and initial is None and teacher.config.pair_layers == model.config.pair_layers > 0:
        model.projector.pairs.load_state_dict(teacher.projector.pairs.state_dict(), strict=False)
    if recipe.grows_from:
        grow_head(model, CapsIE.from_pretrained(recipe.grows_from))


def _create_monitor(recipe: Recipe, options: RunOptions, views: ViewSet) -> Monitor:
    held_out = None
    with suppress(EmptySplit):
        held_out = _open_split(recipe, options, "val") if options.hold_out else None
    return Monitor(views, held_out, options.evaluate_objects, frozen_encoder=recipe.freezes_encoder)


def _resume(trainer: Trainer, state: dict[str, Any], inputs: dict[str, Any]) -> float:
    """Returns the seconds that the run has already taken."""
    trainer.restore(state)
    inputs["init_fingerprint"] = state["inputs"]["init_fingerprint"]  # a bundled model may since have been replaced
    return state["seconds"]


def _open_log(trainer: Trainer, inputs: dict[str, Any], options: RunOptions) -> RunLog:
    print(_describe(trainer, inputs["objects"]), flush=True)
    write_text(options.out / RECIPE_NAME, json.dumps({"recipe": trainer.recipe.to_dict(), **inputs}, indent=2) + "\n")
    return RunLog(options.out, trainer.step, trainer.steps, tensorboard=options.tensorboard)


def _train(
    trainer: Trainer,
    batches: StepBatches | CachedBatches,
    monitor: Monitor | None,
    log: RunLog | None,
    inputs: dict[str, Any],
    earlier_seconds: float,
    options: RunOptions,
) -> bool:
    """Returns whether a signal arrived."""
    started = time.monotonic() - earlier_seconds

    def save() -> None:
        write_state(options.out, trainer.state() | {"inputs": inputs, "seconds": time.monotonic() - started})

    def evaluate() -> None:
        if monitor is not None:
            validate(monitor, trainer.method.models[0], log, trainer.step, final=False)

    if monitor is not None and options.init and trainer.step == 0:  # on the final score's objects, so the two compare
        validate(monitor, trainer.method.models[0], log, 0, final=True)
    return run_loop(
        trainer,
        batches.load(trainer.step, workers=_workers(options, trainer.world), device=trainer.world.device),
        log,
        save=save,
        save_seconds=60 * options.save_minutes,
        evaluate=evaluate,
        evaluate_every=max(200, trainer.steps // 10) if options.evaluate_every is None else options.evaluate_every,
    )


def _with_cache(
    batches: StepBatches, trainer: Trainer, options: RunOptions, teacher: CapsIE | None
) -> StepBatches | CachedBatches:
    cached: CachedBatches
    if teacher is not None:
        cached = TaughtBatches(batches, trainer.method, options.cache_gigabytes, teacher)
    elif trainer.recipe.freezes_encoder:
        cached = CachedBatches(batches, trainer.method, options.cache_gigabytes)
    else:
        return batches
    if trainer.world.is_first and cached.bytes:
        cached.check_space()
        tqdm.write(f"The encoder's features take up to {cached.bytes / 1e9:.1f} GB in {cached.reader.folder}")
    return cached


def _workers(options: RunOptions, world: World) -> int:
    if options.workers is not None or world.device.type == "cpu":
        return max(0, options.workers or 0)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(12, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1))


def _describe(trainer: Trainer, objects: int) -> str:
    recipe = trainer.recipe
    world = trainer.world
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
