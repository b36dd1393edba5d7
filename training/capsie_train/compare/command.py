"""`capsie-train compare`: several recipes, trained on the same budget and scored alike."""

import json
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import torch
from torch.utils.flop_counter import FlopCounterMode

from capsie_hub import CapsIE, CapsIEError
from capsie_hub.store.files import locked, write_text
from capsie_hub.store.registry import find_model
from capsie_train.compare import record
from capsie_train.compare.plans import Plan, plan_runs
from capsie_train.compare.plots import CURVES, draw_curves, draw_plot
from capsie_train.compare.record import Comparison, read_comparison
from capsie_train.compare.report import markdown, paper_table
from capsie_train.compare.tables import SIZE, TABLES, Table
from capsie_train.data.sources import open_views
from capsie_train.data.views.view_set import Up
from capsie_train.distributed import World, join_world
from capsie_train.evaluation.protocol import evaluate_model
from capsie_train.evaluation.tasks.table import select_tasks
from capsie_train.run.folder import RECIPE_NAME
from capsie_train.run.logs import LOG_NAME, read_records
from capsie_train.run.options import Flags, RunOptions
from capsie_train.run.pretrain import pretrain

IMAGES_PER_STEP = 2048
FINGERPRINT_SIZE = 64  # a fingerprint includes the image size, which differs between recipes
PATIENCE = timedelta(days=7)  # the other ranks wait while the first fits the probes
RESULTS = ("scores", "chance", "skipped", "sets")


def compare(
    recipes: tuple[str, ...] = (),
    /,
    *,
    out: Path,
    table: str | None = None,
    steps: int | None = None,
    data: tuple[str, ...] = ("builtin",),
    up: Up = "y",
    images_per_step: int | None = None,
    encoder: str | None = None,
    encoder_weights: str | None = None,
    frozen: tuple[str, ...] = (),
    image_size: int | None = None,
    capsules: int | None = None,
    projector_width: int | None = None,
    settings: tuple[str, ...] = (),
    vary: tuple[str, ...] = (),
    seed: int = 0,
    seeds: tuple[int, ...] = (),
    preset: Literal["quick", "paper"] | None = None,
    tasks: tuple[str, ...] = (),
    evaluate_every: int | None = None,
    evaluate_objects: int = 200,
    device: str = "auto",
) -> None:
    """Train recipes on the same number of images, score them, and write a table, a plot and their curves.

    The same command resumes. Other recipes, seeds, varied values and tables with the same settings are added to what
    the folder holds. A failed run does not stop the others, except under torchrun, where all ranks train each run.

    Args:
        recipes: Names of recipes, as `capsie-train pretrain --help` lists them. With --table, rows to add to it.
        out: The folder for each run, and for comparison.json, .md and .png, curves.png and any table-N.md.
        table: Make the paper's table 1, 2, 3, 4, 8, 9 or 10; or `frozen`, its methods on frozen DINOv2 features.
            The recipes keep their own length, batch, starting weights and frozen parts, unless a flag replaces them.
        steps: The number of training steps of every recipe. Needed without --table.
        data: The data to train on. Its held-out objects are scored.
        up: The axis that points up in the mesh files of the data.
        images_per_step: The batch size in images, by default 2048. Each recipe keeps its number of views of an object.
        encoder: Use this encoder in every recipe.
        encoder_weights: Start every encoder from these timm weights. By default all start at random.
        frozen: Parts of every encoder that keep their starting weights, as in `pretrain`. With `all`, the runs share
            the encoder's features; for meshes, add --settings fixed-views=12 so that views repeat.
        image_size: Use this image size in every recipe.
        capsules: Use this number of capsules in every recipe that has them.
        projector_width: Use this width for the MLP projectors of the baselines.
        settings: Any of `pretrain`'s settings for every recipe, such as learning-rate=0.01 mirror=True.
        vary: A setting and its values, such as model.capsules 16 32 64. Each recipe gets a row for each value.
        seed: The random seed of every training run.
        seeds: Train each row with each of these seeds, and report the mean and the standard deviation.
        preset: The evaluation's preset, as in `capsie-train evaluate`. By default quick, and for a table its own.
        tasks: Score only these tasks, as in `capsie-train evaluate`. On a CPU, leave out relative-rotation for
            equimod, whose predictor has to run on thousands of rotations for each pair.
        evaluate_every: Steps between the points of the curves, as in `pretrain`.
        evaluate_objects: Held-out objects for the curves, as in `pretrain`. 0 leaves the curves out.
        device: Where to train and score.
    """
    if table is None and not (recipes and steps is not None):
        raise CapsIEError("Name recipes and a length, as in `compare sie paper-32 --steps 1000`, or give a --table.")
    if seeds and seed:
        raise CapsIEError("--seed and --seeds were both given. Name all the seeds in --seeds.")
    if table is not None and vary:
        raise CapsIEError("A --table has its own rows. Leave out --vary, or name recipes in place of the table.")
    if table is not None and str(table) not in TABLES:
        raise CapsIEError(f"There is no table of results {table!r}. Choose from: {', '.join(TABLES)}.")
    layout = None if table is None else TABLES[str(table)].with_rows(recipes)
    table_file = f"table-{table}.md"
    training = {
        "data": list(data),
        "up": up,
        "images_per_step": IMAGES_PER_STEP if images_per_step is None and layout is None else images_per_step,
        "steps": steps,
        "encoder_weights": encoder_weights,
        "frozen": list(frozen),
        "seed": _first_seed(out, seeds or (seed,)),
        "encoder": encoder,
        "image_size": image_size,
        "capsules": capsules,
        "projector_width": projector_width,
        "settings": list(settings),
    }
    wanted = dict.fromkeys(recipes, tasks) if layout is None else layout.tasks(tasks)
    plans = plan_runs(wanted, training, vary=vary, seeds=seeds or (seed,), keep_start=bool(layout))
    with torch.device("meta"):  # a wrong encoder or task should show now, not after hours of training
        for config, names in {(plan.recipe.model, plan.tasks) for plan in plans.values()}:
            select_tasks(CapsIE(config), [name for name in names if name != SIZE], ())

    evaluation = {"preset": preset or (layout.preset if layout else "quick"), "tasks": None if layout else list(tasks)}
    files = [record.TABLE_NAME, record.PLOT_NAME, record.CURVES_NAME, *([table_file] if layout else [])]
    options = RunOptions(
        data=tuple(data), up=up, device=device, evaluate_every=evaluate_every, evaluate_objects=evaluate_objects
    )
    # A second command waits, and then adds its rows to these.
    with join_world(device, PATIENCE) as world, locked(out / "comparison", out) if world.is_first else nullcontext():
        comparison = record.resume(out, training, evaluation, files) if world.is_first else {}
        with world.first_rank_first():
            views = open_views(data, "all", image_size=FINGERPRINT_SIZE, up=up)
        if world.is_first:
            record.check_data(comparison, views.fingerprint, out)
        comparison = world.from_first(comparison)
        # Stored images, such as 3DIEBench's, cannot give every row of a table. Its note explains those.
        if layout is not None and not all(map(views.draws_afresh, range(len(views)))):
            plans = {name: plan for name, plan in plans.items() if not plan.recipe.same_rotation}
        _train_and_score(plans, Bench(comparison, out, options, world, layout, table_file))


def _first_seed(out: Path, seeds: Sequence[int]) -> int:
    """The one whose runs have no seed in their folders' names. It stays when more seeds are added."""
    path = out / record.JSON_NAME
    began = read_comparison(path)["training"].get("seed") if path.exists() else seeds[0]
    return began if began in seeds else seeds[0]


@dataclass
class Bench:
    """A comparison in its folder. Every rank trains and encodes; only the first keeps the scores and writes."""

    comparison: Comparison
    out: Path
    options: RunOptions
    world: World
    layout: Table | None
    table_file: str

    def train(self, name: str, plan: Plan) -> None:
        is_finished = self.world.from_first((self.out / name / "model").exists())
        # The comparison's record vouches for the settings of the runs in it. Any other must match its plan in full.
        is_unchecked = name not in self.comparison["recipes"] and (self.out / name / RECIPE_NAME).exists()
        flags = None if self.world.from_first(is_unchecked) else Flags(plan.typed)
        options = replace(self.options, out=self.out / name, flags=flags)
        pretrain(plan.recipe, replace(options, evaluate_objects=0) if is_finished else options)

    def score(self, name: str, plan: Plan) -> None:
        """Only the tasks that these weights have no scores for yet."""
        model = self.out / name / "model"
        run = self.world.from_first(self._record(name, plan) if self.world.is_first else {})
        missing = [task for task in plan.tasks if task not in (run["tasks"] or ())]
        scored = [task for task in missing if task != SIZE]
        if scored or (run["tasks"] is None and not plan.tasks):
            results = evaluate_model(
                model,
                self.options.data,
                up=self.options.up,
                preset=self.comparison["evaluation"]["preset"],
                tasks=scored,
                device=self.options.device,
                workers=None,
                frozen_encoder=plan.recipe.freezes_encoder,
            )
            if results:
                run |= {part: run[part] | results[part] for part in RESULTS} | {"warnings": results["warnings"]}
        if self.world.is_first:
            if SIZE in missing:
                run["scores"][SIZE] = _model_sizes(CapsIE.from_pretrained(model))
            self.comparison["recipes"][name] = run | {"tasks": [*(run["tasks"] or ()), *missing]}

    def _record(self, name: str, plan: Plan) -> dict[str, Any]:
        """The stored one if it is of the run's present weights, or else one with no scores."""
        folder = self.out / name
        checksums = find_model(folder / "model").checksums
        if (stored := self.comparison["recipes"].get(name, {})).get("checksums") == checksums:
            return stored
        log = read_records(folder / LOG_NAME)
        points = {curve: {line["step"]: line[curve] for line in log if curve in line} for curve in CURVES}
        curves = {curve: list(found.items()) for curve, found in points.items() if found}
        recipe = json.loads((folder / RECIPE_NAME).read_bytes())["recipe"]
        run = {"row": plan.row, "recipe": recipe, "checksums": checksums, "curves": curves}
        return run | {"tasks": None, "warnings": []} | {part: {} for part in RESULTS}

    def write(self) -> str:
        """Returns the main table."""
        comparison, out = self.comparison, self.out
        if not (self.world.is_first and (comparison["recipes"] or self.world.size > 1)):
            return ""
        write_text(out / record.JSON_NAME, json.dumps(comparison, indent=2) + "\n")
        if not comparison["recipes"]:
            return ""
        write_text(out / record.TABLE_NAME, markdown(comparison))
        draw_plot(comparison, out / record.PLOT_NAME)
        draw_curves(comparison, out / record.CURVES_NAME)
        if self.layout is None:
            return markdown(comparison, whole=False)
        write_text(out / self.table_file, text := paper_table(comparison, self.layout))
        return text


@torch.no_grad()
def _model_sizes(model: CapsIE) -> dict[str, int]:
    """The parameters, the multiply-adds for one image, and the widths of the outputs that the projector has."""
    side = model.config.image_size
    with FlopCounterMode(display=False) as counter:
        outputs = model.head(model.features(torch.zeros(1, 3, side, side)))
    named = zip(("invariant", "equivariant"), outputs, strict=True)
    return {
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "multiply_adds": counter.get_total_flops() // 2,
        **{name: output.numel() for name, output in named if output is not None},
    }


def _train_and_score(plans: dict[str, Plan], bench: Bench) -> None:
    """A run that diverges, or that the data does not suit, must not stop the others.

    Ranks cannot recover together from an error on one of them. There it ends the command, and is tried last next time.
    """
    failed_before = bench.comparison["failed"]
    failed = bench.comparison["failed"] = {}
    summary = ""
    for number, name in enumerate(sorted(plans, key=lambda name: name in failed_before), 1):
        if bench.world.is_first:
            print(f"\n{name} ({number} of {len(plans)})", flush=True)
        try:
            bench.train(name, plans[name])
            bench.score(name, plans[name])
        except CapsIEError as error:
            failed[name] = str(error)
            if bench.world.size > 1:
                bench.comparison["failed"] = failed_before | failed
                bench.write()
                raise
            print(error, flush=True)
        summary = bench.write()
    bench.world.barrier()  # a launcher may stop the first rank when the others exit
    if summary:
        print(f"\n{summary}\nEvery score is in {bench.out / record.TABLE_NAME}.")
    if failed:
        reasons = " ".join(f"{name}: {reason}" for name, reason in failed.items())
        raise CapsIEError(f"{len(failed)} of {len(plans)} recipes failed. {reasons}")
