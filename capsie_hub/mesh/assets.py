"""The other files that a mesh names: materials, buffers and textures."""

import os
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from capsie_hub.mesh.limits import check_bytes
from capsie_hub.mesh.pictures import PICTURE_ERRORS, Picture

ReadAsset = Callable[[str], bytes | None]  # the file at a path relative to the mesh, if there is one

# Where exporters and data sets keep textures that they name without a folder. The last is Gazebo's.
TEXTURE_FOLDERS = ("textures", "texture", "images", "maps", "materials", "..", "../textures", "../materials/textures")


class Assets:
    """Finds the files that one mesh names, and gathers what a reader has to say about it."""

    def __init__(self, read: ReadAsset, name: str = "") -> None:
        self.read = read
        self.name = name  # of the mesh file
        self.up_axis: str | None = None  # where the file states one other than y
        self.unit: float | None = None  # in metres, where the file or its format states one
        self.problems: dict[str, None] = {}  # an ordered set
        self._pictures: dict[tuple[str, str | int], Picture | None] = {}

    def warn(self, problem: str) -> None:
        self.problems[problem] = None

    def find(self, name: str, folder: str = "", elsewhere: tuple[str, ...] = ()) -> tuple[str, bytes] | None:
        """The path and the bytes of a file that is named by a file in `folder`, which is relative to the mesh."""
        for path in dict.fromkeys(_places(name, folder, elsewhere)):
            if (content := self.read(path)) is not None:
                return path, content
        return None

    def picture(self, name: str, folder: str = "") -> Picture | None:
        return self.read_picture(name, folder, lambda: (self.find(name, folder, TEXTURE_FOLDERS) or ("", None))[1])

    def read_picture(self, name: str, key: str | int, read: Callable[[], bytes | None]) -> Picture | None:
        """Each picture is read once, and `key` tells apart those of one name. None if it is missing or unreadable."""
        if (name, key) not in self._pictures:
            self._pictures[name, key] = None
            if (content := read()) is None:
                self.warn(f"{name} is missing, so a plain colour stands in")
                return None
            picture = Picture(name, content)
            try:
                picture.open()
                self._pictures[name, key] = picture
            except PICTURE_ERRORS:
                self.warn_unreadable(picture)
        return self._pictures[name, key]

    def warn_unreadable(self, picture: Picture) -> None:
        self.warn(f"{picture.name} is not a readable picture or has too many pixels, so a plain colour stands in")


def _places(name: str, folder: str, elsewhere: tuple[str, ...]) -> Iterator[str]:
    """The path, then ever shorter ends of it, since it often comes from another machine."""
    name = name.strip().strip('"').replace("\\", "/")
    for spelling in (name, unquote(name)):
        steps = [step for step in spelling.split("/") if step][-16:]
        for start in range(len(steps)):
            yield posixpath.join(folder, *steps[start:])
            yield posixpath.join(*steps[start:])
        for other in elsewhere:
            yield posixpath.join(folder, other, *steps[-1:])
            yield posixpath.join(other, *steps[-1:])
        yield re.sub(r"^file://(/(?=\w:))?", "", spelling)  # an absolute path comes last, so a moved folder wins


class Folder:
    """A `ReadAsset` for a mesh on disk."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tried: list[Path] = []  # found or not

    def __call__(self, name: str) -> bytes | None:
        path = self.path / name
        self.tried.append(path)
        if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises for a name that is too long)
            path = self._in_any_case(name)
            self.tried.append(path)
        return read_file(path) if os.path.isfile(path) else None  # noqa: PTH113

    def _in_any_case(self, name: str) -> Path:
        """Meshes made on Windows often name Maps/Wood.JPG for maps/wood.jpg."""
        path = self.path
        for step in name.split("/"):
            matches = []
            with suppress(OSError, ValueError):
                if not (path / step).exists():
                    matches = [file.name for file in path.iterdir() if file.name.lower() == step.lower()]
            path /= min(matches, default=step)
        return path


def read_file(path: Path) -> bytes:
    check_bytes(path.name, path.stat().st_size)
    return path.read_bytes()
