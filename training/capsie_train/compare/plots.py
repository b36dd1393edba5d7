"""A comparison of recipes as pictures: the final scores as bars, and the scores during training as curves."""

import math
from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from capsie_hub.store.files import atomic_path
from capsie_train.compare.record import Comparison
from capsie_train.compare.report import budget, figure, headlines, is_frozen, rows_of, values

PANELS_IN_A_ROW = 3
LABEL_BACKING = {"facecolor": "white", "edgecolor": "none", "pad": 1}  # or the line of chance strikes the number out
# By their names in a run's log. The first two are those of the paper's figures 4 and 5.
EMBEDDING_CURVES = {"val/top1": "Class top-1", "val/rotation_r2": "Rotation R^2, per component"}
CURVES = {**EMBEDDING_CURVES, "val/mrr": "MRR"}
LINE_STYLES = ("-", "--", ":")  # for when the ten colours have run out


def draw_plot(comparison: Comparison, path: Path) -> None:
    rows = rows_of(comparison)
    everyone = comparison["recipes"].values()
    shown = headlines(comparison)
    across = max(1, min(PANELS_IN_A_ROW, len(shown)))
    down = max(1, math.ceil(len(shown) / across))
    plot = Figure(figsize=(max(9, 3.2 * across + 2), 0.8 + down * (0.9 + 0.25 * len(rows))), layout="constrained")
    plot.suptitle(f"{budget(comparison, everyone)}\nDashed: chance.", fontsize=9, wrap=True)
    for index, (score, title) in enumerate(shown.items()):
        panel = plot.add_subplot(down, across, index + 1)
        means = [np.mean(values(runs, score) or [0]) for runs in rows.values()]
        bars = panel.barh(range(len(rows)), means, color="#4878a8")
        labels = [figure(runs, score) for runs in rows.values()]
        panel.bar_label(bars, labels, padding=3, fontsize=8, bbox=LABEL_BACKING)
        for level in set(values(everyone, score, "chance")):
            panel.axvline(level, color="#c44e52", linestyle="--", linewidth=1)
        panel.set_yticks(range(len(rows)), list(rows) if index % across == 0 else [""] * len(rows))
        panel.set_title(title, fontsize=10)
        panel.margins(x=0.05 * max(map(len, labels)))
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    _save(plot, path)


def draw_curves(comparison: Comparison, path: Path) -> None:
    """A line for each row, with a band from its lowest seed to its highest. Nothing is drawn if no run has curves."""
    everyone = comparison["recipes"].values()
    names = [name for name in CURVES if any(name in run["curves"] for run in everyone)]
    names = [name for name in names if name not in EMBEDDING_CURVES or not is_frozen(comparison)]
    if not names:
        return
    plot = Figure(figsize=(3.6 * len(names) + 3, 3.8), layout="constrained")
    plot.suptitle(budget(comparison, everyone), fontsize=9, wrap=True)
    lines = {}
    for panel, name in zip(plot.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        for index, (row, runs) in enumerate(rows_of(comparison).items()):
            at_step = defaultdict(list)
            for step, value in sorted(tuple(point) for run in runs for point in run["curves"].get(name, [])):
                at_step[step].append(value)
            if at_step:
                low, mean, high = ([reduce(seeds) for seeds in at_step.values()] for reduce in (min, np.mean, max))
                colour = f"C{index}"
                style = LINE_STYLES[index // 10 % len(LINE_STYLES)]
                (lines[row],) = panel.plot(list(at_step), mean, color=colour, linestyle=style, marker=".")
                panel.fill_between(list(at_step), low, high, color=colour, alpha=0.2, linewidth=0)
        panel.set(title=f"{CURVES[name]}, held out", xlabel="step")
        panel.spines[["top", "right"]].set_visible(False)
    plot.legend(list(lines.values()), list(lines), loc="outside right center", fontsize=8, frameon=False)
    _save(plot, path)


def _save(plot: Figure, path: Path) -> None:
    with atomic_path(path) as partial:
        plot.savefig(partial, dpi=110)
