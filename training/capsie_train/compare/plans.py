"""From the flags of a comparison to its runs."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr
from dataclasses import replace
from io import StringIO
from itertools import product
from typing import Any, NamedTuple
from urllib.parse import quote

import tyro

from capsie_hub import CapsIEError
from capsie_hub.store.backbones import pretrained_settings
from capsie_train.recipe import Recipe
from capsie_train.recipes import RECIPES
from capsie_train.run.flags import apply_overrides, unused_in_model, warn_of_unused, with_method

SIZES = ("encoder", "image_size", "capsules", "projector_width")  # the flags that set fields of the model

logger = logging.getLogger(__name__)


class Plan(NamedTuple):
    row: str  # the recipe's name, with any varied setting. Its seeds share it
    recipe: Recipe
    tasks: tuple[str, ...]  # none means the usual ones
    typed: frozenset[str]  # the settings that --settings and --vary name


def plan_runs(
    tasks: Mapping[str, Sequence[str]],
    training: Mapping[str, Any],
    *,
    vary: Sequence[str],
    seeds: Sequence[int],
    keep_start: bool,
) -> dict[str, Plan]:
    """The runs by their folders' names, seed after seed. `tasks` holds each recipe's tasks, by its name."""
    if len(vary) == 1:
        raise CapsIEError("--vary takes a setting and then its values, as in --vary model.capsules 8 16.")
    shared = dict(map(_split, training["settings"]))
    variations = [dict([_split(f"{vary[0]}={value}")]) for value in vary[1:]]
    plans = {}
    for name in tasks:
        recipe = _at_budget(name, training, keep_start=keep_start)
        for variation in variations or [{}]:
            row = " ".join([name, *(f"{setting}={value}" for setting, value in variation.items())])
            settings = shared | variation
            plans[row] = Plan(row, _with_settings(name, recipe, settings), tuple(tasks[name]), frozenset(settings))
    unused = [dict(unused_in_model(plan.recipe)) for plan in plans.values()]
    idle = [name for name in SIZES if training[name] is not None and all(f"model.{name}" in one for one in unused)]
    warn_of_unused(dict.fromkeys(idle, "none of these recipes' projectors has such a setting"))
    runs = {}
    for seed, (row, plan) in product(seeds, plans.items()):
        folder = quote(row.replace(" ", ","), safe=",=+") + ("" if seed == training["seed"] else f",seed={seed}")
        runs[folder] = plan._replace(recipe=replace(plan.recipe, seed=seed))
    return runs


def _at_budget(name: str, training: Mapping[str, Any], *, keep_start: bool) -> Recipe:
    """With `keep_start`, the recipe's own starting weights and frozen parts hold unless a flag replaces them."""
    recipe = RECIPES[name]
    changes: dict[str, Any] = {"classes": (), "rotation_range": 90.0}  # all learn from the data they are scored on
    changes |= {"extra_capsules": (), "follows": None, "grows_from": None}
    if (images := training["images_per_step"]) is not None:
        objects, spare = divmod(images, views := recipe.views_per_object)
        if spare or objects < 2:
            raise CapsIEError(
                f"--images-per-step is {images}, and {name} takes {views} views of each object. "
                f"Choose a multiple of {views}, at least {2 * views}."
            )
        changes["objects_per_step"] = objects
    if training["steps"] is not None:
        changes["steps"] = training["steps"]
    if training["encoder_weights"] or not keep_start:
        changes["encoder_weights"] = training["encoder_weights"]
    if training["frozen"] or not keep_start:
        changes |= {"frozen": tuple(training["frozen"]), "int8_encoder": False}
    config = replace(recipe.model, **{size: training[size] for size in SIZES if training[size] is not None})
    if training["frozen"] and training["encoder_weights"]:  # it cannot adapt to another normalisation
        trained = pretrained_settings(config.encoder, training["encoder_weights"])
        config = replace(config, mean=tuple(trained.mean), std=tuple(trained.std))  # type: ignore[arg-type]
    planned = replace(recipe, model=config, **changes)
    if recipe.freezes_encoder and not planned.frozen:
        logger.warning("%s is made for a frozen encoder, but here it trains its own. See --frozen.", name)
    return planned


def _split(setting: str) -> tuple[str, str]:
    name, has_value, value = setting.partition("=")
    if not has_value:
        raise CapsIEError(f"--settings has {setting!r}. Give each as NAME=VALUE, such as learning-rate=0.01.")
    if name == "seed":
        raise CapsIEError("Give the seeds in --seeds.")
    return name.replace("-", "_"), value


def _with_settings(name: str, recipe: Recipe, settings: Mapping[str, str]) -> Recipe:
    """Each value is read as `pretrain` reads its flag, except that a switch takes True or False."""
    if not settings:
        return recipe
    offered = with_method(recipe, settings.get("method"))
    if unknown := [setting for setting in settings if setting not in offered.setting_names()]:
        raise CapsIEError(f"{name} has no setting {unknown[0]!r}. See `capsie-train pretrain {name} --help`.")
    flags = [word for setting, value in settings.items() for word in (f"--{setting}", *value.split())]
    try:
        with redirect_stderr(StringIO()):
            parsed = tyro.cli(Recipe, default=offered, args=flags, config=(tyro.conf.FlagConversionOff,))
    except SystemExit:
        raise CapsIEError(
            f"{name} cannot take {' '.join(flags)}. See `capsie-train pretrain {name} --help` for each setting's "
            "values; a switch takes True or False."
        ) from None
    return apply_overrides(parsed, settings)
