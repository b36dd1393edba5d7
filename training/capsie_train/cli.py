"""The `capsie-train` command."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

import tyro

from capsie_hub.cli import dispatch, run_function

COMMANDS = {
    "render": ("capsie_train.render.command:render", "draw meshes into a data set with known rotations"),
    "pack": ("capsie_train.data.pack.command:pack", "turn a data set into a few large files"),
    "pretrain": ("capsie_train.pretrain:pretrain", "train a model, or resume a run"),
    "evaluate": ("capsie_train.evaluation.command:evaluate", "score a model on held-out objects"),
    "export": ("capsie_train.run.export:export", "turn a run's saved state into a model folder"),
    "compare": ("capsie_train.compare.command:compare", "train and score several recipes at an equal budget"),
    "benchmark": ("capsie_train.benchmarks.speed:benchmark_speed", "measure speed and memory beside baselines"),
}

BENCHMARKS = {
    name: (f"capsie_train.benchmarks.{name}:benchmark_{name}", summary)
    for name, summary in {
        "speed": "routing, a training step and poses(); the default",
        "routers": "a training step with each routing algorithm",
        "scaling": "time and memory at ten times the usual sizes",
        "render": "views a second",
        "loading": "pairs a second from a pack",
        "gallery": "a million entries",
        "onnx": "ONNX Runtime beside PyTorch",
    }.items()
}


def run_benchmark(default: Callable[..., object], program: str, arguments: list[str]) -> None:
    """An optional first argument names the benchmark."""
    if arguments and (arguments[0] in ("-h", "--help") or not arguments[0].startswith("-")):
        dispatch(program, BENCHMARKS, arguments)
    else:
        run_function(default, program, arguments)


def run_with_recipe(function: Callable[..., object], program: str, arguments: list[str]) -> object:
    """An optional first argument names the recipe, which gives the defaults of the flags after it."""
    from capsie_train.pretrain import RunOptions
    from capsie_train.recipe import Recipe
    from capsie_train.recipes import RECIPES, named_recipe

    if arguments and not arguments[0].startswith("-"):
        name, *arguments = arguments
    else:
        name = "finetune" if any(argument.split("=")[0] == "--init" for argument in arguments) else "quick"
    default_options, default_recipe = RunOptions(out=Path("runs") / name), named_recipe(name)

    def command(
        options: Annotated[RunOptions, tyro.conf.arg(name="")] = default_options,
        recipe: Annotated[Recipe, tyro.conf.arg(name="")] = default_recipe,
    ) -> object:
        return function(recipe, options)

    command.__doc__ = f"Train a model, or resume a run. Defaults are those of {name}. Recipes: {', '.join(RECIPES)}."
    return run_function(command, f"{program} [RECIPE]", arguments)


def main(argv: Sequence[str] | None = None) -> None:
    dispatch("capsie-train", COMMANDS, argv, {"benchmark": run_benchmark, "pretrain": run_with_recipe})
