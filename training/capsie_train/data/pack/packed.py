"""Reading a pack: pack.json lists the objects, views.bin their views, and images.bin holds the pixels."""

import json
import logging
import os
import time
import weakref
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from capsie_hub.errors import CapsIEError, refuse_newer_format
from capsie_hub.images import Resize
from capsie_train.data.pack.encoding import decode_stored
from capsie_train.data.stored import Catalogue, StoredViews
from capsie_train.data.views.fingerprints import fingerprint_of
from capsie_train.data.views.view_set import Views

FORMAT_VERSION = 1
MANIFEST = "pack.json"
INDEX = "views.bin"
IMAGES = "images.bin"
UNFINISHED = ".unfinished"
REPLACING_SECONDS = 2.0  # the longest that a reader waits while a new pack's files are moved in

# A row of views.bin. An object's views are consecutive, and the objects are in the manifest's order.
ROW = np.dtype(
    [
        ("offset", "<u8"),
        ("length", "<u4"),
        ("side", "<u4"),
        ("encoding", "u1"),
        ("rotation", "<f4", 4),
        ("latent", "<f4", 10),  # NaN where there is none
        ("checksum", "<u4"),  # CRC-32 of the image's bytes, then of the fields above
    ]
)

logger = logging.getLogger(__name__)


def row_checksum(row: np.void, image_checksum: int) -> int:
    return zlib.crc32(row.tobytes()[:-4], image_checksum)


def find_pack(source: Path) -> Path | None:
    folder = source.parent if source.name == MANIFEST else source
    # The work folder goes only once the manifest is in place, so a pack that is being replaced shows one of them.
    return folder if (folder / UNFINISHED).is_dir() or (folder / MANIFEST).is_file() else None


class PackedViews(StoredViews):
    def __init__(self, folder: Path, image_size: int, resize: Resize) -> None:
        self._folder = folder
        deadline = time.monotonic() + REPLACING_SECONDS
        while not self._opened_whole(image_size, resize):
            if time.monotonic() > deadline or not any((at / MANIFEST).exists() for at in (folder / UNFINISHED, folder)):
                raise CapsIEError(
                    f"{folder} is an unfinished pack. Repeat the `capsie-train pack` command to finish it."
                )
            time.sleep(0.01)

    def _opened_whole(self, image_size: int, resize: Resize) -> bool:
        """A new pack first removes the manifest, so one that outlasts the opening belongs to the opened files."""
        path = self._folder / MANIFEST
        if not (before := _identity(path)):
            return False
        try:
            self._open(json.loads(path.read_text(encoding="utf-8")), image_size, resize)
        except (CapsIEError, FileNotFoundError):
            if _identity(path) == before:
                raise
        except (ValueError, LookupError, TypeError, OverflowError) as error:
            raise CapsIEError(f"{path} is damaged ({error!r}). Copy or pack it again.") from None
        return _identity(path) == before

    def _open(self, manifest: dict[str, Any], image_size: int, resize: Resize) -> None:
        folder = self._folder
        refuse_newer_format(folder, manifest["format_version"], FORMAT_VERSION)
        super().__init__(Catalogue(**manifest["objects"]), manifest["view_counts"], image_size, resize)
        if not len(self.names) == len(self.labels) == len(self.validation) == len(self.view_counts):
            raise ValueError("its lists differ in length")
        if manifest["resize"] not in (None, resize):
            raise CapsIEError(
                f"{folder} was packed with --resize {manifest['resize']}, and this model needs {resize}. "
                f"Pack the source again with --resize {resize}."
            )
        if manifest["size"] and manifest["size"] < image_size:
            logger.warning(f"{folder} holds images of {manifest['size']} px, which are enlarged to {image_size} px.")
        self._starts = np.cumsum(self.view_counts) - self.view_counts
        self._latent_length = int(manifest["latent_length"])
        self._index = _SharedFile(folder / INDEX, int(self.view_counts.sum()) * ROW.itemsize)
        self._images = _SharedFile(folder / IMAGES, manifest["image_bytes"])
        self.fingerprint = fingerprint_of(
            manifest["objects"], manifest["view_counts"], manifest["content"], image_size, resize
        )

    def read(self, index: int, views: Sequence[int] | None = None) -> Views:
        start = int(self._starts[index])
        count = int(self.view_counts[index])
        chosen = list(range(count) if views is None else views)
        rows = np.frombuffer(self._index.read(start * ROW.itemsize, count * ROW.itemsize), ROW)[chosen]
        images = np.empty((len(rows), self.image_size, self.image_size, 3), np.uint8)
        for position, (view, row) in enumerate(zip(chosen, rows, strict=True)):
            offset, length, side, encoding, _, _, checksum = row.item()
            name = f"View {view} of {self.names[index]} in {self._folder}"
            content = self._images.read(offset, length)
            if row_checksum(row, zlib.crc32(content)) != checksum:
                raise CapsIEError(f"{name} is damaged: its checksum differs. Copy or pack it again.")
            images[position] = decode_stored(content, encoding, side, name, self.image_size, self.resize)
        latents = rows["latent"][:, : self._latent_length].copy()
        return Views(images, rows["rotation"].copy(), latents if latents.size and not np.isnan(latents).any() else None)


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns


class _SharedFile:
    """Reads at any offset, from any thread or forked worker. Only the system's page cache holds the bytes."""

    def __init__(self, path: Path, size: int) -> None:
        if not path.is_file() or path.stat().st_size != size:
            raise CapsIEError(f"{path} is missing, or is not of {size:,} bytes. Copy or pack it again.")
        self._path = path.absolute()
        self._size = size
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def __reduce__(self) -> tuple[type, tuple[Path, int]]:
        return _SharedFile, (self._path, self._size)

    def read(self, offset: int, length: int) -> bytes:
        if offset + length > self._size:
            return b""  # from a damaged row, which then fails its checksum
        if hasattr(os, "pread"):
            return os.pread(self._descriptor, length, offset)
        with self._path.open("rb") as file:
            file.seek(offset)
            return file.read(length)
