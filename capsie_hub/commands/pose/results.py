"""The JSON or CSV file of `capsie pose`, which grows frame by frame, and the journal from which a run resumes."""

import csv
import io
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from capsie_hub.commands.bulk import cell_text
from capsie_hub.commands.pose.footage import Frame, shortened
from capsie_hub.pose.cameras.exif import GUESSED_LENS
from capsie_hub.store.files import explained_write, refuse_other_kind, sha256

FORMAT_VERSION = 1
SCALARS = ("image", "frame", "time", "mesh", "instance", "found", "confidence", "unit", "intrinsics_from")
VECTORS = {"translation": "x y z", "rotation": "qx qy qz qw", "box": "left top right bottom"}
CSV_HEADER = ",".join([*SCALARS, *" ".join(VECTORS.values()).split()])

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


class Results(ExitStack):
    """Nothing is written before the first frame is done, so that a mistake leaves no file in the next try's way.

    The journal's first line identifies the settings, and each further one has a frame's records and the checksums of
    its files. `out` is written afresh from it on resuming, and it is deleted at the end.
    """

    def __init__(
        self, out: Path | None, journal: Path | None, mesh: str, settings: str, frames: list[Frame], others: list[Any]
    ) -> None:
        super().__init__()
        self._out = out
        self._journal = journal
        self._mesh = mesh
        self._header = {"format": "capsie-pose-progress", "format_version": 1, "settings": settings}
        self._others = [str(path) for path in others if path]  # the run's other outputs, which it may replace
        self._counts: Counter[Any] = Counter()
        self._checksum = lru_cache(8)(sha256)  # a video is read once for all of its frames
        self._files: dict[str, IO[bytes]] = {}
        self._has_records = False
        self._journal_length = 0
        self.resumed = self._finished_count(frames)

    def was_writing(self, output: Path | None) -> bool:
        """Whether the run that is resumed wrote there."""
        return bool(self.resumed) and str(output) in next(self._entries())[0]["outputs"]

    def remarks(self) -> Iterator[str]:
        counts = self._counts
        if counts[False] and counts[False] + counts[True] > 1:
            yield f"Not found in {counts[False]} of {counts[False] + counts[True]} results."
        for origin, how in {"exif": "read from EXIF", "guess": f"guessed ({GUESSED_LENS} mm on 35 mm film)"}.items():
            if counts[origin]:
                fix = "For a true one, give --intrinsics or --camera."
                yield f"The focal length was {how}, so the distance is approximate. {fix}"

    def earlier(self) -> Iterator[list[Record]]:
        """The records of each frame that an interrupted run finished."""
        for _, (entry, _) in zip(range(-1, self.resumed), self._entries(), strict=False):
            if "records" in entry:
                yield entry["records"]

    def add(self, frame: Frame, records: list[Record]) -> None:
        self._open()
        if self._journal:
            self._write("journal", json.dumps({"files": self._sources(frame), "records": records}) + "\n")
        self._append(records)

    def finish(self) -> None:
        self._open()
        self._append([], complete=True)
        self.close()
        if self._journal:
            self._journal.unlink()

    def _sources(self, frame: Frame) -> list[list[str]]:
        return [[str(path), self._checksum(path)] for path in (frame.file, frame.mask, frame.depth) if path]

    def _entries(self) -> Iterator[tuple[Any, int]]:
        """Each whole line with its length. A kill may have cut the last one."""
        if self._journal and self._journal.exists():
            with self._journal.open("rb") as file:
                for line in file:
                    try:
                        entry = json.loads(line[: line.index(b"\n")])
                    except ValueError:
                        return
                    yield entry, len(line)

    def _finished_count(self, frames: list[Frame]) -> int:
        """0 unless the journal is of these settings and files. `frames` are the pictures, or a video's first frame."""
        entries = self._entries()
        header, length = next(entries, (None, 0))
        if not isinstance(header, dict) or not header.items() >= self._header.items():
            return 0
        count = 0
        for count, (entry, size) in enumerate(entries, 1):
            if frames[0].decoded:
                paths = [Path(name) for name, _ in entry["files"]]
                frame = frames[0]._replace(depth=frames[0].depth and paths[-1])
            elif count <= len(frames):
                frame = frames[count - 1]
            else:
                return 0
            if (frame.depth and not frame.depth.exists()) or entry["files"] != self._sources(frame):
                return 0
            length += size
        self._journal_length = length if count else 0
        return count

    def _open(self) -> None:
        if self._files or not self._journal:
            return
        self.enter_context(explained_write(self._out or self._journal, self._journal))  # closing a file writes too
        self._files["journal"] = self.enter_context(self._journal.open("ab"))
        self._files["journal"].truncate(self._journal_length)
        if not self.resumed:
            self._write("journal", json.dumps(self._header | {"outputs": self._others}) + "\n")
        if self._out:
            self._files["out"] = self.enter_context(self._out.open("wb"))
            fields = {"format": "capsie-poses", "format_version": FORMAT_VERSION, "mesh": self._mesh}
            start = f'{json.dumps(fields)[:-1]}, "poses": [' if self._is_json else f"{CSV_HEADER}\r\n"
            self._write("out", start)
            for records in self.earlier():
                self._append(records)

    @property
    def _is_json(self) -> bool:
        return self._out is not None and self._out.suffix.lower() == ".json"

    def _append(self, records: list[Record], *, complete: bool = False) -> None:
        self._counts.update(record.get(name) for record in records for name in ("found", "intrinsics_from"))
        if self._out is None:
            return
        if not self._is_json:
            csv.writer(text := io.StringIO()).writerows(map(_csv_row, records))
            self._write("out", text.getvalue())
            return
        lines = "".join(f",\n{json.dumps(record)}" for record in records)
        end = f'\n], "complete": {json.dumps(complete):5}}}\n'  # the file is whole JSON after every frame
        self._write("out", (lines if self._has_records else lines[1:]) + end)
        self._files["out"].seek(-len(end), io.SEEK_CUR)
        self._has_records = True

    def _write(self, role: str, text: str) -> None:
        self._files[role].write(text.encode())
        self._files[role].flush()


def _csv_row(record: Record) -> list[object]:
    scalars = [record.get(name) for name in SCALARS]
    cells = [cell_text(value) if isinstance(value, str) else value for value in scalars]
    cells[SCALARS.index("found")] = int(record["found"])
    for name, columns in VECTORS.items():
        cells += record.get(name, [None] * len(columns.split()))
    return cells
