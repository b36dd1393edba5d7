"""The material libraries of an OBJ file."""

import posixpath
import re
import shlex
from typing import NamedTuple

import numpy as np

from capsie_hub.mesh.assets import Assets
from capsie_hub.mesh.drawing.texture import CLAMP, REPEAT
from capsie_hub.mesh.formats.common.text import joined_lines, plain_text
from capsie_hub.mesh.parts import Material, unit_range
from capsie_hub.mesh.pictures import Texture
from capsie_hub.mesh.triangle_mesh import GREY

NUMBER = r"[-+]?(?:\d+(?:[.,]\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
# An option of a map, ahead of the file's name: some take one word, and the others up to three numbers.
OPTION = re.compile(
    rf"-(blend[uv]|cc|clamp|imfchan|type|texres|colorspace)\s+(\S+)\s+|-(s|o|t|mm|bm|boost)\s+((?:{NUMBER}\s+){{1,3}})"
)
UNNAMED = ("(null)", "none", "default")  # what exporters call the lack of a material


class _Definition(NamedTuple):
    folder: str  # of its library
    statements: dict[str, str]


class Library:
    """The materials of all `mtllib` lines. Of two with one name the first counts."""

    def __init__(self, lines: list[str], assets: Assets) -> None:
        self.assets = assets
        self.definitions: dict[str, _Definition] = {}
        self.is_whole = bool(lines)  # whether there are libraries, and all were found
        for line in dict.fromkeys(lines):
            for path, content in self._files(line):
                self._add(posixpath.dirname(path), content)
        self.in_any_case = {name.lower(): definition for name, definition in self.definitions.items()}

    def material(self, name: str | None, *, is_alone: bool) -> Material | None:
        """`name` is None ahead of any `usemtl`. If the file has none at all, a library's only material applies."""
        if name is None:
            is_implied = is_alone and len(self.definitions) == 1
            return self._material(*self.definitions.values()) if is_implied else None
        definition = self.definitions.get(name) or self.in_any_case.get(name.lower())
        if definition is None and self.is_whole and name.lower() not in UNNAMED:
            self.assets.warn(f"the material {name} is not defined, so grey stands in")
        return None if definition is None else self._material(definition)

    def _files(self, line: str) -> list[tuple[str, bytes]]:
        """A line names several files, or one with spaces in its name. A renamed pair is found by the mesh's name."""
        if found := self.assets.find(line, elsewhere=("materials", "../materials")):
            return [found]
        names = re.findall(r'"[^"]*"|\S.{0,255}?\.mtl(?=\s|$)|\S+', line.partition(" #")[0], re.IGNORECASE)
        files = {name: self.assets.find(name) for name in names}
        if not any(files.values()) and (found := self.assets.find(posixpath.splitext(self.assets.name)[0] + ".mtl")):
            return [found]
        for name in (name for name, found in files.items() if found is None):
            self.is_whole = False
            self.assets.warn(f"{name} is missing, so a plain colour stands in")
        return [found for found in files.values() if found is not None]

    def _add(self, folder: str, content: bytes) -> None:
        statements: dict[str, str] = {}
        for line in joined_lines(plain_text(content)).splitlines():
            keyword, *rest = line.decode().split(None, 1) or [""]
            if keyword.lower() == "newmtl":
                statements = {}
                self.definitions.setdefault(" ".join("".join(rest).split()), _Definition(folder, statements))
            elif rest:
                statements[keyword.lower()] = rest[0].strip()

    def _material(self, definition: _Definition) -> Material:
        statements = definition.statements
        colour = self._colour(statements.get("kd"))
        colour_map = statements.get("map_kd")
        if colour_map is None and ("kd" not in statements or not colour.any()):  # it shows by its own light
            colour = self._colour(statements["ke"]) if any(_numbers(statements.get("ke", ""))) else colour
            colour_map = statements.get("map_ke") or statements.get("map_ka")
        transparency = _numbers(statements.get("tr", ""))
        # Some exporters write the opacity as Tr, and nobody means a material to be invisible.
        opacity = _numbers(statements.get("d", "")) or [1 - value for value in transparency if value < 1] or [1.0]
        if colour_map is None:
            if "map_d" in statements:
                self.assets.warn("an opacity map (map_d) without a colour map is ignored")
            return Material(colour, opacity[0])
        options, name = _map(colour_map)
        picture = self.assets.picture(name, definition.folder)
        if picture is None:
            return Material(colour, opacity[0])
        if any(_numbers(options.get("t", ""))) or _numbers(options.get("mm", "0 1")) not in ([0], [0, 1]):
            self.assets.warn("the map options -t and -mm are ignored")
        mask_options, mask_name = _map(statements.get("map_d", ""))
        mask = self.assets.picture(mask_name, definition.folder) if mask_name else None
        if mask is not None and _placement(mask_options) != _placement(options):
            self.assets.warn("an opacity map (map_d) takes the -s and -o of the colour map, and not its own")
        wrap = CLAMP if options.get("clamp", "").lower() == "on" else REPEAT
        texture = Texture(picture, (wrap, wrap), mask=None if mask == picture else mask)
        return Material(colour, opacity[0], texture, *_placement(options))

    def _colour(self, statement: str | None) -> np.ndarray:
        if statement is None:
            return GREY
        values = _numbers(statement)
        if len(values) in (0, 2) or statement.startswith(("spectral", "xyz")):
            self.assets.warn(f"the colour {shlex.quote(statement)} is not RGB, so grey stands in")
            return GREY
        return unit_range(np.array(values[:3] if len(values) >= 3 else values[:1] * 3))


def _numbers(text: str) -> list[float]:
    return [float(number) for number in re.findall(NUMBER, text.partition("#")[0].replace(",", "."))]


def _placement(options: dict[str, str]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    scale = (*_numbers(options.get("s", "")), 1.0, 1.0)[:2]
    offset = (*_numbers(options.get("o", "")), 0.0, 0.0)[:2]
    return scale, offset


def _map(statement: str) -> tuple[dict[str, str], str]:
    """The options and the file's name."""
    options = {}
    start = 0
    while match := OPTION.match(statement, start):
        options[match[1] or match[3]] = match[2] or match[4]
        start = match.end()
    return options, re.sub(r"(\.\w{3,4})\s+#.*", r"\1", statement[start:])
