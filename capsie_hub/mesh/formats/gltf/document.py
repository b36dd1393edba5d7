"""A glTF file's JSON, and the arrays that it describes."""

import base64
import json
import struct
from typing import Any

import numpy as np

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh import limits
from capsie_hub.mesh.assets import Assets
from capsie_hub.mesh.parts import check_indices, truncated

Json = dict[str, Any]

COMPONENTS = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5124: "<i4", 5125: "<u4", 5126: "<f4"}
WIDTHS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4, "MAT4": 16}
FIRST_VERSION = "it is glTF 1.0, which is not read. Convert it to glTF 2.0."


class Document:
    def __init__(self, content: bytes, assets: Assets) -> None:
        self.assets = assets
        text, self._binary = _chunks(content) if content[:4] == b"glTF"[: len(content)] else (content, None)
        try:
            self.json: Json = json.loads(text, parse_float=_number)
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise CapsIEError(f"it is truncated or is not a readable glTF file ({error}). Export it again.") from None
        if str(self.json.get("asset", {}).get("version", "2")).startswith("1"):
            raise CapsIEError(FIRST_VERSION)
        self._buffers: dict[int, memoryview] = {}

    def get(self, kind: str, index: int) -> Json:
        items = self.json.get(kind, ())
        if not 0 <= index < len(items):
            raise CapsIEError(f"it names item {index} of its {kind}, which it does not have. Export it again.")
        return items[index]

    def count(self, accessor: int) -> int:
        """An accessor needs no data, so its length is not bounded by the file's."""
        count = self.get("accessors", accessor)["count"]
        limits.check_faces(count // 3)
        return count

    def view(self, index: int) -> memoryview:
        view = self.get("bufferViews", index)
        start = view.get("byteOffset", 0)
        content = self._buffer(view["buffer"])[start : start + view["byteLength"]]
        if len(content) < view["byteLength"]:
            raise truncated()
        return content

    def stored(self, index: int) -> np.ndarray:
        """(count, width), in the accessor's own type."""
        accessor = self.get("accessors", index)
        shape = self.count(index), WIDTHS[accessor["type"]]
        component = accessor["componentType"]
        if "bufferView" in accessor:
            values = self._array(accessor, component, shape)
        else:
            values = np.broadcast_to(np.zeros(1, COMPONENTS[component]), shape)
        if sparse := accessor.get("sparse"):
            rows = self._array(sparse["indices"], sparse["indices"]["componentType"], (sparse["count"], 1))[:, 0]
            values = values.copy()
            values[rows] = self._array(sparse["values"], component, (sparse["count"], shape[1]))
        return values

    def floats(self, index: int, rows: np.ndarray | None = None, decoded: np.ndarray | None = None) -> np.ndarray:
        """Some rows of an accessor as the numbers that they stand for. `decoded` takes the place of its data."""
        values = self.stored(index) if decoded is None else decoded
        if rows is not None:
            check_indices(rows, len(values))
            values = values[rows]
        accessor = self.get("accessors", index)
        component = np.dtype(COMPONENTS[accessor["componentType"]])
        if accessor.get("normalized") and values.dtype.kind in "iu" and component.kind in "iu":
            return np.maximum(values / np.iinfo(component).max, -1.0)
        return values.astype(np.float64)

    def _array(self, place: Json, component: int, shape: tuple[int, int]) -> np.ndarray:
        dtype = np.dtype(COMPONENTS[component])
        row = shape[1] * dtype.itemsize
        stride = self.get("bufferViews", place["bufferView"]).get("byteStride") or row
        content = self.view(place["bufferView"])[place.get("byteOffset", 0) :]
        if shape[0] and (shape[0] - 1) * stride + row > len(content):
            raise CapsIEError("one of its accessors runs past the end of its data. Export it again.")
        return np.ndarray(shape, dtype, content, strides=(stride, dtype.itemsize))

    def _buffer(self, index: int) -> memoryview:
        if index not in self._buffers:
            buffer = self.get("buffers", index)
            uri = buffer.get("uri")
            if uri is None:
                name, content = "it", self._binary or b""
            elif uri.startswith("data:"):
                name, content = "it", embedded(uri)
            elif found := self.assets.find(uri):
                name, content = found
            else:
                raise CapsIEError(f"{uri} is missing, and holds its geometry. Put that file beside it.")
            if len(content) < buffer.get("byteLength", 0) - 3:  # some writers count padding that they leave out
                raise truncated(name)
            self._buffers[index] = memoryview(content)
        return self._buffers[index]


def embedded(uri: str) -> bytes:
    return base64.b64decode(uri.partition(",")[2] + "==")


def extension(item: Json, name: str) -> Json:
    return (item.get("extensions") or {}).get(name) or {}


def _number(text: str) -> float:
    """The specification lets an index or a count be written as 12.0 or 1.2e1."""
    value = float(text)
    return int(value) if value.is_integer() and value < 2**53 and not text.startswith("-") else value


def _chunks(content: bytes) -> tuple[bytes, memoryview | None]:
    """The JSON and the binary chunk of a GLB file."""
    if len(content) < 20:
        raise truncated()
    version, length, text_length = struct.unpack_from("<III", content, 4)
    if version == 1:
        raise CapsIEError(FIRST_VERSION)
    if len(content) < max(length - 3, 20 + text_length):
        raise truncated()
    rest = memoryview(content)[20 + text_length :]
    binary = rest[8 : 8 + int.from_bytes(rest[:4], "little")] if rest[4:8] == b"BIN\0" else None
    return content[20 : 20 + text_length].rstrip(b"\0"), binary
