"""Calibration files. A field that changes the geometry is applied, or else the file is refused with its name.

Programs agree on neither the syntax nor the names, so every file becomes one flat table of fields. Their names are
compared in lower case and without underscores, and a nested field's name starts with its parent's.
"""

import json
import os
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import yaml

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh.view import camera_matrix
from capsie_hub.pose.cameras.lens import Camera, Distortion
from capsie_hub.store.text import decode_text

LARGEST_FILE = 4 << 20
MOST_FIELDS = 10_000
MATRIX = "cameramatrix|(cam)?k|mtx|m|intrinsic(s|s?matrix)?"
WIDTH = "(im|img|image|frame|camera)?(size|resolution)?(width|w|cols)"
HEIGHT = "(im|img|image|frame|camera)?(size|resolution)?(height|h|rows)"
SIZE = "(im|img|image|frame)?size|(camera|image)?resolution|dim"
COEFFICIENTS = "d|kc|coeffs|.*dist(ortion)?(co.*s|coeff?|param(eter)?s|matrix|vec(tor)?)?"
MODEL = ".*(model|modeltype|(camera|lens|distortion|projection)type|distortionname)"
MODELS = {"opencv": "plumbbob|rational.*|rad(ial)?tan.*|.*conrady", "fisheye": ".*(fisheye|kannala.*)|equi(distant)?"}
COEFFICIENT_COUNTS = {"opencv": (4, 5, 8, 12, 14), "fisheye": (4,)}
OTHER_PROJECTIONS = r"omni.*|mei|ds|.*spher.*|e?ucm|fov|equirect.*|fisheye.+|.*ftheta|kb\d|scaramuzza"
UNSUPPORTED = (
    r".*(dist(?!ance)|coef|radial|tangential|skew|crop|flip|mirror|binning|depth.*(factor|unit|scale)|factordepth).*"
    r"|(lens.*)?[dp]\d|.*k\d|xi|alphac|roi.*|(im|img|image|frame)shape"
)
TRUE = ("true", "True", "yes", "on")  # YAML is read as text
HARMLESS = ".*(err|std|[rt]vec|extrinsic|rotation|translation|quat|orientation|pos|point|flag|fix|zero|rectify).*"
EXPECTED = (
    "Give one camera's calibration as OpenCV, ROS, Kalibr or BOP writes it, or a text file with the 3x3 matrix. "
    "For a lens without distortion, --intrinsics FX FY CX CY is enough."
)


class Field(NamedTuple):
    name: str  # as the file spells it
    value: Any


class Fields(dict[str, Field]):
    """Reading a field removes it, so that what is left at the end is what was not applied."""

    def take(self, *patterns: str) -> list[Field]:
        """One field for each pattern, or none unless all are there."""
        keys = [next((key for key in self if re.fullmatch(pattern, key)), "") for pattern in patterns]
        return [self.pop(key) for key in keys] if all(keys) else []

    def numbers(self, *patterns: str, counts: tuple[int, ...] = ()) -> np.ndarray | None:
        if not (fields := self.take(*patterns)):
            return None
        parts = [_as_numbers(field.value) for field in fields]
        values = np.concatenate([[np.nan] if part is None else part for part in parts])
        if not np.isfinite(values).all() or (counts and len(values) not in counts):
            names = " or ".join(field.name for field in fields)
            raise CapsIEError(f"Its {names} does not hold as many numbers as it should. {EXPECTED}")
        return values


def calibrated_camera(path: str | os.PathLike[str], size: tuple[int, int], picture: str = "") -> tuple[Camera, bool]:
    """The camera for pictures of `size`, and whether the file states the size that it was made for.

    BOP's scene_camera.json has an entry for each picture, and `picture` is the name that chooses one.
    """
    if not Path(path).is_file():
        raise CapsIEError(f"There is no calibration file at {os.fspath(path)!r}. Check the path.")
    with Path(path).open("rb") as file:
        content = file.read(LARGEST_FILE + 1)
    try:
        entries = _entries(content)
        entry = "" if "" in entries else picture.lstrip("0") or picture[:1]
        if entry not in entries:
            raise CapsIEError("Its cam_K or depth_scale varies, and the picture is not named as one of its entries.")
        return _camera(content, entry, size)
    except CapsIEError as error:
        raise CapsIEError(f"{path}: {error}") from None


@lru_cache(maxsize=4)
def _entries(content: bytes) -> dict[str, Any]:
    """The parsed file under the name "", or the entries of a scene_camera.json whose cameras differ."""
    if len(content) > LARGEST_FILE:
        raise CapsIEError(f"It is over {LARGEST_FILE >> 20} MiB, too large for a calibration. {EXPECTED}")
    text = decode_text(content).strip()
    try:
        if text.startswith("<"):
            tree = _from_xml(ElementTree.fromstring(text))
        elif text.startswith(("{", "//")):  # OpenCV adds comments, and writes 1.0 as "1."
            text = re.sub(r'("(?:\\.|[^"\\])*")|//.*', r"\1", text)
            tree = json.loads(re.sub(r"(?<=\d)\.(?!\d)", ".0", text))
        elif re.fullmatch(r"[-+.\deE\s,;[\]]+", bare := re.sub("#.*", "", text)):
            tree = {"K": bare}
        else:  # OpenCV's first line is no valid YAML, and the base loader passes over its tags
            tree, *later = list(islice(yaml.load_all(re.sub(r"\A%YAML.*", "", text), yaml.BaseLoader), 2)) or [{}]
            if any(later) and dict(tree, header="") != dict(later[0], header=""):  # a ROS topic repeats its one camera
                tree = {"first": tree, "second": later[0]}
    except (ValueError, TypeError, RecursionError, ElementTree.ParseError, yaml.YAMLError) as error:
        raise CapsIEError(f"It cannot be read ({' '.join(str(error).split())}). {EXPECTED}") from None
    if not (tree and isinstance(tree, dict) and all(isinstance(one, dict) and "cam_K" in one for one in tree.values())):
        return {"": tree}
    cameras = {str([one["cam_K"], one.get("depth_scale")]): one for one in tree.values()}
    return tree if len(cameras) > 1 else {"": cameras.popitem()[1]}


def _from_xml(node: ElementTree.Element) -> Any:
    tree: dict[str, Any] = dict(node.attrib)
    for child in node:
        tree[child.tag + "_" * (child.tag in tree)] = _from_xml(child)  # a second camera must not replace the first
    return tree if len(node) else (node.text or "").strip() or tree or ""


@lru_cache(maxsize=4)  # a camera keeps its undistortion maps, which every frame of a video needs
def _camera(content: bytes, entry: str, size: tuple[int, int]) -> tuple[Camera, bool]:
    fields = _fields(_entries(content)[entry])
    matrices = list(_matrices(fields))
    if not matrices or not np.allclose(matrices, matrices[0], atol=0.5):
        raise CapsIEError(f"It holds {'camera matrices that differ' if matrices else 'no camera matrix'}. {EXPECTED}")
    matrix = matrices[0]
    distortion = _distortion(fields)
    projection = fields.numbers("p|projectionmatrix", counts=(12,))  # of the rectified pictures, in ROS
    rectified = matrix if projection is None or not projection.any() else projection.reshape(3, 4)[:, :3]
    if distortion is None and not np.allclose(rectified, matrix, atol=1):
        raise CapsIEError(
            "It has no distortion, yet its projection matrix P differs from its camera matrix K. For rectified "
            "pictures, give the fx, fy, cx and cy of P as --intrinsics. For raw ones, delete P."
        )
    has_size = _fit_to_picture(matrix, fields, size)
    matrix.flags.writeable = False
    (depth_scale,) = fields.numbers("depthscale", counts=(1,)) or (1,)
    _refuse_unapplied(fields)
    return Camera(matrix, size, "given", distortion, float(depth_scale)), has_size


def _matrices(fields: Fields) -> Iterator[np.ndarray]:
    for names in ([MATRIX], ["fx", "fy", "cx|ppx", "cy|ppy"]):
        while (values := fields.numbers(*names, counts=(4, 9))) is not None:
            # Open3D lists it by columns.
            yield camera_matrix(values.reshape(3, 3, order="F" if values[6] else "C") if len(values) == 9 else values)


def _refuse_unapplied(fields: Fields) -> None:
    for key, field in fields.items():
        values = _as_numbers(field.value in TRUE or field.value)
        if values is None or not values.any():
            continue
        is_turn = len(values) == 1 and re.fullmatch("(image)?rotat(e|ion)", key)  # of the picture, and not a pose
        is_like_distortion = len(values) in COEFFICIENT_COUNTS["opencv"] and 0 < abs(values[0]) < 1
        if is_turn or ((is_like_distortion or re.fullmatch(UNSUPPORTED, key)) and not re.fullmatch(HARMLESS, key)):
            raise CapsIEError(
                f"Its {field.name} is not understood, and may change the geometry. If it is the lens's distortion, "
                "list k1, k2, p1, p2 and k3 as distortion_coefficients. If it does not apply, delete it."
            )


def _fields(tree: Any) -> Fields:
    """Named from the section that holds the camera matrix."""
    leaves = list(islice(_leaves(tree, ()), MOST_FIELDS))
    if len(leaves) == MOST_FIELDS:
        raise CapsIEError(f"It has over {MOST_FIELDS:,} fields, too many for a calibration. {EXPECTED}")
    matrices = [path for path, _ in leaves if re.fullmatch(f"{MATRIX}|fx", _plain(path[-1]))]
    sections = {path[:-1]: ".".join(path) for path in matrices if not re.search("dist|lens", _plain(path[-2:-1]))}
    if len(sections) > 1:
        raise CapsIEError(f"It holds several cameras: {', '.join(list(sections.values())[:3])}. {EXPECTED}")
    section = next(iter(sections), ())
    fields = Fields()
    for path, value in leaves:
        shared = max(depth for depth in range(len(path)) if path[:depth] == section[:depth])
        fields[_plain(path[shared:])] = Field(".".join(path), value)
    return fields


def _leaves(tree: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(tree, list) and any(isinstance(one, dict) for one in tree):
        tree = dict(enumerate(tree))
    if isinstance(tree, dict) and not (path and "data" in tree) and len(path) < 8:
        for name, value in tree.items():
            yield from _leaves(value, (*path, *str(name).split(".")))
    elif path:
        yield path, tree


def _plain(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name)).lower()


def _as_numbers(value: Any) -> np.ndarray | None:
    """Of a number, a list, a text or a matrix with its rows and columns. None for anything else."""
    matrix = value if isinstance(value, dict) else {"data": value}
    data = matrix.get("data")
    try:
        array = np.array(re.findall(r"[^\s,;[\]]+", data) if isinstance(data, str) else data, float)
        return array.reshape(int(matrix.get("rows", 1)), int(matrix.get("cols", -1))).ravel()
    except (TypeError, ValueError):
        return None


def _fit_to_picture(matrix: np.ndarray, fields: Fields, size: tuple[int, int]) -> bool:
    """Applies ROS's region of interest and binning, and then a resize. False if the file states no size."""
    sides, pair = fields.numbers(WIDTH, HEIGHT, counts=(2,)), fields.numbers(SIZE, counts=(2,))
    if fields.take("(new|optimal).*"):  # OpenCV's matrix for undistorted pictures comes with a crop of those
        fields.take("roi")
    if (sensor := pair if sides is None else sides) is None:
        return False
    region = fields.numbers("roixoffset", "roiyoffset", "roiwidth", "roiheight", counts=(4,))
    if region is not None and region[2:].all():
        if (region[2:] != sensor).any() and (sensor == size).all():
            raise CapsIEError("Its roi is a part of the sensor, but the picture has the whole size. Delete the roi.")
        matrix[:2, 2] -= region[:2]
        sensor = region[2:]
    if sensor.min() < 1:
        raise CapsIEError("Its picture size is not a width and a height in pixels. Correct it.")
    binning = fields.numbers("binningx", "binningy", counts=(2,))
    binned = sensor if binning is None else sensor / binning.clip(1)
    zoom = np.mean(size / binned)
    if np.abs(binned * zoom - size).max() > max(1, zoom):
        fix = "Turn the pictures back" if (binned[0] > binned[1]) != (size[0] > size[1]) else "Do not crop"
        raise CapsIEError(
            f"It is for pictures of {binned[0]:g} x {binned[1]:g}, and one of {size[0]} x {size[1]} has "
            f"another shape. {fix}, or calibrate the camera at that size."
        )
    scale = size / sensor
    matrix[:2] *= scale[:, None]
    matrix[:2, 2] += (scale - 1) / 2  # pixel centres are at whole numbers
    return True


def _distortion(fields: Fields) -> Distortion | None:
    flags = fields.take("(is|use)?fisheye(model)?")
    model: Any = next(("fisheye" if _plain(flag.value) in ("1", *TRUE) else "opencv" for flag in flags), None)
    coefficients = fields.numbers(COEFFICIENTS)
    coefficients = np.zeros(0) if coefficients is None else coefficients
    while named := fields.take(MODEL):
        name, value = named[0].name, _plain(named[0].value)
        known = next((known for known, pattern in MODELS.items() if re.fullmatch(pattern, value)), None)
        is_of_lens = "dist" in name.lower() + value or value.isdigit()  # and not the name of a product
        if (value and is_of_lens and not known and coefficients.any()) or re.fullmatch(OTHER_PROJECTIONS, value):
            raise CapsIEError(
                f"Its {name}, {named[0].value}, is not supported. Calibrate with plumb_bob, rational_polynomial or "
                "equidistant, or undistort the pictures."
            )
        model = known or model
    if model == "fisheye":  # ROS pads its four coefficients to five
        coefficients = np.pad(used := np.trim_zeros(coefficients, "b"), (0, max(4 - len(used), 0)))
    elif not coefficients.any():
        return None
    if model is None and len(coefficients) == 4:
        raise CapsIEError(
            "Its four distortion coefficients may be a fisheye's k1 to k4, or an ordinary lens's k1, k2, p1 and p2. "
            "Add the field distortion_model, with equidistant for a fisheye or plumb_bob for an ordinary lens."
        )
    if len(coefficients) not in COEFFICIENT_COUNTS[model or "opencv"]:
        raise CapsIEError(
            f"Its distortion, with {len(coefficients)} coefficients, is not supported. Calibrate with "
            "plumb_bob (5), rational_polynomial (8) or equidistant (4), or undistort the pictures."
        )
    return Distortion(model or "opencv", tuple(coefficients.tolist()))
