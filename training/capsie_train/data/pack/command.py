"""`capsie-train pack`: many small files become three that workers and ranks share."""

import logging
import os
import posixpath
import shutil
import sqlite3
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Literal, NamedTuple

from tqdm import tqdm

from capsie_hub.errors import CapsIEError
from capsie_hub.images.folders import SUFFIXES
from capsie_hub.store.files import locked, refuse_existing
from capsie_hub.store.spreadsheet import locate, refuse_large_description
from capsie_hub.viewpoints.table import TABLE_NAME, TABLE_NAMES
from capsie_train.data.pack.archive import archive_files, is_archive
from capsie_train.data.pack.encoding import encode
from capsie_train.data.pack.journal import Journal, Prepared
from capsie_train.data.pack.pack_index import plan_files, plan_table, write_index
from capsie_train.data.pack.packed import FORMAT_VERSION, IMAGES, INDEX, MANIFEST, UNFINISHED, find_pack
from capsie_train.data.readers import layout, listed_photographs
from capsie_train.data.readers.folder import has_layout, object_folders
from capsie_train.data.readers.photographs import Table
from capsie_train.data.views.splits import SPLIT_FILES

MAX_SIZE = 4096
WAITING_FILES = 256
WAITING_BYTES = 64 << 20

logger = logging.getLogger(__name__)


class SourceFile(NamedTuple):
    name: str
    size: int
    stamp: str  # differs when the content does
    read: Callable[[], bytes]


Waiting = tuple[SourceFile, Future[Prepared]]


def pack(
    source: Path,
    /,
    *,
    out: Path,
    size: int | None = None,
    resize: Literal["pad", "stretch"] = "pad",
    skip_broken: bool = False,
    overwrite: bool = False,
) -> None:
    """Turn a data set into a few large files with random access. After a kill, repeat the command to resume.

    Args:
        source: A folder in 3DIEBench's layout, a views.csv or workbook or its folder, a tar of either, or ETH-80.
        out: The folder to write.
        size: Resize to this many pixels a side, and store raw pixels up to 96, or else JPEG at quality 95.
            By default the files are kept byte for byte.
        resize: How --size makes an image square.
        skip_broken: Leave out views whose image or latent is missing or broken.
        overwrite: Replace a pack that is already in the folder.
    """
    if size is not None and not 1 <= size <= MAX_SIZE:
        raise CapsIEError(f"--size is {size}. Give 1 to {MAX_SIZE} pixels, or leave it out.")
    if size is None and resize != "pad":
        logger.warning("--resize has no effect: without --size the images stay as they are.")
    root, table, files = _open_source(source)
    settings = {"format_version": FORMAT_VERSION, "size": size, "resize": resize}
    with locked(out / "pack", out):  # the journal's own lock does not cover the checks before it, or the removal
        work = _work_folder(out, overwrite)
        try:
            with closing(Journal(work, settings, restart=overwrite)) as journal:
                new = (file for file in files if not journal.keep(file.name, file.stamp))
                for file, prepared in _ahead(partial(_prepare, root=root, size=size, resize=resize), new):
                    journal.add(file.name, file.stamp, prepared.result())
                journal.commit()
                plan = plan_table(table) if table else plan_files(journal, source)
                objects, views = write_index(
                    journal, plan, root, work, size=size, resize=resize, skip_broken=skip_broken
                )
                # The manifest goes first and comes last, so that a mixture of two packs is never taken for one.
                (out / MANIFEST).unlink(missing_ok=True)
                for name in (INDEX, IMAGES, MANIFEST):
                    (work / name).replace(out / name)
        except sqlite3.Error as error:
            raise CapsIEError(
                f"The journal in {work} cannot be used ({error}). Check that the disk has room and that no other pack "
                "is writing there, and repeat the command; to start again, delete that folder."
            ) from None
        shutil.rmtree(work)
    print(f"Packed {views:,} views of {objects:,} objects into {out} ({journal.image_bytes / 1e6:,.1f} MB).")


def _open_source(source: Path) -> tuple[Path, Table | None, Iterator[SourceFile]]:
    """What the files' names are relative to, the table if it can be read beforehand, and the files."""
    if not source.exists():
        raise FileNotFoundError(f"There is nothing at {source}. Check the path.")
    if is_archive(source):
        return source, None, _archived(source)
    if find_pack(source):
        raise CapsIEError(f"{source} is a pack already. To change its size, pack its source again.")
    if table := listed_photographs(source):
        names = tqdm([file for files in table.files for file in files], desc="Packing", unit=" images")
        return table.folder, table, _on_disk(table.folder, names)
    if has_layout(source):
        return source, None, _on_disk(source, chain(layout.split_files_in(source), _view_files(source)))
    raise CapsIEError(
        f"{source} is not a folder of CLASS/OBJECT/image_0.jpg, a {TABLE_NAME} or its folder, or a tar archive. "
        "Unpack a zip first; turn meshes into images with `capsie-train render`."
    )


def _archived(source: Path) -> Iterator[SourceFile]:
    def wanted(name: str) -> bool:
        return _is_description(name) or posixpath.splitext(name)[1].lower() in SUFFIXES

    for name, content in archive_files(source, wanted):
        yield SourceFile(name, len(content), f"{len(content)} {zlib.crc32(content)}", partial(bytes, content))


def _view_files(root: Path) -> Iterator[str]:
    for folder in tqdm(object_folders(root), desc="Packing", unit=" objects"):
        names = sorted(path.name for path in (root / folder).iterdir())
        yield from (f"{folder}/{name}" for name in names if layout.view_number(name) is not None)


def _on_disk(root: Path, names: Iterable[str]) -> Iterator[SourceFile]:
    for name in names:
        if (path := locate(root, name)).is_file():
            status = path.stat()
            yield SourceFile(name, status.st_size, f"{status.st_size} {status.st_mtime_ns}", path.read_bytes)


def _is_description(name: str) -> bool:
    file = posixpath.basename(name).lower()
    return file in (*TABLE_NAMES, *SPLIT_FILES) or (file.endswith(".npy") and layout.view_number(file) is not None)


def _prepare(file: SourceFile, *, root: Path, size: int | None, resize: Literal["pad", "stretch"]) -> Prepared:
    shown = f"{root}/{file.name}"
    try:
        if not _is_description(file.name):
            return encode(file.read(), shown, size, resize)
        refuse_large_description(shown, file.size)
        return file.read()
    except CapsIEError as error:
        return CapsIEError(str(error))  # without the traceback, which holds the file's bytes
    except OSError as error:
        return CapsIEError(f"{shown} cannot be read: {error.strerror}.")


def _ahead(prepare: Callable[[SourceFile], Prepared], files: Iterable[SourceFile]) -> Iterator[Waiting]:
    """Threads read and decode a bounded number of files ahead. They come out in the source's order."""
    waiting: deque[Waiting] = deque()
    waiting_bytes = 0
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as threads:
        for file in files:
            waiting.append((file, threads.submit(prepare, file)))
            waiting_bytes += file.size
            while len(waiting) > WAITING_FILES or waiting_bytes > WAITING_BYTES:
                waiting_bytes -= waiting[0][0].size
                yield waiting.popleft()
        yield from waiting


def _work_folder(out: Path, overwrite: bool) -> Path:
    work = out / UNFINISHED
    if (work / MANIFEST).exists() and not (work / IMAGES).exists():  # killed just before the last move
        (out / IMAGES).rename(work / IMAGES)
    if not overwrite:
        for name in (MANIFEST,) if work.exists() else (MANIFEST, INDEX, IMAGES):
            refuse_existing(out / name)
    work.mkdir(parents=True, exist_ok=True)
    return work
