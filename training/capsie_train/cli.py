"""The `capsie-train` command."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import tyro

from capsie_hub.cli import CommandLine, dispatch, run_function, run_subcommand

COMMANDS = {
    "render": ("capsie_train.render.command:render", "draw meshes into a data set with known rotations"),
    "pack": ("capsie_train.data.pack.command:pack", "turn a data set into a few large files"),
    "pretrain": ("capsie_train.run.pretrain:pretrain", "train a model, or resume a run"),
    "evaluate": ("capsie_train.evaluation.command:evaluate", "score a model on held-out objects"),
    "export": ("capsie_train.run.export:export", "turn a run's saved state into a model folder"),
    "compare": ("capsie_train.compare.command:compare", "train and score several recipes at an equal budget"),
    "benchmark": ("capsie_train.benchmarks.speed:benchmark_speed", "measure speed and memory beside baselines"),
}

BENCHMARKS = {
    name: (f"capsie_train.benchmarks.{module}:benchmark_{name}", summary)
    for name, module, summary in (
        ("speed", "speed", "routing, a training step and poses(); the default"),
        ("gpu", "gpu", "a GPU's outputs beside the CPU's, and the time of the paper's run on it"),
        ("routers", "speed", "a training step with each routing algorithm"),
        ("render", "render", "views a second"),
        ("loading", "loading", "pairs a second from a pack"),
        ("gallery", "gallery", "a million entries"),
        ("orient", "gallery", "a query against 100 references, beside its extract"),
        ("pose", "pose", "preparing a mesh, and estimating its pose"),
        ("tracking", "tracking", "following a pose through videos, and finding every instance in bins"),
        ("onnx", "onnx", "ONNX Runtime beside PyTorch"),
    )
}


def run_benchmark(default: Callable[..., object], line: CommandLine) -> None:
    """An optional first argument names the benchmark."""
    if line.subcommand or line.words in (["-h"], ["--help"]):
        run_subcommand(BENCHMARKS, line, {})
    else:
        run_function(default, line)


def run_with_recipe(function: Callable[..., object], line: CommandLine) -> object:
    """An optional first argument names the recipe, which gives the defaults of the flags after it."""
    from capsie_hub.layers.routing import ROUTERS
    from capsie_train.methods import METHODS
    from capsie_train.recipe import Recipe
    from capsie_train.recipes import RECIPES
    from capsie_train.run.flags import apply_overrides, with_method
    from capsie_train.run.options import Flags, RunOptions

    name = line.subcommand or _default_recipe_name(line.value("init"))
    default_options = RunOptions(out=Path("runs") / name)
    suited = _default_recipe_name(line.value("init")) if line.subcommand == "finetune" and line.value("init") else name
    default_recipe = with_method(RECIPES[suited], line.value("method"))

    def command(
        options: Annotated[RunOptions, tyro.conf.arg(name="")] = default_options,
        recipe: Annotated[Recipe, tyro.conf.arg(name="")] = default_recipe,
    ) -> object:
        flags = Flags(frozenset(line.flags), name, names_recipe=bool(line.subcommand))
        return function(apply_overrides(recipe, flags.typed), replace(options, flags=flags))

    tables = {"Recipes": RECIPES.names(), "Methods": METHODS.names(), "Routers": ROUTERS.names()}
    choices = "\n\n".join(f"{title}: {', '.join(names)}." for title, names in tables.items())
    command.__doc__ = f"Train a model, or resume a run. Defaults are those of {name}.\n\n{choices}"
    words = line.words[1:] if line.subcommand else line.words
    return run_function(command, CommandLine(f"{line.program} [RECIPE]", words, line.flags))


def _default_recipe_name(init: str | None) -> str:
    """With --init, the recipe that can train such a model."""
    from capsie_hub.store.checkpoint import stored_config
    from capsie_hub.store.registry import find_model
    from capsie_train.recipes.frozen import DINO_PAPER

    if init is None:
        return "quick"
    config = None if init in ("", "None") else stored_config(find_model(init))
    if config == DINO_PAPER.model:
        return "dino-paper-continued"
    return "finetune-dino" if config and config.projector == "geometric" else "finetune"


def main(argv: Sequence[str] | None = None) -> None:
    dispatch("capsie-train", COMMANDS, argv, {"benchmark": run_benchmark, "pretrain": run_with_recipe})
