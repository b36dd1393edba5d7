"""The names of the stored objects that a model trained on, kept in its folder so that an evaluation leaves them out."""

import json
from collections.abc import Sequence
from pathlib import Path

from capsie_hub import CapsIEError
from capsie_hub.store.files import write_text
from capsie_hub.store.registry import model_folder

FILE_NAME = "trained-objects.json"


def write_trained_objects(folder: Path, names: Sequence[str]) -> None:
    if names:
        write_text(folder / FILE_NAME, json.dumps(list(names)) + "\n")
    else:
        (folder / FILE_NAME).unlink(missing_ok=True)


def read_trained_objects(model: str | None) -> set[str]:
    """Empty for a model that is no folder, or has no such record."""
    if model is None or not (path := model_folder(Path(model).expanduser()) / FILE_NAME).is_file():
        return set()
    try:
        return set(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise CapsIEError(f"{path} is damaged. Export the model again, or pass --photograph-split.") from None
