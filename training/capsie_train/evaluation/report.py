"""Results as Markdown that also reads well in a terminal."""

import re
from itertools import starmap
from typing import Any

from capsie_hub.store.card import as_text
from capsie_train.evaluation.tasks.rotations import TURN_BINS

METRICS = {  # title, decimals
    "top1": ("top-1", 3),
    "r2_paper": ("R^2, the paper's formula", 3),
    "r2": ("R^2, per component", 3),
    "median_degrees": ("median error, degrees", 1),
    "depth_ratio": ("turn in depth, share of the truth", 2),
    "capsules_median_degrees": ("capsules alone: median error, degrees", 1),
    "capsules_depth_ratio": ("capsules alone: turn in depth", 2),
    "mrr": ("MRR", 3),
    "h@1": ("H@1", 3),
    "h@5": ("H@5", 3),
    "pre": ("PRE, lower is better", 3),
    "auc": ("AUC for errors over 30 degrees", 3),
    "coverage": ("errors within the bound", 3),
    "reliable": ("called reliable: uncertainty under 30", 3),
    "wrong_among_reliable": ("of those, over 45 degrees off", 3),
    "others_reliable": ("other objects called reliable", 3),
    "large_within_30": ("turns over 90 degrees: within 30", 3),
    **{f"median_degrees_{a}_{b}": (f"turns of {a} to {b}: median error, degrees", 1) for a, b in TURN_BINS},
    "within_15": ("within 15 degrees", 3),
    "within_30": ("within 30 degrees", 3),
    "nearest_median_degrees": ("copying the nearest reference: median", 1),
    "nearest_within_15": ("copying: within 15 degrees", 3),
    "nearest_within_30": ("copying: within 30 degrees", 3),
    "in_use": ("capsules in use", 0),
    "effective": ("effective number", 1),
}
SETS = {
    "val": "Held out",
    "train": "Training, for the heads and PRE",
    "photographs": "Photographs",
    "upside-down": "The same, upside down",
    "printed": "Printed cans and boxes",
}


def format_report(results: dict[str, Any]) -> str:
    rivals = results.get("rivals", {})
    rows = []
    for task, scores in results["scores"].items():
        for place, (metric, value) in enumerate(scores.items()):
            title, decimals = METRICS[metric]
            others = (scores.get(task, {}).get(metric) for scores in (results["chance"], *rivals.values()))
            beside = ("" if number is None else format_figure(number, decimals) for number in others)
            rows.append(["" if place else task, title, format_figure(value, decimals), *beside])
    sections = [
        [f"# {escaped(results['model']['source'] or 'Evaluation')}"],
        [f"- {escaped(line)}" for line in _conditions(results)],
        format_table(["Task", "Metric", "Score", "Chance", *rivals], rows) if rows else [],
        [f"- Skipped {', '.join(tasks)}: {escaped(why).rstrip('.')}." for why, tasks in _skipped(results).items()],
        [f"Warning: {warning}" for warning in results["warnings"]],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"


def _conditions(results: dict[str, Any]) -> list[str]:
    preset = results["preset"]
    photographs = results["photographs"]
    lines = []
    if results["data"]:
        lines.append(f"Data: {', '.join(results['data'])}")
    for name, size in results["sets"].items():
        counts = [
            f"{size[unit]:,}" + (f" of {size[f'of_{unit}']:,}" if size[unit] < size[f"of_{unit}"] else "") + f" {unit}"
            for unit in ("objects", "views")
        ]
        lines.append(f"{SETS[name]}: {', '.join(counts)}")
        if name == "photographs":
            lines[-1] += f"; {photographs['source']}, gallery view {photographs['gallery'] or 0}"
            if photographs.get("crop"):
                lines[-1] += ", each cropped to the object that the model finds"
            if photographs.get("left_out"):
                lines[-1] += f". The {photographs['left_out']} objects that the model trained on are left out"
    if results.get("rivals"):
        lines.append("The rivals take a picture's orientation from the most similar view of another object")
    if "train" in results["sets"]:
        lines.append(
            f"Preset {preset['name']}: {preset['classification_epochs']} epochs for classification, "
            f"{preset['rotation_epochs']} for rotation with an MLP {preset['mlp_width']} wide, "
            f"{preset['colour_epochs']} for colour"
            + ("" if preset["name"] == "paper" else ". The paper's protocol is --preset paper")
        )
    return lines


def _skipped(results: dict[str, Any]) -> dict[str, list[str]]:
    """By reason. A group whose tasks were all skipped for one reason is named once."""
    outcomes = dict.fromkeys(results["scores"]) | results["skipped"]
    by_reason: dict[str, list[str]] = {}
    for task, reason in results["skipped"].items():
        group = task.split("/")[0]
        alike = all(outcome == reason for other, outcome in outcomes.items() if other.split("/")[0] == group)
        if (name := group if alike else task) not in by_reason.setdefault(reason, []):
            by_reason[reason].append(name)
    return by_reason


def format_figure(value: float | None, decimals: int) -> str:
    return "undefined" if value is None else f"{round(value, decimals) + 0:.{decimals}f}"  # + 0 turns -0.0 into 0.0


def escaped(text: str) -> str:
    """One line of Markdown that shows the text. An underscore inside a word is no markup, and stays readable."""
    return re.sub(r"(?<=[^\W_])\\_(?=[^\W_])", "_", as_text(text))


def format_table(headings: list[str], rows: list[list[str]], *, text_columns: int = 2, pad: bool = True) -> list[str]:
    """The first columns hold text and the others numbers. `pad` lines the columns up in a terminal."""
    widths = [max(map(len, column)) if pad else 0 for column in zip(headings, *rows, strict=True)]
    rule = ["---".ljust(width, "-") if n < text_columns else "---:".rjust(width, "-") for n, width in enumerate(widths)]

    def aligned(column: int, cell: str) -> str:
        return cell.ljust(widths[column]) if column < text_columns else cell.rjust(widths[column])

    return [f"| {' | '.join(starmap(aligned, enumerate(cells)))} |" for cells in (headings, rule, *rows)]
