"""A run's saved state: tensors and plain types only, so that it loads without running code."""

import pickle
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from capsie_hub.errors import CapsIEError, refuse_newer_format
from capsie_hub.store.files import atomic_path
from capsie_hub.store.zoo import stored_name
from capsie_train.recipe import MODEL_NAMES

STATE_NAME = "state.pt"
FORMAT = "capsie-run"
FORMAT_VERSION = 1
STORED_MODELS = "heads."  # in the stored weights, the prefix of `Method.models`


def write_state(folder: Path, state: Mapping[str, Any]) -> None:
    """Replace the saved state, unless the new one is not finite or cannot be written whole."""
    if not all(tensor.isfinite().all() for tensor in _tensors(state)):
        raise diverged(state["step"])
    try:
        with atomic_path(folder / STATE_NAME) as partial, partial.open("wb") as file:
            torch.save({"format": FORMAT, "format_version": FORMAT_VERSION, **state}, file)
    except (OSError, RuntimeError) as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise OSError(
            f"Could not save the run in {folder} ({cause}). Any earlier state is intact: "
            "free some space and run the same command again."
        ) from None


def read_state(path: Path) -> dict[str, Any]:
    """The state in a run's folder, or in the file itself."""
    path = path / STATE_NAME if path.is_dir() else path
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist. Pass the --out folder of a run that has saved its state.")
    try:
        state = torch.load(path, map_location="cpu", weights_only=True) if zipfile.is_zipfile(path) else None
    except (RuntimeError, pickle.UnpicklingError):
        state = None
    if not isinstance(state, dict) or state.get("format") != FORMAT:
        raise CapsIEError(f"{path} is truncated, or is not the state of a run. Restore it from a copy.")
    refuse_newer_format(path, state["format_version"], FORMAT_VERSION)
    for part, keys in (("recipe", MODEL_NAMES), ("inputs", ["init"])):
        for key in filter(state.get(part, {}).get, keys):
            state[part][key] = stored_name(state[part][key])
    return state


def diverged(step: int) -> CapsIEError:
    return CapsIEError(
        f"The loss or the weights were no longer finite by step {step}, and the last good state is kept. "
        "Resume with --precision full, or start a run with a lower --learning-rate in another --out."
    )


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping):
        for item in value.values():
            yield from _tensors(item)
