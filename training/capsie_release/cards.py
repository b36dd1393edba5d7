"""Scoring the zoo's weights as they are shipped, and writing the tables of scores in their cards."""

import json
import re
from pathlib import Path
from typing import Any, Literal

from capsie_hub import CapsIE
from capsie_hub.store.files import write_text
from capsie_train.evaluation.bop.proposals import GALLERY, score_proposals
from capsie_train.evaluation.features.cache import model_key
from capsie_train.evaluation.protocol import evaluate_model
from capsie_train.evaluation.report import METRICS, format_figure, format_table

SetName = Literal["captures", "eth80", "lmo", "printed", "builtin", "furniture"]

CARDS_FOLDER = Path(__file__).parents[2] / "model_cards"
RESULTS_FILE = CARDS_FOLDER / "results.json"  # by model or rival, and then by set
SCORE_TABLE = re.compile(r"(?m)^\| Task +\| Metric +\|(.*)\|\n(?:\|.*\n)*")
TASK_TITLES = {
    "captures": {
        "photographs/relative-rotation": "Captures: `relative_rotation`",
        "photographs/uncertainty": "Captures: `uncertainty`",
        "photographs/orientation/every-2": "Captures: `orient`, with every second picture as a reference",
    },
    "eth80": {
        "photographs/retrieval": "ETH-80: view retrieval",
        "photographs/relative-rotation": "ETH-80: `relative_rotation`",
        "photographs/upside-down/relative-rotation": "ETH-80 upside down: `relative_rotation`",
        "photographs/uncertainty": "ETH-80: `uncertainty`",
        "photographs/identity/embedding": "ETH-80: one-shot identity by `embed`",
        "photographs/identity/activations": "ETH-80: one-shot identity by `activations`",
    },
    "lmo": {"proposals": "LM-O: rotation from templates"},
    "printed": {"printed/relative-rotation": "Printed cans and boxes, turned by 30 degrees"},
    "builtin": {
        "retrieval": "Built-in objects: view retrieval",
        "relative-rotation": "Built-in objects: `relative_rotation`",
    },
    "furniture": {
        "retrieval": "Meshes: view retrieval",
        "relative-rotation": "Meshes: `relative_rotation`",
        "identity/embedding": "Meshes: identity by `embed`",
        "identity/activations": "Meshes: identity by `activations`",
        "capsules": "Meshes: activations",
    },
}


def score(names: list[str], /, *, sets: dict[SetName, str], rivals: bool = False) -> None:
    """Score zoo models, and write the cards' tables. The scores on sets that are not named stay.

    Args:
        names: The models.
        sets: Each set's name, followed by its folder. That of printed holds the photographs to print.
        rivals: Score the rivals again too, on eth80 and lmo. All the cards share their scores.
    """
    for model in map(CapsIE.from_pretrained, names):
        for set_name, source in sets.items():
            found = _evaluate(model, set_name, source, rivals=rivals)
            results = read_results()
            own = {part: found[part] for part in ("sets", "scores", "chance")}
            results[str(model.name)][set_name] = {"key": model_key(model), **own}
            for rival, scores in found["rivals"].items():
                results.setdefault(rival, {})[set_name] = {"scores": scores}
            write_results(results)
    write_cards()


def _evaluate(model: CapsIE, set_name: str, source: str, *, rivals: bool) -> dict[str, Any]:
    if set_name == "lmo":
        sizes = score_proposals(model, source, rivals=rivals)
        methods = {name: {"proposals": scores} for name, scores in sizes.pop("methods").items()}
        return {"sets": {"lmo": sizes}, "scores": methods.pop(GALLERY), "chance": {}, "rivals": methods}
    arguments: dict[str, Any] = {
        "captures": {"photographs": source},
        "eth80": {"photographs": source, "gallery_view": "066-027", "crop": False, "rivals": rivals},
        "printed": {"print_photographs": source},
    }
    return evaluate_model(model, tasks=list(TASK_TITLES[set_name]), **arguments.get(set_name, {"data": source}))


def read_results() -> dict[str, Any]:
    return json.loads(RESULTS_FILE.read_text(encoding="utf-8"))


def write_results(results: dict[str, Any]) -> None:
    write_text(RESULTS_FILE, json.dumps(results, indent=1) + "\n")


def write_cards() -> None:
    """Fill in each table whose headings are Task and Metric, and then names of models, Chance and rivals."""
    for card in CARDS_FOLDER.glob("*.md"):
        write_text(card, SCORE_TABLE.sub(_score_table, card.read_text(encoding="utf-8")))


def _score_table(table: re.Match[str]) -> str:
    """The first model decides the rows, and chance is that of the middle one. The others may have gaps."""
    results = read_results()
    names = [name.strip() for name in table[1].split("|")]
    middle = names[names.index("Chance") // 2]
    columns = [(results[middle], "chance") if name == "Chance" else (results[name], "scores") for name in names]
    rows = []
    for set_name, titles in TASK_TITLES.items():
        for task, title in titles.items():
            scores = [sets.get(set_name, {}).get(part, {}).get(task, {}) for sets, part in columns]
            for place, metric in enumerate(scores[0]):
                label, decimals = METRICS[metric]
                cells = ["" if own.get(metric) is None else format_figure(own[metric], decimals) for own in scores]
                rows.append(["" if place else title, label, *cells])
    return "\n".join(format_table(["Task", "Metric", *names], rows)) + "\n"
