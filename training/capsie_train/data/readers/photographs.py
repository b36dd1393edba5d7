"""Photographs that a table lists."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from capsie_hub.errors import CapsIEError
from capsie_hub.images import Resize
from capsie_hub.store.spreadsheet import locate
from capsie_train.data.readers.table import Table, table_folder
from capsie_train.data.stored import StoredViews, decode, read_file
from capsie_train.data.views.file_digests import digest_of_files
from capsie_train.data.views.fingerprints import fingerprint_of
from capsie_train.data.views.view_set import Views

HASHED_BYTES = 1 << 15  # from each end of a photograph


class Photographs(StoredViews):
    def __init__(self, table: Table, path: Path, image_size: int, resize: Resize) -> None:
        self._table = table
        self._folder = table_folder(path).absolute()
        super().__init__(table.catalogue, [len(files) for files in table.files], image_size, resize)
        paths = [locate(self._folder, file) for files in table.files for file in files]
        if absent := [photograph for photograph in paths if not photograph.is_file()]:
            raise CapsIEError(
                f"{absent[0]} is missing ({len(absent):,} of the {len(paths):,} files in {path} are). "
                "Give each path from the table's folder, in the file's own case, or remove its row."
            )
        content = hashlib.sha256(np.concatenate(self._table.rotations).tobytes())
        for photograph in paths:
            content.update(ends_of(photograph))
        sampled = fingerprint_of(
            vars(self._table.catalogue), self.view_counts.tolist(), content.hexdigest(), image_size, resize
        )
        self.fingerprint = fingerprint_of(sampled, digest_of_files(paths))

    def read(self, index: int, views: Sequence[int] | None = None) -> Views:
        files = self._table.files[index]
        chosen = list(range(len(files)) if views is None else views)
        paths = [locate(self._folder, files[view]) for view in chosen]
        images = [decode(read_file(path), str(path), self.image_size, self.resize) for path in paths]
        return Views(np.stack(images), self._table.rotations[index][chosen])


def ends_of(path: Path) -> bytes:
    with path.open("rb") as file:
        start = file.read(HASHED_BYTES)
        size = file.seek(0, os.SEEK_END)
        file.seek(max(len(start), size - HASHED_BYTES))
        return size.to_bytes(8, "little") + start + file.read()
