"""`capsie-train compare`: several recipes, trained on the same number of images and scored alike."""

import json
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch

from capsie_hub import CapsIE, CapsIEError
from capsie_hub.errors import refuse_newer_format
from capsie_hub.store.files import locked, write_text
from capsie_hub.store.registry import find_model
from capsie_train.compare.report import draw_plot, markdown
from capsie_train.distributed import launch_environment
from capsie_train.evaluation.protocol import evaluate_model
from capsie_train.evaluation.tasks.table import select_tasks
from capsie_train.flags import unused_in_model, warn_of_unused
from capsie_train.pretrain import RunOptions, pretrain
from capsie_train.recipe import Recipe
from capsie_train.recipes import RECIPES, named_recipe
from capsie_train.recipes.corrections import TIMM_RESNET, with_timm_resnet
from capsie_train.run.folder import RECIPE_NAME
from capsie_train.views.view_set import Up

FORMAT = "capsie-comparison"
FORMAT_VERSION = 1
JSON_NAME = "comparison.json"
TABLE_NAME = "comparison.md"
PLOT_NAME = "comparison.png"


def compare(
    recipes: tuple[str, ...],
    /,
    *,
    out: Path,
    steps: int,
    data: tuple[str, ...] = ("builtin",),
    up: Up = "y",
    images_per_step: int = 2048,
    encoder: str | None = None,
    encoder_weights: str | None = None,
    image_size: int | None = None,
    capsules: int | None = None,
    projector_width: int | None = None,
    seed: int = 0,
    preset: Literal["quick", "paper"] = "quick",
    tasks: tuple[str, ...] = (),
    device: str = "auto",
) -> None:
    """Train recipes on the same number of images, score them, and write a table and a plot.

    The same command resumes. Naming other recipes with the same settings adds them to the table.

    Args:
        recipes: Names of recipes, as `capsie-train pretrain --help` lists them.
        out: The folder for each recipe's run, and for comparison.json, .md and .png.
        steps: The number of training steps of every recipe.
        data: The data to train on. Its held-out objects are scored.
        up: The axis that points up in the mesh files of the data.
        images_per_step: The batch size in images. Each recipe keeps its own number of views of an object.
        encoder: Use this encoder in every recipe.
        encoder_weights: Start every encoder from these timm weights. By default all start at random.
        image_size: Use this image size in every recipe.
        capsules: Use this number of capsules in every recipe that has them.
        projector_width: Use this width for the MLP projectors of the baselines.
        seed: The random seed of every training run.
        preset: The evaluation's preset, as in `capsie-train evaluate`.
        tasks: Score only these tasks, as in `capsie-train evaluate`.
        device: Where to train and score.
    """
    if not recipes:
        raise CapsIEError("No recipe was given. Name some, such as: compare sie paper-32 --out DIR --steps 1000.")
    if int(launch_environment(dict(os.environ)).get("WORLD_SIZE", 1)) > 1:
        raise CapsIEError("compare runs as one process. Start it without torchrun, or use pretrain and evaluate.")
    sizes = {"encoder": encoder, "image_size": image_size, "capsules": capsules, "projector_width": projector_width}
    model = {name: value for name, value in sizes.items() if value is not None}
    shared = {"steps": steps, "encoder_weights": encoder_weights, "seed": seed}
    plans = {name: _at_budget(name, images_per_step, model, shared) for name in recipes}
    with torch.device("meta"):  # a wrong encoder or task should show now, not after hours of training
        for recipe in plans.values():
            select_tasks(CapsIE(recipe.model), tasks, ())
    _warn_of_unused_sizes(plans, model)
    training = {"data": list(data), "up": up, "images_per_step": images_per_step, **shared, **sizes}
    with locked(out / "comparison", out):  # a second command waits, and then adds its rows to these
        comparison = _resume(out, training, {"preset": preset, "tasks": list(tasks)})
        if encoder is None and _began_with_timm_resnet(out):
            plans = {name: with_timm_resnet(recipe) for name, recipe in plans.items()}
        _train_and_score(plans, comparison, out, device)


def _warn_of_unused_sizes(plans: dict[str, Recipe], sizes: Iterable[str]) -> None:
    unused = [dict(unused_in_model(recipe)) for recipe in plans.values()]
    names = [name for name in sizes if all(f"model.{name}" in reasons for reasons in unused)]
    warn_of_unused(dict.fromkeys(names, "none of these recipes' projectors has such a setting"))


def _began_with_timm_resnet(out: Path) -> bool:
    """If one of the paper's recipes did, the others must follow, or the rows would differ in their encoders too."""
    names = [name for name, recipe in RECIPES.items() if recipe != with_timm_resnet(recipe)]
    begun = [_recipe_of_run(out / name) for name in names if (out / name / RECIPE_NAME).exists()]
    return any(recipe["model"]["encoder"] == TIMM_RESNET for recipe in begun)


def _recipe_of_run(folder: Path) -> dict[str, Any]:
    return json.loads((folder / RECIPE_NAME).read_bytes())["recipe"]


def _train_and_score(plans: dict[str, Recipe], comparison: dict[str, Any], out: Path, device: str) -> None:
    data = tuple(comparison["training"]["data"])
    up = comparison["training"]["up"]
    failed = comparison["failed"] = {}
    for number, (name, recipe) in enumerate(plans.items(), 1):
        print(f"\n{name} ({number} of {len(plans)})", flush=True)
        try:
            pretrain(recipe, RunOptions(out=out / name, data=data, up=up, device=device, evaluate_objects=0))
            checksums = find_model(out / name / "model").checksums
            if comparison["recipes"].get(name, {}).get("checksums") != checksums:
                results = evaluate_model(
                    out / name / "model", data, up=up, **comparison["evaluation"], device=device, workers=None
                )
                scores = {part: results[part] for part in ("scores", "chance", "skipped", "warnings", "sets")}
                comparison["recipes"][name] = {"recipe": _recipe_of_run(out / name), "checksums": checksums, **scores}
        except CapsIEError as error:  # one that diverges, or that the data does not suit, must not stop the others
            print(error, flush=True)
            failed[name] = str(error)
        if comparison["recipes"]:
            write_text(out / JSON_NAME, json.dumps(comparison, indent=2) + "\n")
            write_text(out / TABLE_NAME, markdown(comparison))
            draw_plot(comparison, out / PLOT_NAME)
    if comparison["recipes"]:
        print(f"\n{markdown(comparison, whole=False)}\nEvery score is in {out / TABLE_NAME}.")
    if failed:
        reasons = " ".join(f"{name}: {reason}" for name, reason in failed.items())
        raise CapsIEError(f"{len(failed)} of {len(plans)} recipes failed. {reasons}")


def _at_budget(name: str, images: int, model: dict[str, Any], shared: dict[str, Any]) -> Recipe:
    recipe = named_recipe(name)
    objects, spare = divmod(images, views := recipe.views_per_object)
    if spare or objects < 2:
        raise CapsIEError(
            f"--images-per-step is {images}, and {name} takes {views} views of each object. "
            f"Choose a multiple of {views}, at least {2 * views}."
        )
    config = replace(recipe.model, **model)
    recipe = replace(recipe, classes=(), rotation_range=90.0)  # all learn from the data that they are scored on
    recipe = replace(recipe, extra_capsules=(), frozen=(), int8_encoder=False, follows=None)
    return replace(recipe, model=config, objects_per_step=objects, **shared)


def _resume(out: Path, training: dict[str, Any], evaluation: dict[str, Any]) -> dict[str, Any]:
    """The comparison that `out` holds, or a new one. Rows that were scored in another way are left out."""
    fresh = {"format": FORMAT, "format_version": FORMAT_VERSION, "training": training, "evaluation": evaluation}
    path = out / JSON_NAME
    if not path.exists():
        for other in (out / TABLE_NAME, out / PLOT_NAME):
            if other.exists():
                raise FileExistsError(f"{other} exists, with no {JSON_NAME} to resume from. Choose another --out.")
        return fresh | {"recipes": {}}
    stored = read_comparison(path)
    began = {"up": "y"} | stored["training"]  # the first release had no --up
    if changed := [name for name, value in training.items() if began.get(name) != value]:
        before = ", ".join(f"--{name.replace('_', '-')} was {began.get(name)}" for name in changed)
        raise CapsIEError(f"{out} holds another comparison: {before}. Repeat its settings, or choose another --out.")
    return fresh | {"recipes": stored["recipes"] if stored["evaluation"] == evaluation else {}}


def read_comparison(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
        version = int(stored["format_version"]) if stored["format"] == FORMAT else None
    except (ValueError, TypeError, KeyError):
        version = None
    refuse_newer_format(path, version or 0, FORMAT_VERSION)
    if version is None or not all(isinstance(stored.get(part), dict) for part in ("training", "evaluation", "recipes")):
        raise CapsIEError(f"{path} is damaged, or is no comparison. Move it away, or choose another --out.")
    return stored
