"""A zoo model's card: the one template, its record's fragment, and the record of its training and scores."""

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
CAPTURE_TASKS = {f"photographs/{task}": f"captures/{task}" for task in ("relative-rotation", "uncertainty")}
BUILTIN_TASKS = {task: f"builtin/{task}" for task in ("retrieval", "relative-rotation")}
TASK_TITLES = {
    "captures/relative-rotation": "Captures: `relative_rotation`",
    "captures/uncertainty": "Captures: `uncertainty`",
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
CARD_METRICS = METRICS | {f"within_{degrees}": (f"within {degrees} degrees", 3) for degrees in (15, 30)}

_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")), undefined=StrictUndefined, trim_blocks=True
)
_TEMPLATES.filters |= {"text": as_text, "f": format}  # {{ 1200 | f(",") }} is 1,200


def read_record(weights: Weights) -> dict[str, Any]:
    return json.loads((CARDS_FOLDER / weights.scores).read_text(encoding="utf-8"))


def write_cards() -> None:
    """Write every card again from its stored scores, as after a change to a template."""
    for weights in ZOO.values():
        write_card(weights)


def write_card(weights: Weights) -> None:
    write_text(CARDS_FOLDER / f"{weights.name}.md", model_card(weights, read_record(weights)))


def model_card(weights: Weights, record: dict[str, Any]) -> str:
    recipe = record["recipe"]
    results = record["results"][weights.name]
    config = find_model(weights.name).fields["model"]
    base = weights.backbone.repo_id if weights.backbone else f"timm/{config['encoder']}.{recipe['encoder_weights']}"
    rivals = json.loads(RIVALS_FILE.read_text(encoding="utf-8"))
    columns = {"Score": results["scores"], "Chance": results["chance"]}
    columns |= {name: scores for name, scores in rivals.items() if scores.keys() & results["scores"].keys()}
    return _TEMPLATES.get_template(weights.card).render(
        front_matter=FRONT_MATTER.replace("tags:", f"base_model: {base}\ntags:"),
        weights=weights,
        record=record,
        recipe=recipe,
        config=config,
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
            label, decimals = CARD_METRICS[metric]
            figures = (scores.get(task, {}).get(metric) for scores in columns.values())
            cells = ["" if figure is None else format_figure(figure, decimals) for figure in figures]
            rows.append(["" if place else title, label, *cells])
    return "\n".join(format_table(["Task", "Metric", *columns], rows))
