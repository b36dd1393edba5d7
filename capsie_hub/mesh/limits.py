"""What a mesh or a furniture library may ask for. Each check runs before the memory is taken."""

import json
import re
from pathlib import Path
from typing import Any

from capsie_hub.errors import CapsIEError

SUFFIXES = (".obj", ".glb", ".gltf", ".stl", ".ply", ".off")
MAX_FACES = 5_000_000
MAX_FILE_BYTES = 1 << 30  # a mesh, a file that it names, or an archive member once unpacked
MAX_MEMBERS = 100_000

_HEADER_BYTES = 1 << 16
_FACE_COUNTS = {".ply": rb"element face\s+(\d{1,18})", ".off": rb"OFF\s*\d+\s+(\d{1,18})"}


def check_faces(count: int) -> None:
    if count > MAX_FACES:
        raise CapsIEError(f"it has {count:,} faces, and the limit is {MAX_FACES:,}. Decimate it.")


def check_bytes(name: str, count: int) -> None:
    if count > MAX_FILE_BYTES:
        raise CapsIEError(f"{name} holds {count:,} bytes, and the limit is {MAX_FILE_BYTES:,}. Reduce it.")


def check_members(path: Path) -> None:
    """Reads the count at the end of the zip file, since `zipfile` lists every member on opening."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 2 * _HEADER_BYTES))
        tail = file.read()
    end = tail.rfind(b"PK\x05\x06")
    count = int.from_bytes(tail[end + 10 : end + 12], "little") if end >= 0 else 0
    if count == 0xFFFF and (zip64_end := tail.rfind(b"PK\x06\x06", 0, end)) >= 0:
        count = int.from_bytes(tail[zip64_end + 32 : zip64_end + 40], "little")
    if count > MAX_MEMBERS:
        raise CapsIEError(f"it has {count:,} members, and the limit is {MAX_MEMBERS:,}. Split the library.")


def check_declared_faces(content: bytes, suffix: str) -> None:
    """Count faces without parsing. A polygon counts as one here; its triangles are counted after parsing."""
    if suffix == ".obj":
        check_faces(content.count(b"\nf ") + content.count(b"\nf\t"))
    elif suffix == ".stl":
        check_faces((len(content) - 84) // 50 if is_binary_stl(content) else content.count(b"endfacet"))
    elif suffix in _FACE_COUNTS:
        match = re.search(_FACE_COUNTS[suffix], re.sub(rb"#.*", b"", content[:_HEADER_BYTES]))
        check_faces(int(match[1]) if match else 0)
    else:
        header = gltf_header(content, suffix)
        counts = [accessor["count"] for accessor in header.get("accessors", ())]
        primitives = [primitive for mesh in header.get("meshes", ()) for primitive in mesh["primitives"]]
        corners = sum(counts[each.get("indices", each["attributes"]["POSITION"])] for each in primitives)
        check_faces(max([corners, *counts]) // 3)  # an accessor needs no data, and is then filled with zeros


def is_binary_stl(content: bytes) -> bool:
    return len(content) == 84 + 50 * int.from_bytes(content[80:84], "little")


def gltf_header(content: bytes, suffix: str) -> dict[str, Any]:
    return json.loads(content[20 : 20 + int.from_bytes(content[12:16], "little")] if suffix == ".glb" else content)
