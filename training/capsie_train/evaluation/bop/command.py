"""`capsie-train evaluate --bop`"""

import json
import re
from dataclasses import astuple
from functools import partial
from pathlib import Path

import torch

from capsie_hub import CapsIE, CapsIEError, PoseEstimator, SearchSettings
from capsie_hub.mesh.triangle_mesh import GREY
from capsie_hub.pose.target.templates import TEMPLATES
from capsie_hub.store.files import locked, refuse_existing, write_text
from capsie_train.data.readers.bop_files import Benchmark
from capsie_train.distributed import starts_as_first_rank
from capsie_train.evaluation.bop import proposals
from capsie_train.evaluation.bop.poses import estimate_poses, result_rows, score_poses
from capsie_train.evaluation.bop.report import poses_report, proposals_report
from capsie_train.evaluation.options import BopOptions, Options
from capsie_train.evaluation.report import escaped

MOST_WORKERS = 4  # by default. More threads mostly wait for Python's lock


def evaluate_bop(
    model: str, out: Path, options: BopOptions, others: Options, *, device: str, workers: int | None, overwrite: bool
) -> None:
    """`others` holds the command's flags for other data, of which none may be set."""
    data, task, every, templates, colourless, fast = astuple(options)
    if data is None:
        raise CapsIEError("The flags that begin with --bop- need a data set. Add --bop FOLDER.")
    if ignored := [name.replace("_", "-") for name, value in vars(others).items() if value != getattr(Options, name)]:
        raise CapsIEError(f"--{ignored[0]} does not apply to --bop. Leave it out, or evaluate twice.")
    of_estimator = {"workers": workers is not None, "bop-colourless": colourless, "bop-fast": fast}
    if task == "proposals" and (ignored := [flag for flag, is_set in of_estimator.items() if is_set]):
        raise CapsIEError(f"--{ignored[0]} does not apply to --bop-task proposals. Leave it out.")
    if workers is not None and workers < 1:
        raise CapsIEError(f"--workers is {workers}. With --bop, give 1 or more.")
    if not starts_as_first_rank():  # the work is not shared
        return
    benchmark = Benchmark(data)
    task = task or ("boxes" if benchmark.has_truth else "search")
    if task != "search" and not benchmark.has_truth:
        raise CapsIEError(f"The split {benchmark.split} has no true poses or boxes. Use --bop-task search.")
    names = [f"bop-{task}.md", f"bop-{task}.json", *([] if task == "proposals" else [_csv_name(benchmark, task)])]
    with locked(out / "evaluation", out):  # it also makes the folder
        if not overwrite:
            for name in names:
                refuse_existing(out / name)
        frames = benchmark.frames(every)
        loaded = CapsIE.from_pretrained(model, device=device)
        if task == "proposals":
            count = proposals.TEMPLATES if templates is None else templates
            results = proposals.score_proposals(loaded, data, every=every, templates=count)
            lines = proposals_report(results)
        else:
            count = TEMPLATES if templates is None else templates
            workers = workers or min(torch.get_num_threads(), MOST_WORKERS)
            search = task == "search"
            settings = SearchSettings.fast() if fast else None
            colour = GREY if colourless else None
            prepare = partial(PoseEstimator, loaded, templates=count, settings=settings, colour=colour)
            answers = estimate_poses(prepare, benchmark, frames, search=search, workers=workers)
            write_text(out / names[2], "\n".join([*result_rows(answers), ""]))
            if not benchmark.has_truth:
                print(f"The split {benchmark.split} has no true poses, so only BOP can score {out / names[2]}.")
                return
            results = {"templates": count, "true_boxes": not search, "vsd": False}
            results |= {"colourless": colourless, "fast": fast, **score_poses(benchmark, answers)}
            lines = poses_report(results)
        report = "\n".join([f"# {escaped(str(loaded.name))} on {escaped(str(data))}", "", *lines, ""])
        write_text(out / names[0], report)
        results = {"model": loaded.name, "task": task, "every": every, **results}
        write_text(out / names[1], json.dumps(results, indent=2) + "\n")
    print(f"{report}\nWrote {', '.join(names)} in {out}")


def _csv_name(benchmark: Benchmark, task: str) -> str:
    """bop_toolkit reads the method, the data set and the split from the name: METHOD_DATASET-SPLIT[-TYPE].csv."""
    data_set = re.sub(r"[\W_]", "", benchmark.root.resolve().name.lower())
    return f"capsie{'-true-boxes' if task == 'boxes' else ''}_{data_set}-{benchmark.split.replace('_', '-')}.csv"
