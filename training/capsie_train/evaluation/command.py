"""`capsie-train evaluate`"""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import tyro

from capsie_hub.store.files import locked, refuse_existing, refuse_other_kind, write_text
from capsie_train.distributed import starts_as_first_rank
from capsie_train.evaluation.options import BopOptions, Options
from capsie_train.evaluation.pictures import PICTURES
from capsie_train.evaluation.protocol import evaluate_model
from capsie_train.evaluation.report import format_report

DEFAULTS = Options()
NO_BOP = BopOptions()
RESULTS_NAME = "results.json"
REPORT_NAME = "results.md"


def evaluate(
    model: str,
    /,
    *,
    out: Path,
    options: Annotated[Options, tyro.conf.arg(name="")] = DEFAULTS,
    bop_options: Annotated[BopOptions, tyro.conf.arg(name="")] = NO_BOP,
    device: str = "auto",
    workers: int | None = None,
    overwrite: bool = False,
) -> None:
    """Score a frozen model on held-out objects. Under torchrun the ranks share the encoding.

    Args:
        model: A zoo name, a folder, a Hub id, or a plain encoder such as timm:resnet18.a1_in1k.
        out: The folder for results.json, results.md and the pictures.
        device: Such as cpu, cuda or auto.
        workers: Loader processes for each rank. By default none on a CPU, and up to 12 beside a GPU.
            With --bop, the threads that each take a frame; by default up to 4.
        overwrite: Replace earlier results and pictures in the folder.
    """
    if bop_options != NO_BOP:
        from capsie_train.evaluation.bop.command import evaluate_bop  # numba is slow to import

        return evaluate_bop(model, out, bop_options, options, device=device, workers=workers, overwrite=overwrite)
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
