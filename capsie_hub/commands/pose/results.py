"""The JSON or CSV file of `capsie pose`, which grows frame by frame, and the journal from which a run resumes."""

import csv
import io
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

from capsie_hub.commands.bulk import cell_text
from capsie_hub.commands.pose.footage import Frame, listed, shortened
from capsie_hub.pose.cameras.exif import GUESSED_LENS
from capsie_hub.store.files import explained_write, refuse_other_kind, sha256

FORMAT_VERSION = 1
SCALARS = ("image", "frame", "time", "mesh", "instance", "found", "confidence", "unit", "intrinsics_from")
VECTORS = {"translation": "x y z", "rotation": "qx qy qz qw", "box": "left top right bottom"}
CSV_HEADER = [*SCALARS, *" ".join(VECTORS.values()).split()]

Record = dict[str, Any]


def journal_path(output: Path) -> Path:
    return output.resolve().with_name(f".{shortened(output.resolve().name)}.progress")


def refuse_other_format(out: Path) -> None:
    if out.suffix.lower() == ".json":
        refuse_other_kind(out, "poses")
    elif out.exists():
        with out.open("rb") as file:
            if b"intrinsics_from" not in file.readline(1000):
                raise FileExistsError(f"{out} is not a table of poses, so it is not replaced. Write somewhere else.")


class Results:
    """Nothing is written before the first frame is done, so that a mistake leaves no file in the next try's way.

    The journal's first line identifies the settings, and each further one has a frame's records and the checksums of
    its files. `out` is written afresh from it on resuming, and it is deleted at the end.
    """

    def __init__(
        self, out: Path | None, journal: Path | None, mesh: str, settings: str, frames: list[Frame], others: list[Any]
    ) -> None:
        self._out = out
        self._journal = journal
        self._mesh = mesh
        self._header = {"format": "capsie-pose-progress", "format_version": 1, "settings": settings}
        self._others = [str(path) for path in others if path]  # the run's other outputs, which it may replace
        self._checksum = lru_cache(8)(sha256)  # a video is read once for all of its frames
        self._lengths: Counter[Path] = Counter()  # the bytes of each file that stay
        self._counts: Counter[Any] = Counter()
        self.earlier: list[list[Record]] = []  # of each frame that an interrupted run finished
        self.replaceable: list[str] = []  # the other outputs of that run
        if journal and journal.exists():
            self._resume(journal, frames)

    def _resume(self, journal: Path, frames: list[Frame]) -> None:
        """Only if it is of these settings and files. A kill may have cut its last line."""
        entries, length = [], 0
        with journal.open("rb") as file, suppress(ValueError):
            for line in file:
                entries.append(json.loads(line[: line.index(b"\n")]))
                length += len(line)
        header, *done = entries or [None]
        is_same_run = done and isinstance(header, dict) and header.items() >= self._header.items()
        if is_same_run and all(entry["files"] == self._sources(listed(frames, at)) for at, entry in enumerate(done)):
            self.earlier = [entry["records"] for entry in done]
            self.replaceable = header["outputs"]
            self._lengths[journal] = length

    def remarks(self) -> Iterator[str]:
        counts = self._counts
        if counts[False] and counts[False] + counts[True] > 1:
            yield f"Not found in {counts[False]} of {counts[False] + counts[True]} results."
        for origin, how in {"exif": "read from EXIF", "guess": f"guessed ({GUESSED_LENS} mm on 35 mm film)"}.items():
            if counts[origin]:
                fix = "For a true one, give --intrinsics or --camera."
                yield f"The focal length was {how}, so the distance is approximate. {fix}"

    def add(self, frame: Frame, records: list[Record]) -> None:
        if self._journal:
            if not self._lengths[self._journal]:
                self._write(self._journal, json.dumps(self._header | {"outputs": self._others}) + "\n")
            self._write(self._journal, json.dumps({"files": self._sources(frame), "records": records}) + "\n")
        self._append(records)

    def finish(self) -> None:
        self._append([], complete=True)
        if self._journal:
            self._journal.unlink()

    def _sources(self, frame: Frame) -> list[list[str]]:
        return [[str(path), self._checksum(path)] for path in (frame.file, frame.mask, frame.depth) if path]

    def _append(self, records: list[Record], *, complete: bool = False) -> None:
        records = records if self._counts else list(chain(*self.earlier, records))  # which lead the first write
        self._counts.update(record.get(name) for record in records for name in ("found", "intrinsics_from"))
        if self._out is None:
            return
        is_first = not self._lengths[self._out]
        if self._out.suffix.lower() == ".csv":
            csv.writer(text := io.StringIO()).writerows([CSV_HEADER] * is_first + list(map(_csv_row, records)))
            self._write(self._out, text.getvalue())
            return
        fields = {"format": "capsie-poses", "format_version": FORMAT_VERSION, "mesh": self._mesh}
        lines = "".join(f",\n{json.dumps(record)}" for record in records)
        end = f'\n], "complete": {json.dumps(complete):5}}}\n'  # the file is whole JSON after every frame
        self._write(self._out, f'{json.dumps(fields)[:-1]}, "poses": [{lines[1:]}' if is_first else lines, end)

    def _write(self, path: Path, text: str, end: str = "") -> None:
        """Continues a file. The next text is written over `end`."""
        with explained_write(self._out or path, path), path.open("r+b" if self._lengths[path] else "wb") as file:
            file.seek(self._lengths[path])
            self._lengths[path] += file.write((text + end).encode()) - len(end)
            file.truncate()


def _csv_row(record: Record) -> list[Any]:
    scalars = [record.get(name) for name in SCALARS]
    cells = [cell_text(value) if isinstance(value, str) else value for value in scalars]
    cells[SCALARS.index("found")] = int(record["found"])
    for name, columns in VECTORS.items():
        cells += record.get(name, [None] * len(columns.split()))
    return cells
