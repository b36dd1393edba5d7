"""`capsie-train evaluate`"""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Literal

import tyro

from capsie_hub.store.files import locked, refuse_existing, refuse_other_kind, write_text
from capsie_train.distributed import starts_as_first_rank
from capsie_train.evaluation.options import Options
from capsie_train.evaluation.pictures import PICTURES
from capsie_train.evaluation.protocol import evaluate_model
from capsie_train.evaluation.report import format_report

DEFAULTS = Options()
RESULTS_NAME = "results.json"
REPORT_NAME = "results.md"


def evaluate(
    model: str,
    /,
    *,
    out: Path,
    options: Annotated[Options, tyro.conf.arg(name="")] = DEFAULTS,
    bop: Path | None = None,
    bop_task: Literal["boxes", "search", "proposals"] | None = None,
    bop_every: int = 1,
    bop_templates: int | None = None,
    bop_colourless: bool = False,
    bop_fast: bool = False,
    device: str = "auto",
    workers: int | None = None,
    overwrite: bool = False,
) -> None:
    """Score a frozen model on held-out objects. Under torchrun the ranks share the encoding.

    Args:
        model: A zoo name, a folder, a Hub id, or a plain encoder such as timm:resnet18.a1_in1k.
        out: The folder for results.json, results.md and the pictures.
        bop: A data set in BOP's layout, or one of its splits. Poses are scored on it, in place of the other tasks.
        bop_task: Estimate poses from the true boxes, or search each frame, or orient by a few templates alone.
            By default boxes, or search where the true poses are withheld.
        bop_every: Use every n-th frame.
        bop_templates: Templates of each mesh. By default the estimator's number, and 42 for proposals.
        bop_colourless: Remove the meshes' colours, as most CAD files have none.
        bop_fast: Estimate with SearchSettings.fast().
        device: Such as cpu, cuda or auto.
        workers: Loader processes for each rank. By default none on a CPU, and up to 12 beside a GPU.
            With --bop, the threads that each take a frame; by default up to 4.
        overwrite: Replace earlier results and pictures in the folder.
    """
    if (bop, bop_task, bop_every, bop_templates) != (None, None, 1, None) or bop_colourless or bop_fast:
        from capsie_train.evaluation.bop.command import evaluate_bop  # numba is slow to import

        return evaluate_bop(
            model,
            bop,
            out,
            task=bop_task,
            every=bop_every,
            templates=bop_templates,
            colourless=bop_colourless,
            fast=bop_fast,
            device=device,
            workers=workers,
            overwrite=overwrite,
            other_flags={name.replace("_", "-"): vars(options)[name] != own for name, own in vars(DEFAULTS).items()},
        )
    # Evaluations into one folder take turns, so that its results and pictures all come from one of them.
    with locked(out / "evaluation", out) if starts_as_first_rank() else nullcontext():  # it also makes the folder
        if not overwrite:
            for name in (RESULTS_NAME, REPORT_NAME, *PICTURES):
                refuse_existing(out / name)
        refuse_other_kind(out / RESULTS_NAME, "evaluation")
        results = evaluate_model(model, **vars(options), pictures=out, device=device, workers=workers)
        if not results:  # not the first rank
            return
        for name in set(PICTURES) - set(results["pictures"]):
            (out / name).unlink(missing_ok=True)  # an earlier evaluation's
        write_text(out / REPORT_NAME, report := format_report(results), overwrite=overwrite)
        write_text(out / RESULTS_NAME, json.dumps(results, indent=2) + "\n")
        print(f"{report}\nWrote {', '.join([RESULTS_NAME, REPORT_NAME, *results['pictures']])} in {out}")
