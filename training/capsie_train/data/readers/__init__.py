"""The formats of stored images."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from capsie_hub.images import Resize
from capsie_hub.viewpoints.table import find_table
from capsie_train.data.pack.packed import PackedViews, find_pack
from capsie_train.data.readers.bop import BopViews
from capsie_train.data.readers.bop_files import scene_folders
from capsie_train.data.readers.eth80 import read_eth80
from capsie_train.data.readers.folder import FolderViews, has_layout
from capsie_train.data.readers.photographs import Photographs, Table, read_table
from capsie_train.data.stored import StoredViews


def find_reader(source: Path) -> Callable[[int, Resize], StoredViews] | None:
    """What opens the stored images at `source` at a given size, if it has any."""
    if folder := find_pack(source):
        return partial(PackedViews, folder)
    if table := listed_photographs(source):
        return partial(Photographs, table)
    if has_layout(source):
        return partial(FolderViews, source)
    return partial(BopViews, source) if scene_folders(source) else None


def listed_photographs(source: str | Path) -> Table | None:
    """From a views.csv, or from ETH-80's file names. A pack in the same folder takes their place."""
    if find_pack(source := Path(source).expanduser()):
        return None
    return read_table(path) if (path := find_table(source)) else read_eth80(source)
