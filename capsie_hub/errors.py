"""The error for anything a user can put right."""

import importlib
from typing import Any


class CapsIEError(ValueError):
    """Bad input or a bad stored file. The message names the cause and the fix; commands print it as one line."""


class MissingExtraError(CapsIEError, ImportError):
    """An optional part of the package was imported without the libraries of its extra."""


def video_library(name: str) -> Any:
    """`av`, `cv2` or `OpenEXR`, which are imported only when a video, a distorting lens or an EXR file is met."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise MissingExtraError(
            f"Videos, lens distortion and EXR files need the video extra ({error}). "
            "In a clone of CapsIE, run: pip install '.[video]'"
        ) from error


def refuse_newer_format(path: object, version: int, supported: int) -> None:
    """Every stored format has a version, and a release reads its own and all earlier ones."""
    if version > supported:
        raise CapsIEError(f"{path} has format version {version}, newer than {supported}. Upgrade capsie.")
