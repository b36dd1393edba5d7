"""The formats of stored images. A new one costs a file and an entry in READERS."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from capsie_hub.images import Resize
from capsie_hub.viewpoints.table import TABLE_NAME, find_table
from capsie_train.data.pack.packed import MANIFEST, PackedViews, find_pack
from capsie_train.data.readers.bop import BopViews, find_bop
from capsie_train.data.readers.eth80 import find_eth80, read_eth80
from capsie_train.data.readers.folder import FolderViews, find_layout
from capsie_train.data.readers.photographs import Photographs
from capsie_train.data.readers.table import Table, read_table
from capsie_train.data.stored import StoredViews


@dataclass(frozen=True)
class Reader:
    sign: str  # what marks the format, for error messages
    find: Callable[[Path], Path | None]  # from the user's path to the one to open; None if it is not this format
    open: Callable[[Path, int, Resize], StoredViews]
    table: Callable[[Path], Table] | None = None  # with one, the format can be packed and has named gallery views


def _photographs(sign: str, find: Callable[[Path], Path | None], table: Callable[[Path], Table]) -> Reader:
    return Reader(sign, find, lambda path, size, resize: Photographs(table(path), path, size, resize), table)


# The first that finds its format reads it.
READERS = {
    "pack": Reader(MANIFEST, find_pack, PackedViews),
    "table": _photographs(TABLE_NAME, find_table, read_table),
    "3diebench": Reader("CLASS/OBJECT/image_0.jpg as in 3DIEBench", find_layout, FolderViews),
    "eth-80": _photographs("car1/car1-000-000.png as in ETH-80", find_eth80, read_eth80),
    "bop": Reader("SPLIT/SCENE/scene_gt.json as in BOP", find_bop, BopViews),
}


def find_reader(source: Path) -> tuple[Reader, Path] | None:
    """The reader of the stored images at `source`, and the path to give it."""
    return next(((reader, path) for reader in READERS.values() if (path := reader.find(source))), None)
