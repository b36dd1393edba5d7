"""From a run's saved state to model folders."""

from pathlib import Path
from typing import Any, Literal

from capsie_hub import CapsIE, CapsIEError, ModelConfig
from capsie_train.evaluation.sets.trained_objects import write_trained_objects
from capsie_train.run.state import STORED_MODELS, read_state


def models_in(state: dict[str, Any]) -> list[CapsIE]:
    models = []
    for index, settings in enumerate(state["models"]):
        model = CapsIE(ModelConfig.from_dict(settings))
        prefix = f"{STORED_MODELS}{index}."
        model.load_state_dict({k.removeprefix(prefix): v for k, v in state["method"].items() if k.startswith(prefix)})
        models.append(model.eval())
    return models


def export(
    run: Path,
    folder: Path,
    /,
    *,
    capsules: int | None = None,
    dtype: Literal["float32", "float16", "int8"] = "float32",
    overwrite: bool = False,
) -> None:
    """Turn the saved state of a run, finished or not, into a model folder.

    Args:
        run: The run's folder, or its state file.
        folder: Where to write the model.
        capsules: The number of capsules of the model to export, if the run trains several. By default the first.
        dtype: The number format in which the weight matrices are stored.
        overwrite: Replace a model that is already there.
    """
    state = read_state(run)
    models = models_in(state)
    chosen = [model for model in models if capsules in (None, model.config.capsules)]
    if not chosen:
        counts = [model.config.capsules for model in models]
        raise CapsIEError(f"{run} has no model with {capsules} capsules. Choose from {counts}.")
    saved = chosen[0].save_pretrained(folder, overwrite=overwrite, dtype=dtype)
    write_trained_objects(saved, state["inputs"].get("trained_objects", []))
    print(f"Wrote {folder} from step {state['step']:,} of {state['steps']:,}.")
