"""The folder of a run: claiming it, and deciding whether what it holds may be resumed."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from capsie_hub import CapsIEError
from capsie_hub.store.files import locked
from capsie_hub.store.zoo import ZOO
from capsie_train.recipe import Recipe
from capsie_train.run import earlier_meshes
from capsie_train.run.logs import CURVES_NAME, LOG_NAME
from capsie_train.run.state import STATE_NAME

RECIPE_NAME = "recipe.json"
SCORES_NAME = "scores.json"
LOCK_NAME = ".capsie-run"

logger = logging.getLogger(__name__)


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Hold the folder against a second run, and refuse one where a new run would replace somebody's files."""
    marker = folder / LOCK_NAME
    if not (folder / STATE_NAME).exists():
        results = [*folder.glob("model/*"), *folder.glob("model-*/*"), folder / SCORES_NAME]
        logs = [] if marker.exists() else [folder / name for name in (RECIPE_NAME, LOG_NAME, CURVES_NAME)]
        if found := next((path for path in results + logs if path.exists()), None):
            raise FileExistsError(f"{found} exists, with no {STATE_NAME} to resume from. Choose another --out.")
    refusal = f"Another run is writing to {folder}. Wait for it, or choose another --out."
    with locked(marker / "run", folder, refusal=refusal):  # it also makes the marker
        yield


def check_resumable(folder: Path, state: dict[str, Any], recipe: Recipe, inputs: dict[str, Any]) -> None:
    """The folder's state must come from the same recipe, data and starting model."""
    differences = recipe.differences(state["recipe"])
    for key, default in (("up", "y"), ("hold_out", True)):
        if (before := state["inputs"].get(key, default)) != inputs[key]:
            differences.append(f"{key} was {before!r} and is now {inputs[key]!r}")
    fingerprints = {"--data": "data_fingerprint", "--init": "init_fingerprint"}
    if inputs["init"] in ZOO and inputs["init"] == state["inputs"]["init"]:
        del fingerprints["--init"]  # releases before tags replaced bundled models, and the state holds the weights
    is_read_anew = earlier_meshes.explains_difference(state["inputs"], inputs)
    if is_read_anew:
        del fingerprints["--data"]
        differences += earlier_meshes.signs_of_change(folder, state["inputs"], inputs)
    for flag, key in fingerprints.items():
        if state["inputs"][key] != inputs[key]:
            differences.append(f"{flag} has other content (it was {state['inputs'][flag[2:]]})")
    if state["inputs"].get("teaching_fingerprint") != inputs.get("teaching_fingerprint"):
        differences.append("the --teacher or its --photographs have other content")
    if differences:
        raise CapsIEError(
            f"{folder} holds another run: {'; '.join(differences)}. Repeat its settings to resume it, or choose "
            "another --out (and continue from its model with --init)."
        )
    if is_read_anew:
        logger.warning("%s", earlier_meshes.note(state["inputs"], inputs))
