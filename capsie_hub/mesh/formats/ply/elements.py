"""The tables of a PLY file, whatever they mean."""

import re
import struct
from codecs import BOM_UTF8
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh.formats.common.polygons import ranks
from capsie_hub.mesh.formats.common.text import Rows, not_numbers, read_numbers
from capsie_hub.mesh.parts import miscounted, truncated
from capsie_hub.store.text import decode_text

TYPES = {"char": "b", "uchar": "B", "short": "h", "ushort": "H", "int": "i", "uint": "I", "float": "f", "double": "d"}
TYPES |= {np.dtype(code).name: code for code in "bBhHiIqQefd"}
BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
BINARY_ROW = re.compile(rb"[\x01-\x08]")  # a list's length, which neither padding nor a closing remark holds


class Property(NamedTuple):
    name: str
    type: str  # as the header declares it
    stored: struct.Struct
    length: struct.Struct | None  # of a list


@dataclass
class Element:
    count: int
    properties: list[Property] = field(default_factory=list)
    scalars: dict[str, np.ndarray] = field(default_factory=dict)
    lists: dict[str, Rows] = field(default_factory=dict)


@dataclass
class Header:
    elements: dict[str, Element]
    comments: list[str]
    is_text: bool
    size: int


def read_header(content: bytes) -> Header:
    if not content[:16].lstrip(BOM_UTF8 + b" \r\n").lower().startswith(b"ply"):
        raise CapsIEError("it is not a readable PLY file. Export it again.")
    # The data may begin with the byte of a newline, so a carriage return pairs with one only where others do.
    newline = rb"\r\n|[\r\n]" if b"\r\n" in content[:16] or b"\n" in content[:16] else rb"[\r\n]"
    end = re.search(rb"[\r\n][ \t]*end_header[ \t]*(?:%s|\Z)" % newline, content)
    if end is None:
        raise truncated()
    header = Header({}, [], is_text=True, size=end.end())
    order = "="
    element = Element(0)
    for line in decode_text(content[: end.start()]).split("\n"):
        match line.lower().split():
            case ["format", name, *_]:
                order = BYTE_ORDERS[name]
                header.is_text = name == "ascii"
            case ["element", name, count]:
                element = header.elements[name] = Element(max(int(count), 0))
            case ["property", *words] if len(words) > 1:
                types = words[: 3 if words[0] == "list" else 1]
                name = " ".join(words[len(types) :])  # the names of scalar fields may have spaces
                # Text is parsed into doubles first, and is then read like a binary file.
                layouts = [struct.Struct(order + ("d" if header.is_text else TYPES[each])) for each in types[-2:]]
                length = layouts[0] if types[0] == "list" else None
                element.properties.append(Property(name, TYPES[types[-1]], layouts[-1], length))
            case ["comment" | "obj_info", _, *_]:
                header.comments.append(line.split(None, 1)[1].strip())
    return header


def read_elements(content: bytes, header: Header) -> int:
    """Fill the header's elements. Returns how many numbers of a text file follow the last one."""
    body = memoryview(content)[header.size :]
    stray = None
    if header.is_text:
        stray = re.search(rb"(?i)[^-+.,\d\sinfae]|(?<!\S)(?!nan|inf)[infae]", body)
        text = bytes(body[: stray.start()] if stray else body).rstrip(b"-+.eE")
        body = read_numbers(text).view(np.uint8).data
    start = 0
    try:
        for element in header.elements.values():
            start = _read_element(body, start, element)
    except (struct.error, IndexError) as error:
        raise (not_numbers() if stray and stray[0] != b"\0" else truncated()) from error
    if not header.is_text and BINARY_ROW.search(body, start):
        raise miscounted()
    return (len(body) - start) // struct.calcsize("d") if header.is_text else 0


def _read_element(body: memoryview, start: int, element: Element) -> int:
    """Returns where the element ends."""
    if not (element.count and element.properties):
        return start
    if start + element.count * sum((each.length or each.stored).size for each in element.properties) > len(body):
        raise IndexError
    places = _row_starts(body, start, element)
    for each in element.properties:
        if each.length is None:
            element.scalars[each.name] = _gather(body, each.stored, places)
            places = places + each.stored.size
            continue
        lengths = _gather(body, each.length, places).astype(np.int64)
        places = places + each.length.size
        values = _gather(body, each.stored, np.repeat(places, lengths) + each.stored.size * ranks(lengths))
        element.lists[each.name] = Rows(values, np.cumsum(lengths) - lengths, lengths)
        places = places + lengths * each.stored.size
    return int(places[-1])


def _row_starts(body: memoryview, start: int, element: Element) -> np.ndarray:
    """Rows are walked one by one only where their lists differ in length."""
    lengths: list[tuple[struct.Struct, int]] = []
    size = _row_end(body, start, element, lengths) - start
    if start + element.count * size <= len(body):
        steps = size * np.arange(element.count)
        if all(np.ptp(_gather(body, layout, place + steps)) == 0 for layout, place in lengths):
            return start + steps
    starts = np.empty(element.count, np.int64)
    for row in range(element.count):
        starts[row] = start
        start = _row_end(body, start, element, [])
    return starts


def _row_end(body: memoryview, place: int, element: Element, lengths: list[tuple[struct.Struct, int]]) -> int:
    """Notes in `lengths` where the length of each list stands."""
    for _, _, stored, length in element.properties:
        if length is None:
            place += stored.size
        else:
            lengths.append((length, place))
            place += length.size + max(int(length.unpack_from(body, place)[0]), 0) * stored.size
    if place > len(body):
        raise IndexError
    return place


def _gather(body: memoryview, layout: struct.Struct, places: np.ndarray) -> np.ndarray:
    at_every_byte = np.ndarray((max(len(body) - layout.size + 1, 0),), np.dtype(layout.format), body, strides=(1,))
    return at_every_byte[places]
