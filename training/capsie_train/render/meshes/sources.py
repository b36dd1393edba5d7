"""From what a user names to the readable objects in it, each on its side of the split."""

import hashlib
import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh.formats.table import OTHER_SUFFIXES, READERS
from capsie_train.data.views.splits import held_out
from capsie_train.data.views.view_set import BUILTIN, PROCEDURAL, SHAPES, Up
from capsie_train.render import builtin
from capsie_train.render.meshes import cache
from capsie_train.render.meshes.entry import Loaded, MeshEntry
from capsie_train.render.meshes.mesh_files import SHAPENET, mesh_file
from capsie_train.render.meshes.sweet_home import read_library
from capsie_train.render.workers import Mapper

SEEDS = {BUILTIN: 25, SHAPES: 250}  # objects of each class, of which the last fifth are for validation
LIBRARY_SUFFIX = ".sh3f"
LATER_SUFFIXES = (".3mf", ".dae", ".step", ".stp")  # named last, so that part.stl keeps its name in stored renders
NAMED_FILES = 10  # in a message

logger = logging.getLogger(__name__)


class Collection(NamedTuple):
    entries: list[MeshEntry]  # sorted by name, with `digest` and `is_val` set
    skipped: list[str]  # a message for each unreadable mesh
    problems: list[str]  # and for each that is not drawn wholly as its file says
    other_formats: list[Path]  # 3D files that are not read


def has_meshes(path: Path) -> bool:
    """Files of other 3D formats count too, so that the refusal names them."""
    for file in _files(path):
        if file.name in ("views.csv", "latent_0.npy"):  # saves walking through a data set's millions of images
            return False
        if file.suffix.lower() in (*READERS, LIBRARY_SUFFIX, *OTHER_SUFFIXES):
            return True
    return False


def warn_if_up_is_unused(sources: Sequence[str | Path], up: Up) -> None:
    folders = [Path(source).expanduser() for source in sources if str(source) not in PROCEDURAL]
    files = [file for path in filter(has_meshes, folders) for file in _files(path) if file.suffix.lower() in READERS]
    if not files:
        logger.warning("--up %s has no effect: it applies to mesh files, and the data has none.", up)
    if fixed := [file for file in files if SHAPENET.search(file.absolute().as_posix())]:
        logger.warning(
            f"--up {up} has no effect on files in ShapeNet's layout, such as {fixed[0]}. "
            "If they are not ShapeNet's, rename the folder whose name is eight digits."
        )


def collect(sources: Sequence[str | Path], *, image_size: int, up: Up, mapper: Mapper = map) -> Collection:
    """Find the objects and put them in the cache. Unreadable ones are reported and left out."""
    skipped: list[str] = []
    other_formats: list[Path] = []
    entries = [entry for source in sources for entry in _find(source, up, skipped, other_formats)]
    distinct = _distinctly_named({entry.key: entry for entry in entries}.values())  # a file named twice is one object
    entries = [cache.look_up(entry, image_size) for entry in distinct]
    if missing := [entry for entry in entries if not entry.digest]:
        parsed = mapper(partial(cache.prepare, image_size=image_size), missing)
        entries += tqdm(parsed, "Reading meshes", len(missing), leave=False, disable=None)
    skipped += [f"{entry.origin}: {entry.error}" for entry in entries if entry.error]
    readable = sorted((entry for entry in entries if entry.digest), key=lambda entry: entry.name)
    if not readable:
        reason = f"The first of {len(skipped)} is {skipped[0]}" if skipped else _about_other_formats(other_formats)
        raise CapsIEError(f"No mesh could be read. {reason}")
    for message in skipped:
        logger.warning("Skipped %s", message)
    if other_formats:
        logger.warning("%s", _about_other_formats(other_formats))
    problems = [f"{entry.origin}: {'; '.join(entry.problems)}." for entry in readable if entry.problems]
    return Collection(_split(readable), skipped, problems, other_formats)


def _about_other_formats(files: list[Path]) -> str:
    counts = Counter(file.suffix.lower() for file in files)
    kinds = ", ".join(f"{count} {suffix}" for suffix, count in counts.most_common())
    names = ", ".join(file.name for file in files[:NAMED_FILES]) + (", ..." if len(files) > NAMED_FILES else "")
    return f"Skipped {len(files)} of other 3D formats ({kinds}): {names}. Convert them to one of: {', '.join(READERS)}."


def _find(source: str | Path, up: Up, skipped: list[str], other_formats: list[Path]) -> list[MeshEntry]:
    if str(source) in PROCEDURAL:
        return _procedural(str(source))
    path = Path(source)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Give a mesh file, a folder of them, or the word {BUILTIN}.")
    entries: list[MeshEntry] = []
    before = len(skipped) + len(other_formats)
    for file in _files(path):
        if file.suffix.lower() in READERS:
            entries.append(mesh_file(file, path if path.is_dir() else path.parent, up))
        elif file.suffix.lower() == LIBRARY_SUFFIX:
            try:
                entries += read_library(file)
            except (CapsIEError, OSError) as error:
                skipped.append(f"{file}: {error}")
        elif file.suffix.lower() in OTHER_SUFFIXES:
            other_formats.append(file)
    if not entries and len(skipped) + len(other_formats) == before:
        raise CapsIEError(f"{path} holds no meshes. These are read: {', '.join((*READERS, LIBRARY_SUFFIX))}.")
    return sorted(entries, key=lambda entry: entry.origin.lower().endswith(LATER_SUFFIXES))


def _files(path: Path) -> Iterator[Path]:
    """In sorted order, without hidden files; linked folders are followed, each once."""
    if path.is_file():
        yield path
    visited = set()
    for folder, folders, names in os.walk(path, followlinks=True):
        if (real := Path(folder).resolve()) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield from (Path(folder, name) for name in sorted(names) if not name.startswith("."))


def _procedural(source: str) -> list[MeshEntry]:
    classes = builtin.SHAPES if source == SHAPES else builtin.CLASSES
    code = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(Path(builtin.__file__).parent.glob("*.py"))))
    return [
        MeshEntry(
            label=name,
            identifier=f"{source}-{seed:02}",
            group=f"{name} {seed}",
            origin=f"{source} {name} {seed}",
            key=f"{code.hexdigest()} {name} {seed}",
            is_val=seed >= SEEDS[source] * 4 // 5,
            load=partial(_build, name, seed),
        )
        for name in classes
        for seed in range(SEEDS[source])
    ]


def _build(name: str, seed: int, texture_side: int) -> Loaded:
    return Loaded(builtin.build(name, seed))


def _distinctly_named(entries: Iterable[MeshEntry]) -> Iterator[MeshEntry]:
    """Also on file systems that ignore case. `folder_name` never gives a plus sign."""
    seen: Counter[str] = Counter()
    for entry in entries:
        seen[entry.name.lower()] += 1
        count = seen[entry.name.lower()]
        yield entry if count == 1 else replace(entry, identifier=f"{entry.identifier}+{count}")


def _split(entries: list[MeshEntry]) -> list[MeshEntry]:
    undecided = [entry for entry in entries if entry.is_val is None]
    groups = [entry.group for entry in undecided]
    if len(set(groups)) == 1:  # part_01, part_02... and nothing else: these are the objects, not variants of one
        groups = [entry.name for entry in undecided]
    sides = dict(zip((entry.name for entry in undecided), held_out(groups).tolist(), strict=True))
    return [replace(entry, is_val=sides.get(entry.name, entry.is_val)) for entry in entries]
