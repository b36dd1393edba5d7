"""The XML tree of a DAE file."""

from xml.etree.ElementTree import Element

import numpy as np

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh.assets import Assets
from capsie_hub.mesh.formats.common.markup import read_tree
from capsie_hub.mesh.formats.common.text import read_numbers


class Document:
    def __init__(self, content: bytes, assets: Assets) -> None:
        self.assets = assets
        self.root = read_tree(content)
        # Exporters give one id to things of different kinds.
        self._by_id: dict[tuple[str, str | None], Element] = {}
        for element in self.root.iter():
            self._by_id.setdefault((element.tag, element.get("id")), element)
        if self.root.tag != "COLLADA":
            raise CapsIEError("it is not a readable DAE file: its XML is not COLLADA. Export it again.")
        self._sources: dict[Element, np.ndarray] = {}
        self._libraries = {item: library for library in self.root for item in library}

    def unit(self, element: Element, inherited: float | None) -> float | None:
        """In metres: the element's own, or its library's, or else that of the place where it is used."""
        for holder in (element, self._libraries.get(element, element)):
            if (unit := holder.find("asset/unit")) is not None:
                return _metres(unit)
        return inherited

    def find(self, url: str | None, *tags: str) -> Element | None:
        name = (url or "").strip().removeprefix("#")
        return next((self._by_id[tag, name] for tag in tags if (tag, name) in self._by_id), None)

    def get(self, url: str | None, *tags: str) -> Element:
        if (element := self.find(url, *tags)) is not None:
            return element
        if url and url.find("#") > 0:
            raise CapsIEError(f"it refers to another file, {url}, which is not read. Export it as one file.")
        raise CapsIEError(f"it names the {tags[0]} {url}, which it does not have. Export it again.")

    def source(self, url: str | None) -> np.ndarray:
        """(count, values of each)"""
        source = self.get(url, "source")
        if source not in self._sources:
            accessor = source.find("technique_common/accessor")
            if accessor is None:
                raise CapsIEError(f"its source {url} has no accessor. Export it again.")
            stride = int(accessor.get("stride", 1))
            array = self.get(accessor.get("source"), "float_array", "int_array")
            values = numbers(array)
            if len(values) % stride and len(values) != int(array.get("count", 0)):
                self.assets.warn(f"its source {url} has a number too many or too few, so faces may be wrong")
            values = values[int(accessor.get("offset", 0)) :]
            is_named = [param.get("name") is not None for param in accessor.iter("param")]
            table = values[: len(values) // stride * stride].reshape(-1, stride)
            self._sources[source] = table[:, np.flatnonzero(is_named)] if sum(is_named) > 1 else table
        return self._sources[source]


def _metres(unit: Element) -> float | None:
    try:
        metres = float(unit.get("meter", "").replace(",", "."))
    except ValueError:
        return None
    return metres if 0 < metres < np.inf else None


def numbers(element: Element | None, dtype: type = np.float64) -> np.ndarray:
    return read_numbers(b"" if element is None else (element.text or "").encode(), dtype)
