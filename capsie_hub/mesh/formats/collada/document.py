"""The XML tree of a DAE file."""

from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh import limits
from capsie_hub.mesh.assets import Assets
from capsie_hub.mesh.formats.common.text import read_numbers
from capsie_hub.mesh.formats.common.xml_errors import explain


class Document:
    """Tags are without their namespace, which differs between versions."""

    def __init__(self, content: bytes, assets: Assets) -> None:
        self.assets = assets
        count = content.count(b"<") - content.count(b"</")
        if count > limits.MAX_XML_ELEMENTS:
            limit = limits.MAX_XML_ELEMENTS
            raise CapsIEError(f"it has {count:,} XML elements, and the limit is {limit:,}. Export it as triangles.")
        try:
            self.root = ElementTree.fromstring(content.lstrip())
        except ElementTree.ParseError as error:
            raise explain(error) from error
        # Exporters give one id to things of different kinds.
        self._by_id: dict[tuple[str, str | None], Element] = {}
        for element in self.root.iter():
            element.tag = element.tag.rpartition("}")[2]
            self._by_id.setdefault((element.tag, element.get("id")), element)
        if self.root.tag != "COLLADA":
            raise CapsIEError("it is not a readable DAE file: its XML is not COLLADA. Export it again.")
        self._sources: dict[Element, np.ndarray] = {}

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
            values = numbers(self.get(accessor.get("source"), "float_array", "int_array"))
            values = values[int(accessor.get("offset", 0)) :]
            is_named = [param.get("name") is not None for param in accessor.iter("param")]
            table = values[: len(values) // stride * stride].reshape(-1, stride)
            self._sources[source] = table[:, np.flatnonzero(is_named)] if sum(is_named) > 1 else table
        return self._sources[source]


def numbers(element: Element | None, dtype: type = np.float64) -> np.ndarray:
    return read_numbers(b"" if element is None else (element.text or "").encode(), dtype)
