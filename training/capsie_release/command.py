"""`python training/release.py`"""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from capsie_hub import CapsIEError
from capsie_hub.store.files import refuse_existing, write_text
from capsie_hub.store.zoo import WEIGHTS_FOLDER, ZOO, Weights
from capsie_release.bundle import write_golden, write_weights
from capsie_release.cards import record_file
from capsie_train.data.views.view_set import PROCEDURAL
from capsie_train.recipes import RECIPES
from capsie_train.render.live import MeshViews, open_meshes
from capsie_train.run.export import models_in
from capsie_train.run.state import read_state

OF_ONE_RUN = ("steps", "warmup", "seed", "precision", "int8_encoder", "grows_from", "encoder_weights")


def release(run: Path, /, *, hardware: str, note: str = "", continued: bool = False, overwrite: bool = False) -> None:
    """Bundle the models of a finished run in this checkout, and record their training. `score` then writes their cards.

    Args:
        run: The folder of a run of a recipe that a record in capsie_hub/store/zoo.py names.
        hardware: What it trained on, in words for the cards.
        note: Sentences for the cards on what the run does not record, such as the time of its first stage.
        continued: The run is the last of several that took the recipe's steps between them. Describe them in the note.
        overwrite: Replace the bundled weights.
    """
    state = read_state(run)
    if continued and not note:
        raise CapsIEError("The cards must describe the runs that this one continued. Pass --note.")
    records = _records_of(run, state, continued)
    if not overwrite:
        for weights in records:
            refuse_existing(WEIGHTS_FOLDER / f"{weights.name}.json")
    shared = records[0]  # the models of one run have the same data and files of results
    sources = _training_meshes(state, shared.data)
    write_weights(dict(zip(records, models_in(state), strict=True)), WEIGHTS_FOLDER)
    write_golden([weights.name for weights in records], golden_file(shared))

    creators = defaultdict(set)
    for credit in filter(None, (entry.credit for entry in sources[shared.data[0]].entries)):
        creators[f"{credit.library} ({credit.licence})"].add(credit.creator)
    record = {
        "recipe": RECIPES[shared.recipe].to_dict(),
        "objects": {name: len(meshes) for name, meshes in sources.items()},
        "minutes": round(state["seconds"] / 60),
        "hardware": hardware,
        "note": note,
        "creators": {library: sorted(names, key=str.lower) for library, names in sorted(creators.items())},
        "results": {},
    }
    write_text(record_file(shared), json.dumps(record, indent=1) + "\n")


def golden_file(weights: Weights) -> Path:
    return Path(__file__).parents[2] / f"tests/fixtures/{weights.recipe}-golden.npz"


def _records_of(run: Path, state: dict[str, Any], continued: bool) -> list[Weights]:
    if state["step"] < state["steps"]:
        raise CapsIEError(f"{run} is not finished. Train it to its end.")
    excused = OF_ONE_RUN if continued else ()
    differences = {}
    for weights in ZOO.values():
        recipe = RECIPES[weights.recipe]
        settings = recipe.to_dict()
        differences[weights.recipe] = recipe.differences(state["recipe"] | {key: settings[key] for key in excused})
    nearest = min(differences, key=lambda recipe: len(differences[recipe]))
    if differences[nearest]:
        raise CapsIEError(
            f"{run} did not follow the recipe `{nearest}` ({'; '.join(differences[nearest])}). Bring the two in line."
        )
    return [weights for weights in ZOO.values() if weights.recipe == nearest]


def _training_meshes(state: dict[str, Any], names: tuple[str, ...]) -> dict[str, MeshViews]:
    """The run's data, by the names under which the cards credit it."""
    data = state["inputs"]["data"]
    parts = [open_meshes(path, "train", image_size=state["recipe"]["model"]["image_size"]) for path in data]
    is_catalogue_first = parts[0].entries[0].credit is not None
    if [path in PROCEDURAL for path in data] != [name in PROCEDURAL for name in names] or not is_catalogue_first:
        raise CapsIEError(f"The run trained on {data}, so the cards would be wrong. Use --data {' '.join(names)}.")
    if sum(map(len, parts)) != state["inputs"]["objects"]:
        raise CapsIEError(f"{data} holds other objects than the run saw, so the cards would be wrong. Restore it.")
    return dict(zip(names, parts, strict=True))
