"""The zoo's cards, from templates and from each run's record of its training and scores."""

import json
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from capsie_hub.store.card import FRONT_MATTER, as_text
from capsie_hub.store.files import write_text
from capsie_hub.store.registry import find_model
from capsie_hub.store.zoo import ZOO, Weights
from capsie_train.evaluation.report import METRICS, format_figure, format_table
from capsie_train.recipes import RECIPES

CARDS_FOLDER = Path(__file__).parents[2] / "model_cards"
GALLERY_VIEW = "066-027"
RIVALS_FILE = CARDS_FOLDER / "rivals.json"
PROPOSALS = "proposals"
CAPTURE_TASKS = {
    f"photographs/{task}": f"captures/{task}" for task in ("relative-rotation", "uncertainty", "orientation/every-2")
}
BUILTIN_TASKS = {task: f"builtin/{task}" for task in ("retrieval", "relative-rotation")}
TASK_TITLES = {
    "captures/relative-rotation": "Captures: `relative_rotation`",
    "captures/uncertainty": "Captures: `uncertainty`",
    "captures/orientation/every-2": "Captures: `orient`, with every second picture as a reference",
    "photographs/retrieval": "ETH-80: view retrieval",
    "photographs/relative-rotation": "ETH-80: `relative_rotation`",
    "photographs/upside-down/relative-rotation": "ETH-80 upside down: `relative_rotation`",
    "photographs/uncertainty": "ETH-80: `uncertainty`",
    "photographs/identity/embedding": "ETH-80: one-shot identity by `embed`",
    "photographs/identity/activations": "ETH-80: one-shot identity by `activations`",
    PROPOSALS: "LM-O: rotation from templates",
    "printed/relative-rotation": "Printed cans and boxes, turned by 30 degrees",
    "builtin/retrieval": "Built-in objects: view retrieval",
    "builtin/relative-rotation": "Built-in objects: `relative_rotation`",
    "retrieval": "Meshes: view retrieval",
    "relative-rotation": "Meshes: `relative_rotation`",
    "identity/embedding": "Meshes: identity by `embed`",
    "identity/activations": "Meshes: identity by `activations`",
    "capsules": "Meshes: activations",
}
TASKS = [task for task in TASK_TITLES if task not in (PROPOSALS, *CAPTURE_TASKS.values(), *BUILTIN_TASKS.values())]

_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")), undefined=StrictUndefined, trim_blocks=True
)
_TEMPLATES.filters |= {"text": as_text, "f": format}  # {{ 1200 | f(",") }} is 1,200


def record_file(weights: Weights) -> Path:
    """The training and the scores of the models of one run."""
    return CARDS_FOLDER / f"results-{weights.recipe}.json"


def read_record(weights: Weights) -> dict[str, Any]:
    return json.loads(record_file(weights).read_text(encoding="utf-8"))


def write_cards() -> None:
    """Write every card again from its stored scores, as after a change to a template."""
    for card in {weights.card for weights in ZOO.values()}:
        write_text(CARDS_FOLDER / card, model_card(card))


def model_card(card: str) -> str:
    """A section for each tag, newest first. A model that has not been scored yet is left out."""
    described = [weights for weights in ZOO.values() if weights.card == card]
    scored = [one for one in described if record_file(one).exists() and one.name in read_record(one)["results"]]
    runs = {one.tag: [weights for weights in scored if weights.tag == one.tag] for one in reversed(scored)}
    newest = scored[-1]
    recipe = read_record(newest)["recipe"]
    start = f"timm/{recipe['model']['encoder']}.{recipe['encoder_weights']}"
    base = newest.backbone.repo_id if newest.backbone else start
    return _TEMPLATES.get_template("card.md").render(
        front_matter=FRONT_MATTER.replace("tags:", f"base_model: {base}\ntags:"),
        names=dict.fromkeys(weights.plain_name for weights in described),
        sections={tag: _section(models) for tag, models in runs.items()},
    )


def _section(models: list[Weights]) -> str:
    """The table has a column for each model of the run, and the text quotes the middle one."""
    weights = models[len(models) // 2]
    record = read_record(weights)
    results = record["results"][weights.name]
    rivals = json.loads(RIVALS_FILE.read_text(encoding="utf-8"))
    columns = {one.name: record["results"][one.name]["scores"] for one in models} | {"Chance": results["chance"]}
    columns |= {name: scores for name, scores in rivals.items() if scores.keys() & results["scores"].keys()}
    return _TEMPLATES.get_template(f"{weights.recipe}.md").render(
        models=models,
        weights=weights,
        record=record,
        recipe=record["recipe"],
        config=find_model(weights.name).fields["model"],
        recipes=RECIPES,
        sets=results["sets"],
        scores=results["scores"],
        rivals=rivals,
        score_table=score_table(columns),
        gallery_view=GALLERY_VIEW,
    )


def score_table(columns: dict[str, dict[str, dict[str, float]]]) -> str:
    """Each column holds scores by task and metric. The first decides the rows, and the others may have gaps."""
    ours = next(iter(columns.values()))
    rows = []
    for task, title in TASK_TITLES.items():
        for place, metric in enumerate(ours.get(task, {})):
            label, decimals = METRICS[metric]
            figures = (scores.get(task, {}).get(metric) for scores in columns.values())
            cells = ["" if figure is None else format_figure(figure, decimals) for figure in figures]
            rows.append(["" if place else title, label, *cells])
    return "\n".join(format_table(["Task", "Metric", *columns], rows))
