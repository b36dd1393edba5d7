"""Claiming the folder of a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from capsie_hub.store.files import locked
from capsie_train.run.logs import CURVES_NAME, LOG_NAME
from capsie_train.run.state import STATE_NAME

RECIPE_NAME = "recipe.json"
SCORES_NAME = "scores.json"
LOCK_NAME = ".capsie-run"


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
