"""Slicers store modifiers, cuts and support markers as ordinary triangles, and keep their roles in `Metadata/`."""

import json
from collections import defaultdict
from collections.abc import Callable
from itertools import cycle
from typing import NamedTuple
from xml.etree.ElementTree import Element

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh.assets import Assets, ReadAsset
from capsie_hub.mesh.formats.common.markup import read_tree
from capsie_hub.mesh.formats.three_mf.model import Model, Object

PRINTED = ("ModelPart", "normal_part", "0")
CUTS = ("NegativeVolume", "negative_part")
ROLE_KEYS = ("volume_type", "part_type", "modifier")  # the last is the oldest, with the values 0 and 1


class Volume(NamedTuple):
    """A range of an object's triangles, or else the object with the given id: one of its components, or itself."""

    role: str
    id: int
    triangles: slice | None = None


Volumes = dict[int, list[Volume]]  # by the id of their object


def keep_printed_volumes(model: Model, read: ReadAsset, assets: Assets) -> None:
    volumes: Volumes = {}
    for path, parse in SETTINGS.items():
        if (content := read(path.lower())) is not None:
            try:
                volumes |= parse(content)
            except (CapsIEError, ValueError, KeyError, TypeError, AttributeError):
                assets.warn(f"{path} is damaged, so a slicer's modifiers and cuts may be drawn as solids")
    for number in volumes.keys() & model.objects.keys():
        _keep_printed(model.objects[number], number, volumes[number])
        if any(volume.role in CUTS for volume in volumes[number]):
            assets.warn("a slicer's negative volumes are not cut out of it (export it as STL to apply them)")


def _keep_printed(own: Object, number: int, volumes: list[Volume]) -> None:
    # Components may share one mesh and differ in role. Their volumes then have one id, and follow their order.
    roles = defaultdict(list)
    for volume in volumes:
        roles[volume.id].append(volume.role)
        if volume.role not in PRINTED and (volume.triangles or volume.id == number):
            own.unprinted.append(volume.triangles or slice(None))
    turns = {link.object: cycle(roles[link.object] or PRINTED) for link in own.components}
    own.components = [link for link in own.components if next(turns[link.object]) in PRINTED]


def _xml_volumes(content: bytes) -> Volumes:
    return {
        int(each.attrib["id"]): [_xml_volume(volume) for volume in each if volume.tag in ("volume", "part")]
        for each in read_tree(content).iterfind("object")
    }


def _xml_volume(element: Element) -> Volume:
    settings = {each.get("key"): each.get("value", "") for each in element.iterfind("metadata")}
    role = element.get("subtype") or next((settings[key] for key in ROLE_KEYS if key in settings), PRINTED[0])
    if "firstid" in element.attrib:
        return Volume(role, -1, slice(int(element.attrib["firstid"]), int(element.attrib["lastid"]) + 1))
    return Volume(role, int(element.get("id", -1)))


def _json_volumes(content: bytes) -> Volumes:
    return {
        int(each["id"]): [Volume(volume.get("type", PRINTED[0]), int(volume["id"])) for volume in each["volumes"]]
        for each in json.loads(content).get("objects", ())
        if "volumes" in each
    }


SETTINGS: dict[str, Callable[[bytes], Volumes]] = {
    "Metadata/PrusaSlicer3_project.json": _json_volumes,
    "Metadata/Slic3r_PE_model.config": _xml_volumes,  # PrusaSlicer 2 and SuperSlicer
    "Metadata/model_settings.config": _xml_volumes,  # Bambu Studio and OrcaSlicer
}
