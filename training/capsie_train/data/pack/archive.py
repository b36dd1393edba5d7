"""Streaming the files of a tar archive. Nothing is extracted: a member's name is only ever a key."""

import bz2
import gzip
import lzma
import posixpath
import tarfile
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from tqdm import tqdm

from capsie_hub.errors import CapsIEError

MAX_MEMBERS = 20_000_000
MAX_MEMBER_BYTES = 1 << 30
MAX_HEADER_BYTES = 1 << 20  # a long name, or extended attributes

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")
_OPENERS: dict[bytes, Callable[[IO[bytes]], Any]] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ": lzma.open, b"BZh": bz2.open}


def is_archive(path: Path) -> bool:
    return path.is_file() and path.name.lower().endswith(SUFFIXES)


def archive_files(path: Path, wanted: Callable[[str], bool]) -> Iterator[tuple[str, bytes]]:
    """The name and content of each regular file that is wanted and not hidden, showing progress."""
    with (
        path.open("rb") as file,
        tqdm(total=path.stat().st_size, desc="Packing", unit="B", unit_scale=True) as progress,
    ):
        start = file.read(8)
        file.seek(0)
        stream = next((opener(file) for magic, opener in _OPENERS.items() if start.startswith(magic)), file)
        try:
            for member in _members(_Bounded(stream, path), wanted):
                progress.update(file.tell() - progress.n)
                yield member
            progress.update(progress.total - progress.n)
        except CapsIEError:
            raise
        except Exception as error:  # tarfile and the three decompressors raise many types, from ValueError to OSError
            raise CapsIEError(
                f"{path} is truncated, damaged or no tar archive ({error}). Download it again and repeat the command."
            ) from None


class _Bounded:
    """A stream that refuses large reads: tarfile takes a header's word for how much to read."""

    def __init__(self, stream: IO[bytes], path: Path) -> None:
        self._stream = stream
        self.path = path
        self.limit = MAX_HEADER_BYTES
        self.at_zeros = False
        self.seek = stream.seek
        self.tell = stream.tell
        self.seekable = stream.seekable

    def read(self, size: int) -> bytes:
        if not 0 <= size <= self.limit:
            raise CapsIEError(f"{self.path} has a header of {size:,} bytes; the limit is {self.limit:,}. Repack it.")
        content = self._stream.read(size)
        self.at_zeros = content == bytes(tarfile.BLOCKSIZE)
        return content


def _members(stream: _Bounded, wanted: Callable[[str], bool]) -> Iterator[tuple[str, bytes]]:
    with tarfile.TarFile(fileobj=stream, encoding="utf-8") as archive:  # type: ignore[arg-type]
        for count, member in enumerate(iter(archive.next, None), start=1):
            archive.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every header
            if count > MAX_MEMBERS:
                raise CapsIEError(f"{stream.path} has more members than the limit of {MAX_MEMBERS:,}. Split it.")
            if not 0 <= member.size <= MAX_MEMBER_BYTES:
                raise CapsIEError(
                    f"{member.name!r} in {stream.path} holds {member.size:,} bytes, and the limit is "
                    f"{MAX_MEMBER_BYTES:,}. Remove it from the archive."
                )
            name = unicodedata.normalize("NFC", posixpath.normpath(member.name)).lstrip("/")
            hidden = any(part.startswith((".", "__MACOSX")) for part in name.split("/"))
            if member.isreg() and not hidden and wanted(name) and (file := archive.extractfile(member)):
                stream.limit = MAX_MEMBER_BYTES
                content = file.read()
                stream.limit = MAX_HEADER_BYTES
                yield name, content
    if not stream.at_zeros:  # tarfile takes a cut or damaged header for the end
        raise EOFError("it has no end mark")
    for _ in range(MAX_MEMBER_BYTES // MAX_HEADER_BYTES):  # the compressor's checksum comes after any padding
        if not stream.read(MAX_HEADER_BYTES):
            break
