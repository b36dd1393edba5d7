"""STL, binary or text."""

import re

import numpy as np

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh.assets import Assets
from capsie_hub.mesh.formats.common.polygons import triangulate
from capsie_hub.mesh.formats.common.text import plain_text, read_rows
from capsie_hub.mesh.limits import check_faces
from capsie_hub.mesh.parts import Part, truncated
from capsie_hub.mesh.triangle_mesh import GREY

HEADER = 84
FACET = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attribute", "<u2")])
LOOP = re.compile(rb"loop\s+vertex(\s[^lo]*)endloop")


def read_stl(content: bytes, assets: Assets) -> list[Part]:
    """A binary file may begin with "solid" too, so the length and the bytes that follow decide."""
    count = int.from_bytes(content[HEADER - 4 : HEADER], "little")
    held, rest = divmod(len(content) - HEADER, FACET.itemsize)
    is_exact = (held, rest) == (count, 0)
    if not is_exact and _is_text(content):
        return _read_text(plain_text(content).lower().replace(b"end ", b"end"))  # some write "end solid"
    if held < 0:
        raise truncated()
    if count == 0 and rest == 0:  # some writers never go back to fill in the count
        count = held
    check_faces(count)
    if held < count:
        raise truncated()
    if content[HEADER + count * FACET.itemsize : len(content) - rest].strip(b"\0 \r\n"):
        assets.warn(f"it has room for {held:,} facets but declares {count:,}, so the rest are left out")
    facets = np.frombuffer(content, FACET, count, HEADER)
    faces = np.arange(3 * count, dtype=np.int32).reshape(-1, 3)
    return [Part(facets["corners"].reshape(-1, 3), faces, _colours(content[: HEADER - 4], facets["attribute"]))]


def _is_text(content: bytes) -> bool:
    start = content[:1024]
    is_wide = start.startswith((b"\xff\xfe", b"\xfe\xff"))
    return is_wide or b"\0" not in start or re.search(rb"(?i)\souter\s+loop\s+vertex\s", start) is not None


def _read_text(text: bytes) -> list[Part]:
    check_faces(text.count(b"endfacet"))
    if not (text.lstrip().startswith(b"solid") or LOOP.search(text)):
        raise CapsIEError("it is not a readable STL file. Export it again.")
    lines = bytearray()
    end = 0
    for loop in LOOP.finditer(text):
        lines += loop[1].replace(b"vertex", b" ").replace(b"\n", b" ") + b"\n"
        end = loop.end()
    _, closing, after = text[end:].partition(b"endsolid")
    if not closing or re.search(rb"\n[ \t]*solid", after.rpartition(b"endsolid")[2]):
        raise truncated()
    rows = read_rows(bytes(lines))
    count = max(len(re.findall(mark, text)) for mark in (rb"outer\s+loop\s+vertex\s", rb"endloop\s+endfacet"))
    if (rows.lengths % 3).any() or (rows.lengths < 9).any() or len(rows.lengths) < count:
        raise CapsIEError("some of its facets are malformed. Export it again.")
    vertices = rows.values.reshape(-1, 3)
    return [Part(vertices, triangulate(vertices, np.arange(len(vertices)), rows.lengths // 3)[0])]


def _colours(header: bytes, attributes: np.ndarray) -> np.ndarray:
    """Two conventions keep five bits of each channel in a facet's spare bytes. Other writers leave anything there."""
    channels = (attributes[:, None] >> np.array([0, 5, 10], np.uint16) & 31) / np.float32(31)
    is_flagged = attributes[:, None] >= 1 << 15
    _, _, default = header.partition(b"COLOR=")
    if len(default) >= 3:  # Materialise Magics: the flag means the header's colour
        is_default = is_flagged | (not attributes.any())
        return np.where(is_default, np.frombuffer(default[:3], np.uint8) / 255, channels).repeat(3, axis=0)
    if is_flagged.all() and (attributes != attributes[:1]).any():  # VisCAM and SolidView
        return channels[:, ::-1].repeat(3, axis=0)
    return GREY
