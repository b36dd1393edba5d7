"""Resuming a run that began under an earlier way of reading meshes.

Its fingerprint hashes the meshes as they were read then, and cannot be computed again. What is left to go by is the
sources' names, the number of objects, and the times at which the files were written.
"""

import warnings
from pathlib import Path
from typing import Any

from capsie_hub import CapsIEError
from capsie_train.data.views.splits import MESH_READING, reading_of
from capsie_train.run.state import STATE_NAME


def explains_difference(before: dict[str, Any], now: dict[str, Any]) -> bool:
    """Whether the data's fingerprint differs between two records of a run's inputs, and the reading may be why."""
    reading = before.get("mesh_reading", 1)
    if before["data_fingerprint"] == now["data_fingerprint"] or reading >= MESH_READING:
        return False
    return any(reading < reading_of(file.name) for file in _files(now["data"]))


def signs_of_change(folder: Path, before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """More objects are no sign in themselves, since more files can now be read. Nor is the loss of a misread one."""
    names_before, names_now = ([Path(source).name for source in inputs["data"]] for inputs in (before, now))
    files = _files(now["data"])
    lost = before["objects"] - now["objects"]
    if (lost > 0 and lost > sum(map(_may_be_newly_refused, files))) or (lost < 0 and names_now != names_before):
        return [f"--data has {now['objects']:,} objects, and had {before['objects']:,} (it was {before['data']})"]
    state = folder / STATE_NAME
    newer = [file for file in files if file.stat().st_mtime_ns > state.stat().st_mtime_ns]
    if 0 < len(newer) < len(files):  # if all are newer, the data was copied
        return [f"--data has other content: {newer[0]} is newer than {state} (touch that if no mesh has changed)"]
    return []


def note(before: dict[str, Any], now: dict[str, Any]) -> str:
    objects = f" There are now {now['objects']:,} objects, not {before['objects']:,}."
    return (
        "This run began with an earlier version, which misread some meshes. "
        "Their pictures may differ from here on, and the meshes could not be checked to be the same files."
        f"{objects if now['objects'] != before['objects'] else ''}"
    )


def _may_be_newly_refused(file: Path) -> bool:
    from capsie_hub.mesh import load_mesh
    from capsie_hub.mesh.formats.table import READERS

    if file.suffix.lower() not in READERS or reading_of(file.name) < MESH_READING:
        return False
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            load_mesh(file, texture_size=1)
    except CapsIEError:
        return True
    return False


def _files(data: list[str]) -> list[Path]:
    from capsie_train.render.meshes.sources import geometry_files  # numba is slow to import

    return [file for source in data for file in geometry_files(Path(source).expanduser()) if file.is_file()]
