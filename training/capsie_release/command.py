"""`python training/release.py`"""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from capsie_hub import CapsIE, CapsIEError, list_models
from capsie_hub.samples import SAMPLES_FOLDER
from capsie_hub.store.files import refuse_existing, write_text
from capsie_hub.store.registry import WEIGHTS_FOLDER
from capsie_release.bundle import ENCODER_FILE, write_golden, write_samples, write_weights
from capsie_release.cards import ALL_SOURCES_TASKS, BASELINE, GALLERY_VIEW, TASKS, model_card, recipe_name
from capsie_train.evaluation.protocol import evaluate_model
from capsie_train.recipes import RECIPES, first_stage
from capsie_train.render.live import MeshViews, open_meshes
from capsie_train.run.export import models_in
from capsie_train.run.state import STATE_NAME, read_state
from capsie_train.views.combine import Joined

CARDS_FOLDER = WEIGHTS_FOLDER.parents[1] / "model_cards"
RECORD_NAME = "results.json"
GOLDEN_FILE = WEIGHTS_FOLDER.parents[1] / "tests/fixtures/zoo-golden.npz"
SOURCES = ("furniture", "builtin", "base-meshes", "kaykit")


def release(run: Path, /, *, eth80: Path, hardware: str, note: str = "", overwrite: bool = False) -> None:
    """Bundle the models of a finished zoo run in this checkout, score them as stored, and write their cards.

    Args:
        run: The folder of a run of `zoo-long` or `zoo`.
        eth80: ETH-80 with a views.csv, for scoring only.
        hardware: What it trained on, in words for the cards.
        note: Sentences for the cards on what the run does not record, such as the time of its first stage.
        overwrite: Replace the bundled weights.
    """
    if not overwrite:
        refuse_existing(WEIGHTS_FOLDER / ENCODER_FILE)
    state = read_state(run)
    models = models_in(state)
    size, name = models[0].config.image_size, recipe_name(state["recipe"])
    if [f"capsie-{model.config.capsules}" for model in models] != list_models() or state["step"] < state["steps"]:
        raise CapsIEError(f"{run} is no finished run of the zoo's three models. Train the recipe `{name}` to its end.")
    if differences := RECIPES[name].differences(state["recipe"]):
        raise CapsIEError(
            f"{run} did not follow the recipe `{name}` ({'; '.join(differences)}). Bring the two in line."
        )
    if follows := RECIPES[name].follows:
        _check_first_stage(run / follows, state, note)
    sources, data = _training_meshes(state), state["inputs"]["data"]
    furniture = data[0]
    write_weights(models, WEIGHTS_FOLDER)
    write_samples(furniture, SAMPLES_FOLDER)
    write_golden(GOLDEN_FILE)

    def scored(model: str | CapsIE, **options: Any) -> dict[str, Any]:
        return _kept(
            evaluate_model(model, furniture, tasks=TASKS, photographs=eth80, gallery_view=GALLERY_VIEW, **options)
        )

    creators = defaultdict(set)
    for credit in filter(None, (entry.credit for entry in sources["furniture"].entries)):
        creators[f"{credit.library} ({credit.licence})"].add(credit.creator)
    record = {
        "recipe": state["recipe"],
        "objects": {name: len(meshes) for name, meshes in sources.items()},
        "minutes": round(state["seconds"] / 60),
        "hardware": hardware,
        "note": note,
        "creators": {library: sorted(names, key=str.lower) for library, names in sorted(creators.items())},
        "float32": {name: scored(model)["scores"] for name, model in zip(list_models(), models, strict=True)},
        "results": {name: scored(name) for name in list_models()} | {BASELINE: scored(BASELINE, image_size=size)},
        "all_sources": {name: _kept(evaluate_model(name, data, tasks=ALL_SOURCES_TASKS)) for name in list_models()},
    }
    write_text(CARDS_FOLDER / RECORD_NAME, json.dumps(record, indent=1) + "\n")
    write_cards()


def _kept(results: dict[str, Any]) -> dict[str, Any]:
    """The rest holds paths and settings of no use to a card."""
    return {key: results[key] for key in ("model", "sets", "scores", "chance")}


def _check_first_stage(folder: Path, second: dict[str, Any], note: str) -> None:
    if not (folder / STATE_NAME).exists():
        if not note:
            raise CapsIEError(f"{folder} holds no run of the first stage. Say with --note where the encoder came from.")
        return
    state, expected = read_state(folder), first_stage(RECIPES[recipe_name(second["recipe"])])
    same_data = state["inputs"]["data_fingerprint"] == second["inputs"]["data_fingerprint"]
    if expected.differences(state["recipe"]) or not same_data:
        raise CapsIEError(
            f"{folder} has another recipe or other data than the cards would say. Train both stages again."
        )


def _training_meshes(state: dict[str, Any]) -> dict[str, MeshViews]:
    """The run's data, by the names of SOURCES, which the cards credit."""
    data, recipe = state["inputs"]["data"], state["recipe"]
    parts = [
        open_meshes(path, "train", image_size=recipe["model"]["image_size"], scene=recipe["scene"]) for path in data
    ]
    if len(data) != len(SOURCES) or data[1] != "builtin" or not parts[0].entries[0].credit:
        raise CapsIEError(f"The run trained on {data}, so the cards would be wrong. Use --data {' '.join(SOURCES)}.")
    if Joined(parts).fingerprint != state["inputs"]["data_fingerprint"]:
        raise CapsIEError(f"{data} changed after the run, so the cards would be wrong. Restore the data.")
    return dict(zip(SOURCES, parts, strict=True))


def write_cards() -> None:
    record = json.loads((CARDS_FOLDER / RECORD_NAME).read_text(encoding="utf-8"))
    for name in list_models():
        write_text(CARDS_FOLDER / f"{name}.md", model_card(name, record))
