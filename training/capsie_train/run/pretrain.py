"""A pretraining run from start to finish: data, model, loop, export and scores."""

import json
import logging
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from tqdm import tqdm

from capsie_hub import CapsIE, CapsIEError
from capsie_hub.layers.encoders.sie_resnet import SIE_RESNET
from capsie_hub.store.backbones import pretrained_encoder_weights
from capsie_hub.store.checkpoint import stored_config
from capsie_hub.store.files import write_text
from capsie_hub.store.registry import find_model
from capsie_hub.store.zoo import resolve_name
from capsie_train.data.loading import default_workers
from capsie_train.data.sources import EmptySplit, open_views, subset
from capsie_train.data.views.fingerprints import fingerprint_of
from capsie_train.data.views.splits import MESH_READING
from capsie_train.data.views.view_set import Split, ViewSet
from capsie_train.distributed import World, join_world
from capsie_train.evaluation.features.cache import weights_key
from capsie_train.evaluation.monitor import Monitor
from capsie_train.evaluation.sets.trained_objects import read_trained_objects
from capsie_train.methods import create_method
from capsie_train.methods.batches import StepBatches
from capsie_train.recipe import Recipe
from capsie_train.recipes import RECIPES
from capsie_train.render.cluttered.photographs import PhotographPool
from capsie_train.run.feature_cache import CachedBatches
from capsie_train.run.flags import review_flags, with_method
from capsie_train.run.folder import RECIPE_NAME, claim
from capsie_train.run.growing import grow_head
from capsie_train.run.logs import RunLog
from capsie_train.run.loop import run_loop
from capsie_train.run.options import Flags, RunOptions
from capsie_train.run.results import finish
from capsie_train.run.resume import model_fingerprint, resumed_inputs, resumed_recipe
from capsie_train.run.state import STATE_NAME, read_state
from capsie_train.run.teacher import TaughtBatches
from capsie_train.run.trainer import Trainer

STOPPED_STATUS = 75  # EX_TEMPFAIL: the state is saved, and the same command goes on
TIMM_RESNET = "resnet18"
# A first stage must see no classes or rotations that the second leaves out.
SHARED_BY_STAGES = ("classes", "scene", "rotation_range", "precision")

logger = logging.getLogger(__name__)


def pretrain(recipe: Recipe, options: RunOptions) -> None:
    """Train, or resume the run in `options.out`. A signal saves the state and exits with status 75."""
    with join_world(options.device) as world:
        is_done = _run(recipe, options, world)
    if not is_done:
        raise SystemExit(STOPPED_STATUS)


def _run(recipe: Recipe, options: RunOptions, world: World, second_stage: Recipe | None = None) -> bool:
    """Returns False if a signal left work undone. The flags are those of any `second_stage`, and are reviewed now."""
    with claim(options.out) if world.is_first else nullcontext():
        is_new = world.from_first(not (options.out / STATE_NAME).exists())
        has_first_stage = is_new and recipe.follows and not options.init
        if has_first_stage and not _run_first_stage(recipe, options, world):
            return False

        with world.first_rank_first():  # the first rank downloads and fills caches for the others
            state = None if is_new else read_state(options.out)
            recipe = _resolve_recipe(recipe, options, state)
            if recipe.objects_per_step < world.size:
                raise CapsIEError(
                    f"{world.size} ranks cannot share {recipe.objects_per_step} objects a step. Use fewer."
                )
            teacher = CapsIE.from_pretrained(recipe.teacher) if recipe.teacher else None
            split: Split = "train" if options.hold_out else "all"
            opened = _open_split(recipe, options, split, teacher)
            if options.photographs and teacher is None:
                raise CapsIEError("--photographs have no poses, so they need a --teacher. Use the recipe distil.")
            photographs = [PhotographPool(folder, split) for folder in options.photographs]
            views = subset(opened, range(len(opened)), recipe.fixed_views) if recipe.fixed_views else opened
            inputs = _identify_data(options, views, teacher, photographs)
            inputs = inputs | _identify_start(options) if state is None else resumed_inputs(inputs, options, state)
            stored = {name for index, name in enumerate(opened.names) if not opened.draws_afresh(index)}
            inputs["trained_objects"] = sorted(stored | read_trained_objects(inputs["init"]))
            method = create_method(recipe, len(views.classes))
            options = replace(options, init=inputs["init"])
            if world.is_first and (state is None or second_stage is None):
                review_flags(second_stage or recipe, options, opened, world.device)
            if state is None:
                _load_starting_weights(method.models[0], recipe, teacher, options)
            validates = world.is_first and options.evaluate_objects > 0
            scored = _open_split(recipe, options, split) if teacher and validates else views
            monitor = _create_monitor(recipe, options, scored) if validates else None

        batches = StepBatches(views, recipe, world.share(recipe.objects_per_step), method.grid, photographs)
        if state is not None:  # a run keeps its length, even where an upgrade reads more of its meshes
            batches.steps = state["steps"]
        trainer = Trainer(method, world, batches.steps, compiled=options.compile)
        trainer.inputs = inputs
        if state is not None:
            trainer.restore(state)
        del state  # it holds a second copy of the weights
        workers = default_workers(world.device) if options.workers is None else max(0, options.workers)
        source = _with_cache(batches, trainer, options, teacher)

        with closing(_open_log(trainer, options)) if world.is_first else nullcontext() as log:
            loaded = source.load(trainer.step, workers=workers, device=world.device)
            signalled = run_loop(trainer, loaded, log, monitor, options)
            world.barrier()  # a launcher kills the other ranks when one exits, so none may leave before the save
            if log is not None:
                finish(trainer, monitor, log, options.out)
    return trainer.step == trainer.steps and not (signalled and second_stage)


def _resolve_recipe(recipe: Recipe, options: RunOptions, state: dict[str, Any] | None) -> Recipe:
    """The recipe that fits the run's starting weights or, if the run has begun, its stored one."""
    recipe = with_method(recipe)
    if options.init and state is None:
        config = stored_config(find_model(options.init))
        return replace(recipe, model=config, encoder_weights=None, follows=None, grows_from=None)
    if recipe.encoder_weights and recipe.model.encoder == SIE_RESNET and not recipe.follows:
        logger.warning("timm's weights do not fit %s, so --model.encoder is %s.", SIE_RESNET, TIMM_RESNET)
        recipe = replace(recipe, model=replace(recipe.model, encoder=TIMM_RESNET))
    return recipe if state is None else resumed_recipe(recipe, options, state)


def _run_first_stage(recipe: Recipe, options: RunOptions, world: World) -> bool:
    """Returns whether the second stage can go ahead. A model that lies there without a run is taken as it is."""
    name = str(recipe.follows)
    first = replace(RECIPES[name], **{setting: getattr(recipe, setting) for setting in SHARED_BY_STAGES})
    folder = options.out / name
    with torch.device("meta"):  # a mistake in the second stage should not show only after the first
        create_method(recipe, classes=2)
    has_begun, has_model = world.from_first(((folder / STATE_NAME).exists(), (folder / "model").is_dir()))
    if has_begun:
        encoder = read_state(folder)["recipe"]["model"]["encoder"]
    else:
        encoder = (stored_config(find_model(folder / "model")) if has_model else first.model).encoder
    if encoder != recipe.model.encoder:
        raise CapsIEError(
            f"The run follows {name}, whose encoder is {encoder}, but its own is {recipe.model.encoder}. "
            f"Pass --model.encoder {encoder}, or --follows None."
        )
    if has_model and not has_begun:
        return True
    own_settings = f"The first stage, {name}, has its own model, objective and length; --follows None skips it."
    if world.is_first:
        print(own_settings, flush=True)
    flags = options.flags and Flags(frozenset(SHARED_BY_STAGES) if has_begun else options.flags.typed, name)
    try:
        return _run(first, replace(options, out=folder, flags=flags), world, recipe)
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


def _identify_data(
    options: RunOptions, views: ViewSet, teacher: CapsIE | None, photographs: list[PhotographPool]
) -> dict[str, Any]:
    inputs = {
        "data": list(options.data),
        "data_fingerprint": views.fingerprint,
        "up": options.up,
        "hold_out": options.hold_out,
        "mesh_reading": MESH_READING,
        "objects": len(views),
    }
    if teacher is not None:
        folders = [folder.fingerprint for folder in photographs]
        inputs["teaching_fingerprint"] = fingerprint_of(weights_key(teacher), *folders)
    return inputs


def _identify_start(options: RunOptions) -> dict[str, Any]:
    return {
        "recipe_name": options.flags and options.flags.recipe_name,
        "init": resolve_name(options.init) if options.init else None,
        "init_fingerprint": model_fingerprint(options.init) if options.init else None,
    }


def _load_starting_weights(model: CapsIE, recipe: Recipe, teacher: CapsIE | None, options: RunOptions) -> None:
    """A new run starts from a whole model, from its first stage's encoder, or from timm's. Otherwise it is random."""
    if options.init:
        model.load_state_dict(CapsIE.from_pretrained(options.init).state_dict())
    elif recipe.follows:
        first = CapsIE.from_pretrained(options.out / recipe.follows / "model")
        model.encoder.load_state_dict(first.encoder.state_dict())
    elif recipe.encoder_weights:
        weights = pretrained_encoder_weights(model.config.encoder, recipe.encoder_weights, model.config.encoder_size)
        model.encoder.load_state_dict({name: weights[name] for name in model.encoder.state_dict()})
    if teacher is not None and not options.init and teacher.config.pair_layers == model.config.pair_layers > 0:
        model.projector.pairs.load_state_dict(teacher.projector.pairs.state_dict(), strict=False)
    if recipe.grows_from:
        grow_head(model, CapsIE.from_pretrained(recipe.grows_from))


def _create_monitor(recipe: Recipe, options: RunOptions, views: ViewSet) -> Monitor:
    held_out = None
    with suppress(EmptySplit):
        held_out = _open_split(recipe, options, "val") if options.hold_out else None
    return Monitor(views, held_out, options.evaluate_objects, frozen_encoder=recipe.freezes_encoder)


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
        tqdm.write(f"The cache takes up to {cached.bytes / 1e9:.1f} GB in {cached.reader.folder}")
    return cached


def _open_log(trainer: Trainer, options: RunOptions) -> RunLog:
    """Says what the run does, on the screen and in its folder."""
    recipe, world = trainer.recipe, trainer.world
    print(
        f"Training {recipe.method} on {trainer.inputs['objects']:,} objects: {trainer.steps:,} steps of "
        f"{recipe.objects_per_step:,} objects x {recipe.views_per_object} views at {recipe.model.image_size} px, "
        f"on {world.device.type} in {str(trainer.dtype).removeprefix('torch.')}.",
        flush=True,
    )
    if world.size > 1:
        shares = ", ".join(str(len(world.share(recipe.objects_per_step, rank))) for rank in range(world.size))
        print(f"{world.size} ranks take {shares} objects a step. Batch norms and losses see them all.", flush=True)
    if trainer.step:
        print(f"Resuming after step {trainer.step:,}.", flush=True)
    record = {"recipe": recipe.to_dict(), **trainer.inputs, "steps": trainer.steps}
    write_text(options.out / RECIPE_NAME, json.dumps(record, indent=2) + "\n")
    return RunLog(options.out, trainer.step, trainer.steps, tensorboard=options.tensorboard)
