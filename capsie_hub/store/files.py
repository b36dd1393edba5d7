"""Writing files so that a crash or a full disk loses nothing."""

import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_path(path: Path, *, overwrite: bool = True) -> Iterator[Path]:
    """Yield a hidden sibling of `path`, with its suffix, to write to. It becomes `path` only if the block succeeds."""
    if not overwrite:
        refuse_existing(path)
    if path.exists() and not path.is_file():  # renaming onto a device, such as the null device, would destroy it
        raise FileExistsError(f"{path} is a folder or a device, and cannot be replaced. Give the path of a file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{secrets.token_hex(6)}{path.suffix}")
    try:
        partial.touch()
        mode = partial.stat().st_mode  # what the umask allows; safetensors would leave 0600
        yield partial
        partial.chmod(mode)
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str, *, overwrite: bool = True) -> None:
    with atomic_path(path, overwrite=overwrite) as partial:
        partial.write_text(text, encoding="utf-8")


def refuse_existing(path: Path) -> None:
    if path.exists():
        raise FileExistsError(
            f"{path} already exists. Choose another path, or replace it with --overwrite (overwrite=True in Python)."
        )


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def cache_folder() -> Path:
    """Where things that can be recomputed are kept: $CAPSIE_CACHE, or else the user's cache."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "capsie"
    return Path(os.environ.get("CAPSIE_CACHE") or default)
