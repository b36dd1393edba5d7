"""What a pack in the making holds so far. It lives on disk, so it survives a kill and takes no memory."""

import json
import os
import sqlite3
import time
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from capsie_hub.errors import CapsIEError
from capsie_train.data.pack.encoding import Encoded
from capsie_train.data.pack.packed import IMAGES

COMMIT_SECONDS = 2.0
SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS state (settings TEXT, image_bytes INTEGER);
CREATE TABLE IF NOT EXISTS files (
    name BLOB PRIMARY KEY, stamp TEXT, present INTEGER, problem BLOB, content BLOB,
    start INTEGER, length INTEGER, side INTEGER, encoding INTEGER, reshaped INTEGER, checksum INTEGER
) WITHOUT ROWID;
UPDATE files SET present = 0;
COMMIT;
"""

Prepared = Encoded | bytes | CapsIEError  # an image, another file, or why the file is of no use


class Journal:
    def __init__(self, folder: Path, settings: Mapping[str, object], *, restart: bool) -> None:
        self._database = sqlite3.connect(folder / "journal.sqlite", timeout=0)
        self._database.row_factory = sqlite3.Row
        try:
            self._database.executescript(SCHEMA)
            self.image_bytes = self._resume(folder, json.dumps(settings), restart)
        except BaseException:
            self._database.close()
            raise
        self._images = (folder / IMAGES).open("ab")
        self._images.truncate(self.image_bytes)  # whatever was written after the last commit
        self.commit()

    def _resume(self, folder: Path, settings: str, restart: bool) -> int:
        before, length = self._database.execute("SELECT * FROM state").fetchone() or (settings, 0)
        if before != settings and length and not restart:
            raise CapsIEError(
                f"{folder.parent} holds an unfinished pack with other settings: {before}. "
                "Repeat those, or start again with --overwrite."
            )
        images = folder / IMAGES
        if before != settings or length > (images.stat().st_size if images.exists() else 0):
            self._database.execute("DELETE FROM files")
            length = 0
        self._database.execute("DELETE FROM state")
        self._database.execute("INSERT INTO state VALUES (?, ?)", (settings, length))
        return int(length)

    def keep(self, name: str, stamp: str) -> bool:
        """Whether an earlier run stored this file as it is now."""
        query = "UPDATE files SET present = 1 WHERE name = ? AND stamp = ? AND problem IS NULL"
        return self._database.execute(query, (os.fsencode(name), stamp)).rowcount > 0

    def add(self, name: str, stamp: str, prepared: Prepared) -> None:
        row: dict[str, object] = {"name": os.fsencode(name), "stamp": stamp, "present": 1}
        if isinstance(prepared, Encoded):
            image, row["encoding"], row["side"], row["reshaped"] = prepared
            row |= {"start": self.image_bytes, "length": len(image), "checksum": zlib.crc32(image)}
            self.image_bytes += self._images.write(image)
        elif isinstance(prepared, bytes):
            row["content"] = prepared
        else:
            row["problem"] = os.fsencode(str(prepared))
        self._database.execute(f"REPLACE INTO files ({', '.join(row)}) VALUES (:{', :'.join(row)})", row)
        if time.monotonic() - self._committed > COMMIT_SECONDS:
            self.commit()

    def commit(self) -> None:
        self._images.flush()
        os.fsync(self._images.fileno())
        self._database.execute("UPDATE state SET image_bytes = ?", (self.image_bytes,))
        self._database.commit()
        self._committed = time.monotonic()

    def get(self, name: str, root: Path) -> sqlite3.Row:
        """Raises what is wrong with the file, if anything."""
        row = self._database.execute("SELECT * FROM files WHERE name = ? AND present", (os.fsencode(name),)).fetchone()
        if row is None:
            raise CapsIEError(f"{root / name} is missing.")
        if row["problem"]:
            raise CapsIEError(os.fsdecode(row["problem"]))
        return row

    def names(self) -> Iterator[str]:
        return (os.fsdecode(name) for (name,) in self._database.execute("SELECT name FROM files WHERE present"))

    def close(self) -> None:
        self._database.close()
        self._images.close()
