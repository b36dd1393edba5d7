"""Zip files, such as 3MF files and furniture libraries. Members are read in memory and never unpacked."""

import posixpath
import zipfile
import zlib

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh.limits import check_bytes

ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)


def read_member(archive: zipfile.ZipFile, name: str) -> bytes | None:
    try:
        member = archive.getinfo(posixpath.normpath(name))
    except KeyError:
        return None
    check_bytes(name, member.file_size)
    try:
        with archive.open(member) as file:
            return file.read(member.file_size)  # never more than it declared
    except ZIP_ERRORS as error:
        raise CapsIEError(f"{name} is damaged ({error}). Download or export the file again.") from error
