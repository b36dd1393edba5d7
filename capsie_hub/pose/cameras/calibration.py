"""Calibration files: OpenCV's YAML, XML and JSON, ROS's YAML and CameraInfo, and BOP's camera.json."""

import json
import os
import re
from functools import lru_cache
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import yaml

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh.view import camera_matrix
from capsie_hub.pose.cameras.lens import Camera, Distortion
from capsie_hub.store.text import decode_text

LARGEST_FILE = 4 << 20
# Neither library fixes the names. They are compared in lower case, without underscores.
MATRIX_NAMES = ("cameramatrix", "k", "camk", "mtx", "m", "intrinsicmatrix", "intrinsics")
DISTORTION_NAMES = re.compile(r"d|dist(ortion)?(co.*s|coeff?|param(eter)?s|matrix)?")
MODELS = {"plumbbob": "opencv", "rationalpolynomial": "opencv", "equidistant": "fisheye", "fisheye": "fisheye"}
COEFFICIENT_COUNTS = {"opencv": (4, 5, 8, 12, 14), "fisheye": (4,)}
EXPECTED = "Give one camera's calibration, as OpenCV or ROS writes it: YAML, XML or JSON with a camera_matrix."


def calibrated_camera(path: str | os.PathLike[str], size: tuple[int, int]) -> tuple[Camera, bool]:
    """The camera for pictures of `size`, and whether the file states the size that it was made for."""
    if not Path(path).is_file():
        raise CapsIEError(f"There is no calibration file at {os.fspath(path)!r}. Check the path.")
    with Path(path).open("rb") as file:
        content = file.read(LARGEST_FILE + 1)
    try:
        return _camera(content, size)
    except CapsIEError as error:
        raise CapsIEError(f"{path}: {error}") from None


@lru_cache(maxsize=4)  # a camera keeps its undistortion maps, which every frame of a video needs
def _camera(content: bytes, size: tuple[int, int]) -> tuple[Camera, bool]:
    fields = _fields(content)
    matrix = _matrix(fields)
    calibrated = _size(fields)
    if calibrated is not None:
        scale = size / calibrated
        if np.abs(calibrated * scale.mean() - size).max() > max(1, scale.mean()):
            fix = "Turn the pictures back" if (calibrated[0] > calibrated[1]) != (size[0] > size[1]) else "Do not crop"
            raise CapsIEError(
                f"It is for pictures of {calibrated[0]:g} x {calibrated[1]:g}, and one of {size[0]} x {size[1]} has "
                f"another shape. {fix}, or calibrate the camera at that size."
            )
        matrix[:2] *= scale[:, None]
        matrix[:2, 2] += (scale - 1) / 2  # pixel centres are at whole numbers
    matrix.flags.writeable = False
    return Camera(matrix, size, "given", _distortion(fields)), calibrated is not None


def _fields(content: bytes) -> dict[str, Any]:
    if len(content) > LARGEST_FILE:
        raise CapsIEError(f"It is over {LARGEST_FILE >> 20} MiB, too large for a calibration. {EXPECTED}")
    try:
        text = decode_text(content).strip()
        if text.startswith("<"):
            fields = {node.tag: node.findtext("data", node.text or "") for node in ElementTree.fromstring(text)}
        elif text.startswith("{"):
            fields = json.loads(re.sub(r"(?<=\d)\.(?!\d)", ".0", text))  # OpenCV writes 1.0 as "1."
        else:  # OpenCV's first line is no valid YAML, and the base loader passes over its tags
            fields = next(yaml.load_all(re.sub(r"\A%YAML.*", "", text), yaml.BaseLoader), {})
    except (ValueError, RecursionError, ElementTree.ParseError, yaml.YAMLError) as error:
        raise CapsIEError(f"It cannot be read ({' '.join(str(error).split())}). {EXPECTED}") from None
    return {_plain(name): value for name, value in fields.items()} if isinstance(fields, dict) else {}


def _plain(name: object) -> str:
    return re.sub(r"[\s_-]", "", str(name)).lower()


def _numbers(fields: dict[str, Any], *names: str) -> np.ndarray:
    values = []
    for name in names:
        entry = fields[name] if isinstance(fields[name], dict) else {"data": fields[name]}
        value = entry.get("data")
        try:
            array = np.array(value.split() if isinstance(value, str) else value, float)
            values.append(array.reshape(int(entry.get("rows", 1)), int(entry.get("cols", -1))).ravel())
        except (TypeError, ValueError):
            raise CapsIEError(f"Its {name} does not hold as many numbers as it should. {EXPECTED}") from None
        if not np.isfinite(values[-1]).all():
            raise CapsIEError(f"Its {name} is empty, or holds NaN or infinity. Calibrate the camera again.")
    return np.concatenate(values)


def _matrix(fields: dict[str, Any]) -> np.ndarray:
    for names in (*((name,) for name in MATRIX_NAMES), ("fx", "fy", "cx", "cy")):
        if fields.keys() >= set(names):
            values = _numbers(fields, *names)
            return camera_matrix(values.reshape(3, 3) if len(values) == 9 else values)
    raise CapsIEError(f"It holds no camera matrix. {EXPECTED}")


def _size(fields: dict[str, Any]) -> np.ndarray | None:
    for names in (("imagewidth", "imageheight"), ("width", "height"), ("imagesize",), ("cameraresolution",)):
        if fields.keys() >= set(names):
            size = _numbers(fields, *names)
            if len(size) != 2 or size.min() < 1:
                raise CapsIEError("Its picture size is not a width and a height in pixels. Correct it.")
            return size
    return None


def _distortion(fields: dict[str, Any]) -> Distortion | None:
    if names := [name for name in fields if DISTORTION_NAMES.fullmatch(name)]:
        coefficients = _numbers(fields, names[0])
    elif unread := [name for name in fields if re.fullmatch(r"[dkp]\d|coeffs|.*distor(?!tionmodel).*", name)]:
        raise CapsIEError(f"Its {unread[0]} is not understood. List k1, k2, p1, p2 and k3 as distortion_coefficients.")
    else:
        return None
    is_fisheye = _plain(fields.get("fisheyemodel", fields.get("fisheye"))) in ("1", "true")
    name = fields.get("distortionmodel") or ("fisheye" if is_fisheye else "plumb_bob")
    model: Any = MODELS.get(_plain(name))
    if model != "fisheye" and not coefficients.any():
        return None
    if len(coefficients) not in COEFFICIENT_COUNTS.get(model, ()):
        raise CapsIEError(
            f"Its distortion, {name} with {len(coefficients)} coefficients, is not supported. Calibrate with "
            "plumb_bob (5), rational_polynomial (8) or equidistant (4), or undistort the pictures."
        )
    return Distortion(model, tuple(coefficients.tolist()))
