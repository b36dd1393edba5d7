"""`capsie-train evaluate --bop`"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from capsie_hub import CapsIE, CapsIEError
from capsie_hub.store.files import locked, refuse_existing, write_text
from capsie_train.distributed import starts_as_first_rank
from capsie_train.evaluation.bop.proposals import TEMPLATES, score_proposals
from capsie_train.evaluation.report import format_table

ROTATION_HEADINGS = ["Median error, degrees", "Within 15", "Within 30"]


def evaluate_bop(
    model: str,
    data: Path | None,
    out: Path,
    task: str,
    every: int,
    templates: int | None,
    device: str,
    overwrite: bool,
    other_flags: Mapping[str, object],
) -> None:
    """`other_flags` holds the command's flags for other data, of which none may be set."""
    if data is None:
        raise CapsIEError("--bop-task, --bop-every and --bop-templates need a data set. Add --bop FOLDER.")
    if ignored := [flag for flag, value in other_flags.items() if value]:
        raise CapsIEError(f"--{ignored[0]} does not apply to --bop. Leave it out, or evaluate twice.")
    if task != "proposals":
        raise CapsIEError("Only proposals are scored so far. Add --bop-task proposals.")
    results_path = out / f"bop-{task}.json"
    report_path = out / f"bop-{task}.md"
    if not starts_as_first_rank():  # the work is not shared
        return
    with locked(out / "evaluation", out):  # it also makes the folder
        if not overwrite:
            for path in (results_path, report_path):
                refuse_existing(path)
        loaded = CapsIE.from_pretrained(model, device=device)
        results = score_proposals(loaded, data, every=every, templates=TEMPLATES if templates is None else templates)
        report = "\n".join([f"# {model} on {data}", "", *_proposals_report(results), ""])
        write_text(report_path, report)
        write_text(results_path, json.dumps({"model": model, "task": task, "every": every, **results}, indent=2) + "\n")
    print(f"{report}\nWrote {results_path.name} and {report_path.name} in {out}")


def _proposals_report(results: Mapping[str, Any]) -> list[str]:
    return [
        f"Rotations from {results['templates']} templates, neither verified nor refined, for the "
        f"{results['targets']:,} targets in {results['frames']:,} frames that are at least 70% visible.",
        "The true boxes were used, and errors respect the objects' symmetries.",
        "",
        *_rotation_table("Method", results["methods"]),
    ]


def _rotation_table(heading: str, summaries: Mapping[str, Mapping[str, float]]) -> list[str]:
    rows = [
        [name, f"{row['median_degrees']:.1f}", f"{row['within_15']:.2f}", f"{row['within_30']:.2f}"]
        for name, row in summaries.items()
    ]
    return format_table([heading, *ROTATION_HEADINGS], rows, text_columns=1)
