"""A comparison of recipes as Markdown tables."""

import statistics
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from capsie_train.compare.plans import SIZES
from capsie_train.compare.record import Comparison
from capsie_train.compare.tables import EMPTY, SIZE, UNPUBLISHED, Cell, Score, Table
from capsie_train.evaluation.report import escaped, format_figure, format_table

Run = Mapping[str, Any]

HEADLINES = {
    ("classification/embedding", "top1"): "Class top-1",
    ("rotation/embedding", "r2_paper"): "Rotation R^2",
    ("colour/embedding", "r2_paper"): "Colour R^2",
    ("retrieval", "mrr"): "MRR",
    ("retrieval", "h@1"): "H@1",
    ("pre/val-val", "pre"): "PRE (lower is better)",
}
# Where every encoder is frozen, only the projectors' outputs differ between the rows.
FROZEN_HEADLINES = {
    ("classification/poses", "top1"): "Class top-1 from poses",
    ("rotation/poses", "r2_paper"): "Rotation R^2 from poses",
    **{score: title for score, title in HEADLINES.items() if not score[0].endswith("/embedding")},
}
AS_IN_THE_PAPER: dict[str, Callable[[float], str]] = {
    "top1": lambda value: format_figure(100 * value, 2),
    "parameters": lambda value: f"{value / 1e6:.1f}M",
    "multiply_adds": lambda value: f"{value / 1e9:.2f}G",
    **dict.fromkeys(("invariant", "equivariant"), lambda value: format_figure(value, 0)),
}


def markdown(comparison: Comparison, *, whole: bool = True) -> str:
    """The main scores with a row for each recipe and, if `whole`, every score with a column for each."""
    rows = {escaped(name): runs for name, runs in rows_of(comparison).items()}
    everyone = comparison["recipes"].values()
    shown = headlines(comparison)
    main = [[name, *(figure(runs, score) for score in shown)] for name, runs in rows.items()]
    chance = ["*chance*", *(_chance_cell((everyone, score)) for score in shown)]
    parts = [escaped(budget(comparison, everyone)), _table(["Recipe", *shown.values()], [*main, chance])]
    parts += _notes(comparison)
    if whole:
        every = [
            [" ".join(score), _chance_cell((everyone, score)), *(figure(runs, score) for runs in rows.values())]
            for score in _scores(comparison)
        ]
        parts += [
            "A dash marks a score that was skipped; comparison.json has the reason.",
            "## Every score",
            _table(["Score", "*chance*", *rows], every),
        ]
    return "\n\n".join(parts) + "\n"


def paper_table(comparison: Comparison, table: Table) -> str:
    """In the paper's layout, with its figure in brackets after each of ours."""
    found = rows_of(comparison)
    lines = []
    for section, rows in table.sections.items():
        lines += [[f"*{section}*", *[""] * len(table.columns)]] if section else []
        lines += ([escaped(row.title), *(_beside_paper(cell, found) for cell in table.cells(row))] for row in rows)
    by_column = zip(*(table.cells(row) for rows in table.sections.values() for row in rows), strict=True)
    columns = [[(found.get(cell.recipe, []), cell.score) for cell in cells if cell] for cells in by_column]
    formats = [AS_IN_THE_PAPER.get(column.metric, _number) for column in table.columns]
    lines.append(["*chance*", *(_chance_cell(*cells, form=form) for cells, form in zip(columns, formats, strict=True))])
    runs = [run for recipe in table.tasks() for run in found.get(recipe, [])]
    parts = [
        f"# {table.title}",
        escaped(f"Data: {', '.join(comparison['training']['data'])}. {budget(comparison, runs)}"),
        _table(["Method", *(column.title for column in table.columns)], lines),
        "The figures in brackets are the paper's on 3DIEBench. They come from its first arXiv version, and were later "
        f"corrected. {escaped(table.note)}".strip(),
        *_notes(comparison),
    ]
    return "\n\n".join(parts) + "\n"


def rows_of(comparison: Comparison) -> dict[str, list[Run]]:
    """Each row's runs, one for each seed."""
    rows: dict[str, list[Run]] = {}
    for run in comparison["recipes"].values():
        rows.setdefault(run["row"], []).append(run)
    return rows


def budget(comparison: Comparison, runs: Iterable[Run]) -> str:
    """How these runs were trained and scored, as a sentence."""
    training = comparison["training"]
    runs = list(runs)
    recipes = [run["recipe"] for run in runs]
    counts = [len(seeds) for seeds in rows_of({"recipes": dict(enumerate(runs))}).values()]
    seeds = "one seed"
    if max(counts, default=1) > 1:
        seeds = f"the mean ± standard deviation of {_either(map(str, sorted(counts)))} seeds"
    changed = [f"{size}={training[size]}" for size in SIZES[2:] if training.get(size) is not None]
    parts = [
        _either(map(_length, recipes)),
        _either(_start(recipe, training["encoder_weights"]) for recipe in recipes),
        ", ".join([*changed, *training["settings"]]),
        seeds,
        f"{comparison['evaluation']['preset']} evaluation",
    ]
    return "; ".join(filter(None, parts)) + "."


def is_frozen(comparison: Comparison) -> bool:
    return all("all" in run["recipe"]["frozen"] for run in comparison["recipes"].values())


def headlines(comparison: Comparison) -> dict[Score, str]:
    """Where none of the usual ones was asked for, all that were."""
    scores = _scores(comparison)
    usual = FROZEN_HEADLINES if is_frozen(comparison) else HEADLINES
    return {score: title for score, title in usual.items() if score in scores} or {s: " ".join(s) for s in scores}


def values(runs: Iterable[Run], score: Score, part: str = "scores") -> list[float]:
    found = (run[part].get(score[0], {}).get(score[1]) for run in runs)
    return [value for value in found if value is not None]


def _number(value: float) -> str:
    return format_figure(value, 3)


def figure(runs: Iterable[Run], score: Score, form: Callable[[float], str] = _number) -> str:
    if not (found := values(runs, score)):
        return EMPTY
    mean = form(statistics.fmean(found))
    return f"{mean} ± {form(statistics.stdev(found))}" if len(found) > 1 and score[0] != SIZE else mean


def _beside_paper(cell: Cell | None, rows: Mapping[str, list[Run]]) -> str:
    if cell is None:
        return EMPTY
    ours = figure(rows.get(cell.recipe, []), cell.score, AS_IN_THE_PAPER.get(cell.score[1], _number))
    return ours if cell.paper == UNPUBLISHED else f"{ours} ({cell.paper})"


def _chance_cell(*cells: tuple[Iterable[Run], Score], form: Callable[[float], str] = _number) -> str:
    """Usually one value, but chance can depend on the model, as on its frame."""
    return _either(map(form, sorted(value for cell in cells for value in values(*cell, "chance")))) or EMPTY


def _length(recipe: Run) -> str:
    length = f"{recipe['steps']:,} steps" if recipe["steps"] else f"{recipe['epochs']:,} epochs in steps"
    return f"{length} of {recipe['objects_per_step'] * recipe['views_per_object']:,} images"


def _start(recipe: Run, given_weights: str | None) -> str:
    weights = recipe["encoder_weights"] or given_weights or "random"
    frozen = f", with {' '.join(recipe['frozen'])} frozen" if recipe["frozen"] else ""
    return f"{recipe['model']['encoder']} at {recipe['model']['image_size']} px, from {weights} weights{frozen}"


def _either(texts: Iterable[str]) -> str:
    return " or ".join(dict.fromkeys(texts))


def _notes(comparison: Comparison) -> list[str]:
    notes = [f"- {escaped(name)}: {text}" for name, run in comparison["recipes"].items() for text in run["warnings"]]
    notes += [f"- {escaped(name)} failed: {escaped(reason)}" for name, reason in comparison["failed"].items()]
    return ["\n".join(notes)] if notes else []


def _scores(comparison: Comparison) -> list[Score]:
    tables = [run["scores"] for run in comparison["recipes"].values()]
    return sorted({(task, metric) for table in tables for task in table if task != SIZE for metric in table[task]})


def _table(headings: list[str], rows: list[list[str]]) -> str:
    return "\n".join(format_table(headings, rows, text_columns=1, pad=False))
