"""Sweet Home 3D furniture libraries: zip files with a catalogue."""

import hashlib
import posixpath
import re
import zipfile
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh.assets import Assets
from capsie_hub.mesh.formats.common.archive import ZIP_ERRORS, read_member
from capsie_hub.mesh.limits import check_members
from capsie_hub.mesh.parse import parse_mesh
from capsie_train.data.views.view_set import UNLABELLED
from capsie_train.render.meshes.entry import ORIENTATIONS, Loaded, MeshEntry
from capsie_train.render.meshes.fitting import fit
from capsie_train.render.meshes.naming import folder_name, variant_group, words

CATALOGUE = "PluginFurnitureCatalog.properties"

# The published libraries, whose catalogues do not all state a licence.
LICENCES = {
    "Blend Swap CC-0": "CC0 1.0",
    "Blend Swap CC-BY": "CC BY 3.0",
    "Kator Legaz catalog": "CC BY 3.0 US",
    "Reallusion catalog": "CC BY 3.0 US",
    "Scopia catalog": "CC BY 3.0",
}

# Their variants that a number, a colour or a size does not give away: a file name with one of these words, or with a
# synonym, is in that word's group. Earlier words win. Changing them moves objects across the split.
FAMILIES = """female male girl boy window cabinet door socket sedan pine coconut ficus hedge swimming stationnement
    fleche intercom jupe montre umbrella tulip ladder heater conditioning bowl tonon winchester rattan century teak
    highball plate fluorescent sofa""".split()  # noqa: SIM905
# "socket" is chosen to fall on the training side, since its group is 32 near-identical wall plates.
SYNONYMS = dict.fromkeys(("plug", "switch", "dimmer", "antenna", "rj"), "socket") | {"tulips": "tulip"}
SYNONYMS |= {"mannequin": "female", "pear": "teak", "alder": "teak", "oz": "highball", "couch": "sofa"}


def read_library(path: Path) -> list[MeshEntry]:
    try:
        with path.open("rb") as file:
            check_members(file)
        with zipfile.ZipFile(path) as archive:
            catalogue = read_member(archive, CATALOGUE)
            key = hashlib.sha256(repr([(each.filename, each.CRC) for each in archive.infolist()]).encode()).hexdigest()
    except ZIP_ERRORS as error:
        raise CapsIEError(f"it is not a readable zip file ({error}). Download it again.") from error
    if catalogue is None:
        raise CapsIEError(f"it has no {CATALOGUE}, so it is not a furniture library.")
    properties = _properties(catalogue.decode("latin-1"))
    numbers = [name.removeprefix("model#") for name in properties if name.startswith("model#")]
    if not numbers:
        raise CapsIEError(f"its {CATALOGUE} lists no model.")
    return [_furniture(path, key, properties, number) for number in numbers]


def _furniture(path: Path, key: str, properties: dict[str, str], number: str) -> MeshEntry:
    def value(name: str, default: str = "") -> str:
        return properties.get(f"{name}#{number}") or default

    member = value("model").lstrip("/")
    stem = PurePosixPath(member).stem
    extents = [value(side) for side in ("width", "depth", "height")]
    library = properties.get("name", path.stem)
    licence = value("license", LICENCES.get(library) or properties.get("license", "not stated"))
    return MeshEntry(
        label=folder_name(value("category", UNLABELLED)),
        identifier=folder_name(f"{PurePosixPath('', member).parts[0] if member else ''}-{stem}"),
        group=_family(stem),
        origin=f"{path}: {member}",
        key=f"{key} {number}",
        credit={"creator": value("creator", "not stated"), "library": library, "licence": licence},
        load=partial(_load, path, member, value("modelRotation", "1 0 0 0 1 0 0 0 1"), extents),
    )


def _load(library: Path, member: str, rotation: str, extents: list[str], texture_side: int) -> Loaded:
    """The model is turned by the nine numbers of `rotation`, row by row, and stretched to its `extents`."""
    try:
        orientation = ORIENTATIONS["y"] @ np.array(rotation.split(), float).reshape(3, 3)
        size = [float(extent) for extent in extents] if all(extents) else None
    except ValueError as error:
        raise CapsIEError(f"its modelRotation or size is not made of numbers. Correct {CATALOGUE}.") from error
    with zipfile.ZipFile(library) as archive:
        if (content := read_member(archive, member)) is None:
            raise CapsIEError(f"the library has no such member. Correct {CATALOGUE}.")
        folder, name = posixpath.split(member)
        assets = Assets(lambda path: read_member(archive, posixpath.join(folder, path)), name)
        mesh = parse_mesh(content, assets, texture_side)
    to_y_up = ORIENTATIONS["y"].T @ ORIENTATIONS[assets.up_axis or "y"]
    return Loaded(fit(mesh, orientation @ to_y_up, size), list(assets.problems))


def _family(stem: str) -> str:
    present = {SYNONYMS.get(word, word) for word in words(stem)}
    return next((family for family in FAMILIES if family in present), variant_group(stem))


def _properties(text: str) -> dict[str, str]:
    """A Java properties file."""

    def unescape(match: re.Match[str]) -> str:
        return chr(int(match[1], 16)) if match[1] else match[2].replace("n", " ")

    pairs = re.findall(r"(?m)^[ \t]*([^#!\s=:][^\s=:]*)[ \t]*[=:](.*)$", re.sub(r"\\\r?\n[ \t]*", "", text))
    return {name: re.sub(r"\\(?:u([0-9a-fA-F]{4})|(.))", unescape, value).strip() for name, value in pairs}
