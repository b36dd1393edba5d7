"""comparison.json: the settings of a comparison, and the scores of each of its runs."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from capsie_hub import CapsIEError
from capsie_hub.errors import refuse_newer_format

Comparison = dict[str, Any]

FORMAT = "capsie-comparison"
FORMAT_VERSION = 2
JSON_NAME = "comparison.json"
TABLE_NAME = "comparison.md"
PLOT_NAME = "comparison.png"
CURVES_NAME = "curves.png"


def resume(out: Path, training: dict[str, Any], evaluation: dict[str, Any], files: Iterable[str]) -> Comparison:
    """The comparison that `out` holds, or a new one, which is to write these `files`.

    Runs that were scored in another way are left out.
    """
    path = out / JSON_NAME
    empty: Comparison = {"training": training, "evaluation": evaluation, "recipes": {}, "failed": {}, "files": []}
    stored = read_comparison(path) if path.exists() else empty
    for name in files:
        if name not in stored["files"] and (out / name).exists():
            raise FileExistsError(f"{out / name} exists, and no comparison there wrote it. Choose another --out.")
    began = stored["training"] if stored["recipes"] else training
    if changed := [name for name, value in training.items() if began.get(name) != value]:
        before = ", ".join(f"--{name.replace('_', '-')} was {began.get(name)}" for name in changed)
        raise CapsIEError(f"{out} holds another comparison: {before}. Repeat its settings, or choose another --out.")
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "training": training,
        "evaluation": evaluation,
        "recipes": stored["recipes"] if stored["evaluation"] == evaluation else {},
        "failed": stored["failed"],
        "data_fingerprint": stored.get("data_fingerprint") if stored["recipes"] else None,
        "files": sorted({*stored["files"], *files}),
    }


def check_data(comparison: Comparison, fingerprint: str, out: Path) -> None:
    """Rows that were trained or scored on different pictures must not share a table."""
    if comparison["data_fingerprint"] not in (None, fingerprint):
        raise CapsIEError(
            f"The pictures in --data have changed since the runs in {out} were scored, so new rows could not be "
            "compared with them. Restore the data, or choose another --out."
        )
    comparison["data_fingerprint"] = fingerprint


def read_comparison(path: Path) -> Comparison:
    """In the present version's form. "recipes" holds the runs, by the names of their folders."""
    try:
        stored = json.loads(path.read_bytes())
        version = int(stored["format_version"]) if stored["format"] == FORMAT else None
    except (ValueError, TypeError, KeyError):
        version = None
    refuse_newer_format(path, version or 0, FORMAT_VERSION)
    parts: dict[str, type] = dict.fromkeys(("training", "evaluation", "recipes"), dict)
    parts |= {} if version == 1 else {"failed": dict, "files": list}
    if version is None or not all(isinstance(stored.get(part), kind) for part, kind in parts.items()):
        raise CapsIEError(f"{path} is damaged, or is no comparison. Move it away, or choose another --out.")
    return _from_version_1(stored) if version == 1 else stored


def _from_version_1(stored: Comparison) -> Comparison:
    """Each recipe was one run, with no curves. The first release had no --up."""
    added = {"tasks": stored["evaluation"].get("tasks", []), "curves": {}}
    return stored | {
        "training": {"up": "y", "frozen": [], "settings": []} | stored["training"],
        "recipes": {name: {"row": name, **added, **run} for name, run in stored["recipes"].items()},
        "failed": stored.get("failed", {}),
        "files": [TABLE_NAME, PLOT_NAME],
    }
