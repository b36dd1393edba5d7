"""What a mesh or a furniture library may ask for. Each check runs before the memory is taken."""

from functools import partial
from typing import BinaryIO

from capsie_hub.errors import CapsIEError

MAX_FACES = 5_000_000
MAX_FILE_BYTES = 1 << 30  # a mesh, a file that it names, or an archive member once unpacked
MAX_MEMBERS = 100_000
MAX_COPIES = 1_000_000  # of the parts of a scene
MAX_XML_ELEMENTS = 2_000_000  # of a DAE file or a slicer's settings, which are held as a tree
MAX_TEXELS = 1 << 25  # of all of a mesh's textures, which are reduced to fit: 171 MiB with their smaller copies
MAX_STEP_MEMORY = 4 << 30  # of the process that turns a STEP file's surfaces into triangles


def check_faces(count: int) -> None:
    if count > MAX_FACES:
        raise CapsIEError(f"it has {count:,} faces, and the limit is {MAX_FACES:,}. Decimate it.")


def check_copies(count: int) -> None:
    if count > MAX_COPIES:
        raise CapsIEError(f"it places {count:,} copies of its parts, and the limit is {MAX_COPIES:,}. Export fewer.")


def check_bytes(name: str, count: int) -> None:
    if count > MAX_FILE_BYTES:
        raise CapsIEError(f"{name} holds {count:,} bytes, and the limit is {MAX_FILE_BYTES:,}. Reduce it.")


def check_members(archive: BinaryIO) -> None:
    """Counts the marks that open the entries of a zip file's directory, since `zipfile` lists them all on opening."""
    count = sum(block.count(b"PK\x01\x02") for block in iter(partial(archive.read, 1 << 24), b""))
    if count > MAX_MEMBERS:
        raise CapsIEError(f"it has {count:,} members, and the limit is {MAX_MEMBERS:,}. Split it.")
