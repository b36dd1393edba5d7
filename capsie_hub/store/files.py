"""Writing files so that a crash, a full disk or a second writer loses nothing."""

import errno
import hashlib
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import filelock
from safetensors import SafetensorError

from capsie_hub.errors import CapsIEError

LEASE_SECONDS = 10  # after which the lock of a process that was killed on another machine is taken over
SILENT_WAIT_SECONDS = LEASE_SECONDS + 2
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def atomic_path(path: Path, *, overwrite: bool = True, mode_of: Path | None = None) -> Iterator[Path]:
    """Yield a hidden path, with the name of `path`, to write to. It becomes `path` only if the block succeeds.

    Writers of one path take turns. A symbolic link stays, and its target is replaced. The new file has the
    permissions of the one that it replaces, or else of `mode_of`, or else those that the umask allows.
    """
    if _exists(path) and not path.is_file():  # renaming onto a device, such as the null device, would destroy it
        raise FileExistsError(f"{path} is a folder or a device, and cannot be replaced. Give the path of a file.")
    target = Path(os.path.realpath(path))
    # A folder, because safetensors makes temporary files of its own beside the one that it is given.
    scratch = _hidden_sibling(target, "partial")
    partial = scratch / path.name
    with explained_write(path, scratch), locked(target, path):
        if not overwrite:
            refuse_existing(path)
        shutil.rmtree(scratch, ignore_errors=True)  # left by a writer that was killed
        try:
            scratch.mkdir()
            partial.touch()
            mode = next(file for file in (target, mode_of, partial) if file and file.exists()).stat().st_mode
            partial.chmod(mode | 0o600)
            yield partial
            with partial.open("rb+") as written:
                partial.chmod(mode)  # safetensors leaves 0600
                os.fsync(written.fileno())
            partial.replace(target)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def locked(path: Path, shown: Path, *, refusal: str | None = None) -> Iterator[None]:
    """Wait until no other thread or process holds `path`, which need not exist. Messages call it `shown`.

    With a `refusal`, a holder that stays alive is an error with that message. The lock is a file that its holder keeps
    renewing, so it also works on network file systems that lack `flock`.
    """
    file = _hidden_sibling(path, "lease")
    lock = filelock.SoftFileLease(file, lease_duration=LEASE_SECONDS, heartbeat_interval=LEASE_SECONDS / 10)
    with explained_write(shown, file):
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=SILENT_WAIT_SECONDS, poll_interval=0.005)
        except filelock.Timeout:
            if refusal:
                raise CapsIEError(refusal) from None
            logging.getLogger("capsie").warning("Waiting for another process that is writing %s.", shown)
            lock.acquire(timeout=-1)
    try:
        yield
    finally:
        lock.release()


@contextmanager
def explained_write(path: Path, hidden: Path) -> Iterator[None]:
    """Report a full disk, or a failure to make `hidden` or its folders, as a failure to write the user's `path`."""
    try:
        yield
    except SafetensorError as error:
        if "serializing" not in str(error):
            raise
        raise OSError(_write_failure(path, re.sub(r".*error: | \(os error.*", "", str(error)))) from error
    except OSError as error:
        failed = Path(os.fsdecode(error.filename)) if isinstance(error.filename, str | os.PathLike) else None
        if error.errno not in _NO_ROOM and not (failed and (failed in hidden.parents or failed.is_relative_to(hidden))):
            raise
        raise OSError(_write_failure(path, error.strerror)) from error


def _write_failure(path: Path, reason: str | None) -> str:
    other_place = "point CAPSIE_CACHE at another folder" if path.is_relative_to(cache_folder()) else "write elsewhere"
    return f"Could not write {path} ({reason}). Check the name, the permissions and the free space, or {other_place}."


def _exists(path: Path) -> bool:
    with explained_write(path, path):  # looking fails too, such as for a name that is too long
        return path.exists()


def _hidden_sibling(path: Path, role: str) -> Path:
    """The same for every writer of `path`, also where names ignore case, and short however long its name is."""
    return path.with_name(f".{role}-{hashlib.sha256(os.fsencode(path.name.casefold())).hexdigest()[:12]}")


def write_text(path: Path, text: str, *, overwrite: bool = True) -> None:
    with atomic_path(path, overwrite=overwrite) as partial:
        partial.write_text(text, encoding="utf-8")


def refuse_existing(path: Path) -> None:
    if _exists(path):
        raise FileExistsError(
            f"{path} already exists. Choose another path, or replace it with --overwrite (overwrite=True in Python)."
        )


def refuse_other_kind(path: Path, kind: str) -> None:
    """The JSON file is not parsed, so that a damaged one of the same kind can be replaced."""
    if _exists(path) and not re.search(rf'"format":\s*"capsie-{kind}"'.encode(), path.read_bytes()):
        raise FileExistsError(f"{path} is not a capsie-{kind} file, so it is not replaced. Write somewhere else.")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return sha256_of_open(file)


def sha256_of_open(file: IO[bytes]) -> str:
    digest = hashlib.sha256()
    file.seek(0)
    while block := file.read(1 << 20):
        digest.update(block)
    return digest.hexdigest()


def cache_folder() -> Path:
    """Where things that can be recomputed are kept: $CAPSIE_CACHE, or else the user's cache."""
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 (Path.home raises for a user who has none, as in a container)
    default = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache") / "capsie"
    return Path(os.environ.get("CAPSIE_CACHE") or default)
