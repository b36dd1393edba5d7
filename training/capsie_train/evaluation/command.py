"""`capsie-train evaluate`"""

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Literal

from tyro.conf import DisallowNone

from capsie_hub.store.files import locked, refuse_existing, refuse_other_kind, write_text
from capsie_train.data.views.view_set import Split, Up
from capsie_train.distributed import starts_as_first_rank
from capsie_train.evaluation.pictures import PICTURES
from capsie_train.evaluation.protocol import evaluate_model
from capsie_train.evaluation.report import format_report

RESULTS_NAME = "results.json"
REPORT_NAME = "results.md"


def evaluate(
    model: str,
    /,
    *,
    out: Path,
    data: tuple[str, ...] = (),
    up: Up = "y",
    preset: Literal["quick", "paper"] = "quick",
    tasks: tuple[str, ...] = (),
    skip: tuple[str, ...] = (),
    photographs: Path | None = None,
    photograph_split: Split | None = None,
    gallery_view: str | None = None,
    references: int | None = None,
    crop: DisallowNone[bool | None] = None,
    rivals: bool = False,
    print_photographs: Path | None = None,
    image_size: int | None = None,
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
        data: Any of: a 3DIEBench folder, a pack, a folder with views.csv, meshes, or builtin.
        up: The axis that points up in the mesh files of the data, as in training.
        preset: quick limits the numbers of objects, views and epochs; paper follows the paper's protocol.
        tasks: Run only these, such as retrieval, rotation or rotation/embedding.
        skip: Leave these tasks out.
        photographs: A folder with views.csv, or ETH-80, for the tasks on photographs. By default the first in --data.
        photograph_split: Which photographed objects to score. By default those that the model did not train on.
        gallery_view: The file name of each object's reference view in the identity task. By default its first.
        references: Where views.csv has a column role, orient its queries by only this many references of each object.
        crop: Crop each photograph to the object that the model finds in it. By default where the model can.
        rivals: Also score frozen DINOv2, which is downloaded, and raw pixels on the photographs.
        print_photographs: A folder of pictures to print on rendered cans and boxes, for the task printed.
        image_size: The input size of a timm encoder. By default the size it was trained at.
        bop: A data set in BOP's layout, or one of its splits. Poses are scored on it, in place of the other tasks.
        bop_task: Estimate poses from the true boxes, or search each frame, or orient by a few templates alone.
            By default boxes, or search where the true poses are withheld.
        bop_every: Use every n-th frame.
        bop_templates: Templates of each mesh. By default the estimator's number, and 42 for proposals.
        bop_colourless: Remove the meshes' colours, as most CAD files have none.
        bop_fast: Estimate with SearchSettings.fast().
        device: Such as cpu, cuda or auto.
        workers: Loader processes for each rank. By default none on a CPU, and up to 8 beside a GPU.
            With --bop, the threads that each take a frame; by default up to 4.
        overwrite: Replace earlier results and pictures in the folder.
    """
    if (bop, bop_task, bop_every, bop_templates) != (None, None, 1, None) or bop_colourless or bop_fast:
        from capsie_train.evaluation.bop.command import evaluate_bop  # numba is slow to import

        others = {"data": data, "preset": preset != "quick", "tasks": tasks, "skip": skip, "photographs": photographs}
        others |= {"photograph-split": photograph_split, "gallery-view": gallery_view, "up": up != "y"}
        others |= {"references": references, "crop": crop is not None}
        others |= {"image-size": image_size, "rivals": rivals, "print-photographs": print_photographs}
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
            other_flags=others,
        )
    with _claim(out, overwrite=overwrite):
        results = evaluate_model(
            model,
            data,
            up=up,
            preset=preset,
            tasks=tasks,
            skip=skip,
            photographs=photographs,
            photograph_split=photograph_split,
            gallery_view=gallery_view,
            references=references,
            crop=crop,
            rivals=rivals,
            print_photographs=print_photographs,
            image_size=image_size,
            pictures=out,
            device=device,
            workers=workers,
        )
        if not results:  # not the first rank
            return
        for name in set(PICTURES) - set(results["pictures"]):
            (out / name).unlink(missing_ok=True)  # an earlier evaluation's
        write_text(out / REPORT_NAME, report := format_report(results), overwrite=overwrite)
        write_text(out / RESULTS_NAME, json.dumps(results, indent=2) + "\n")
        print(f"{report}\nWrote {', '.join([RESULTS_NAME, REPORT_NAME, *results['pictures']])} in {out}")


@contextmanager
def _claim(out: Path, *, overwrite: bool) -> Iterator[None]:
    """Evaluations into one folder take turns, so that its results and pictures all come from one of them."""
    with locked(out / "evaluation", out) if starts_as_first_rank() else nullcontext():  # it also makes the folder
        if not overwrite:
            for name in (RESULTS_NAME, REPORT_NAME, *PICTURES):
                refuse_existing(out / name)
        refuse_other_kind(out / RESULTS_NAME, "evaluation")
        yield
