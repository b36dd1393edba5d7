"""A comparison of recipes as Markdown tables and as a plot."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from capsie_hub.store.files import atomic_path
from capsie_train.evaluation.report import escaped, format_figure, format_table

Comparison = Mapping[str, Any]
Score = tuple[str, str]  # task, metric

HEADLINES = {
    ("classification/embedding", "top1"): "Class top-1",
    ("rotation/embedding", "r2_paper"): "Rotation R^2",
    ("colour/embedding", "r2_paper"): "Colour R^2",
    ("retrieval", "mrr"): "MRR",
    ("retrieval", "h@1"): "H@1",
    ("pre/val-val", "pre"): "PRE (lower is better)",
}
PANELS_IN_A_ROW = 3
LABEL_BACKING = {"facecolor": "white", "edgecolor": "none", "pad": 1}  # or the line of chance strikes the number out


def markdown(comparison: Comparison, *, whole: bool = True) -> str:
    """The main scores with a row for each recipe and, if `whole`, every score with a column for each."""
    rows = comparison["recipes"]
    headlines = _headlines(comparison)
    main = [[name, *(_cell(row, score) for score in headlines)] for name, row in rows.items()]
    chance = ["*chance*", *(_chance_cell(comparison, score) for score in headlines)]
    parts = [escaped(_budget(comparison)), _table(["Recipe", *headlines.values()], [*main, chance])]
    notes = [f"- {name}: {warning}" for name, row in rows.items() for warning in row["warnings"]]
    notes += [f"- {name} failed: {escaped(reason)}" for name, reason in comparison["failed"].items()]
    parts += ["\n".join(notes)] if notes else []
    if whole:
        every = [
            [" ".join(score), _chance_cell(comparison, score), *(_cell(row, score) for row in rows.values())]
            for score in _scores(comparison)
        ]
        parts += [
            "A dash marks a score that was skipped; comparison.json has the reason.",
            "## Every score",
            _table(["Score", "*chance*", *rows], every),
        ]
    return "\n\n".join(parts) + "\n"


def draw_plot(comparison: Comparison, path: Path) -> None:
    rows = comparison["recipes"]
    headlines = _headlines(comparison)
    across = max(1, min(PANELS_IN_A_ROW, len(headlines)))
    down = max(1, math.ceil(len(headlines) / across))
    figure = Figure(figsize=(max(9, 3.2 * across + 2), 0.6 + down * (0.9 + 0.25 * len(rows))), layout="constrained")
    figure.suptitle(f"{_budget(comparison)}\nDashed: chance.", fontsize=9, wrap=True)
    for index, (score, title) in enumerate(headlines.items()):
        panel = figure.add_subplot(down, across, index + 1)
        values = [_value(row, "scores", score) for row in rows.values()]
        bars = panel.barh(range(len(rows)), [value or 0 for value in values], color="#4878a8")
        panel.bar_label(bars, [_number(value) for value in values], padding=3, fontsize=8, bbox=LABEL_BACKING)
        for level in _chances(comparison, score):
            panel.axvline(level, color="#c44e52", linestyle="--", linewidth=1)
        panel.set_yticks(range(len(rows)), list(rows) if index % across == 0 else [""] * len(rows))
        panel.set_title(title, fontsize=10)
        panel.margins(x=0.25)
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    with atomic_path(path) as partial:
        figure.savefig(partial, dpi=110)


def _budget(comparison: Comparison) -> str:
    training = comparison["training"]
    models = [row["recipe"]["model"] for row in comparison["recipes"].values()]
    encoders = ", ".join(dict.fromkeys(f"{model['encoder']} at {model['image_size']} px" for model in models))
    return (
        f"{training['steps']:,} steps of {training['images_per_step']:,} images each; {encoders}, from "
        f"{training['encoder_weights'] or 'random'} weights; one seed; {comparison['evaluation']['preset']} evaluation."
    )


def _scores(comparison: Comparison) -> list[Score]:
    tables = [row["scores"] for row in comparison["recipes"].values()]
    return sorted({(task, metric) for table in tables for task in table for metric in table[task]})


def _headlines(comparison: Comparison) -> dict[Score, str]:
    """Where none of the usual ones was asked for, all that were."""
    scores = _scores(comparison)
    usual = {score: title for score, title in HEADLINES.items() if score in scores}
    return usual or {score: " ".join(score) for score in scores}


def _value(row: Mapping[str, Any], part: str, score: Score) -> float | None:
    return row[part].get(score[0], {}).get(score[1])


def _chances(comparison: Comparison, score: Score) -> list[float]:
    """Usually one value, but chance can depend on the model, as on its frame."""
    values = (_value(row, "chance", score) for row in comparison["recipes"].values())
    return sorted({round(value, 3) for value in values if value is not None})


def _cell(row: Mapping[str, Any], score: Score) -> str:
    return _number(_value(row, "scores", score))


def _chance_cell(comparison: Comparison, score: Score) -> str:
    return " or ".join(map(_number, _chances(comparison, score))) or "-"


def _number(value: float | None) -> str:
    return "-" if value is None else format_figure(value, 3)


def _table(headings: list[str], rows: list[list[str]]) -> str:
    return "\n".join(format_table(headings, rows, text_columns=1, pad=False))
