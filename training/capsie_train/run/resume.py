"""Resuming a run. It goes on with its stored recipe, and a command that contradicts the run is refused."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from capsie_hub import CapsIEError
from capsie_hub.store.registry import find_model
from capsie_hub.store.zoo import ZOO
from capsie_train.data.views.splits import MESH_READING
from capsie_train.recipe import Recipe
from capsie_train.recipes import stored_recipe
from capsie_train.run.flags import REPLACED_BY_INIT
from capsie_train.run.options import RunOptions

logger = logging.getLogger(__name__)


def resumed_recipe(wanted: Recipe, options: RunOptions, state: dict[str, Any]) -> Recipe:
    """The run's own recipe. Without a command line, every setting of the `wanted` one counts as typed."""
    recipe = stored_recipe(state["recipe"])
    flags = options.flags
    typed = set(wanted.setting_names() if flags is None else flags.typed)
    if "precision" in typed and state["step"] < state["steps"]:
        # The weights are in fp32 either way, and a run that overflows may go on in full precision.
        recipe = replace(recipe, precision=wanted.precision)
    ignored = REPLACED_BY_INIT if state["inputs"]["init"] else []
    changes = wanted.differences(recipe.to_dict(), set(wanted.setting_names()).difference(ignored))
    if changes and flags is not None and flags.names_recipe:
        began_as = state["inputs"].get("recipe_name")
        if began_as is None:  # earlier releases did not record it
            typed.add("method")
        elif began_as != flags.recipe_name:
            _refuse(options.out, [f"the recipe was {began_as} and is now {flags.recipe_name}"])
    _refuse(options.out, wanted.differences(recipe.to_dict(), typed.difference(ignored)))
    if recipe.precision != state["recipe"]["precision"]:
        logger.warning("The run had --precision %s, and now has %s.", state["recipe"]["precision"], recipe.precision)
    if changes:
        listed = "; ".join(changes[:3]) + (f"; and {len(changes) - 3} more" if len(changes) > 3 else "")
        logger.warning("The run keeps its own recipe, though this command would begin another: %s.", listed)
    return recipe


def resumed_inputs(inputs: dict[str, Any], options: RunOptions, state: dict[str, Any]) -> dict[str, Any]:
    """The record of the run's inputs from now on. The data, teacher and starting model must be the same as before."""
    before = {"up": "y", "hold_out": True, "mesh_reading": 1} | state["inputs"]
    keys = [key for key in ("up", "hold_out") if before[key] != inputs[key]]
    differences = [f"{key} was {before[key]!r} and is now {inputs[key]!r}" for key in keys]
    has_other_data = before["data_fingerprint"] != inputs["data_fingerprint"]
    # Version 0.2.0 and earlier read meshes and hashed pictures in other ways, which leaves only the sources' names.
    is_unchecked = before["mesh_reading"] < MESH_READING and _names(before["data"]) == _names(inputs["data"])
    if has_other_data and not is_unchecked:
        differences.append(f"--data has other content (it was {before['data']})")
    if before.get("teaching_fingerprint") != inputs.get("teaching_fingerprint"):
        differences.append("the --teacher or its --photographs have other content")
    if options.init and not _is_same_start(options.init, before):
        differences.append(f"--init has other content (it was {before['init']})")
    _refuse(options.out, differences)
    if has_other_data:
        logger.warning(
            "The run began with an earlier version, so its data cannot be checked to be the same, and meshes that "
            "were misread then look different now. It had %d objects, and has %d.",
            before["objects"],
            inputs["objects"],
        )
    return inputs | {key: before.get(key) for key in ("init", "init_fingerprint", "recipe_name")}


def model_fingerprint(source: str) -> list[str]:
    return sorted(find_model(source).checksums.values())


def _is_same_start(init: str, before: dict[str, Any]) -> bool:
    """A plain zoo name may have got newer weights since. The state holds all that the run needs."""
    weights = ZOO.get(before["init"])
    is_same_name = weights is not None and init in (weights.name, weights.plain_name)
    return is_same_name or model_fingerprint(init) == before["init_fingerprint"]


def _names(sources: list[str]) -> list[str]:
    return [Path(source).name for source in sources]


def _refuse(folder: Path, differences: list[str]) -> None:
    if differences:
        raise CapsIEError(
            f"{folder} holds another run: {'; '.join(differences)}. Repeat its settings to resume it, or choose "
            "another --out (and continue from its model with --init)."
        )
