"""What every source of stored images shares: a list of its objects, and one way to decode."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from capsie_hub.errors import CapsIEError
from capsie_hub.images import Resize, fit_image, read_image
from capsie_train.data.views.view_set import ViewSet

DRAFT_MARGIN = 4  # as in inference: a JPEG decoded at this multiple of the final size resizes like the full picture


@dataclass(frozen=True)
class Catalogue:
    names: list[str]
    classes: list[str]
    labels: list[int]
    validation: list[bool]  # whether each object is in the "val" split


class StoredViews(ViewSet):
    """All the objects of a source, in both splits."""

    def __init__(self, catalogue: Catalogue, view_counts: list[int], image_size: int, resize: Resize) -> None:
        self.names = catalogue.names
        self.classes = catalogue.classes
        self.labels = np.array(catalogue.labels, dtype=np.int64)
        self.validation = np.array(catalogue.validation, dtype=bool)
        self.view_counts = np.array(view_counts, dtype=np.int64)
        self.image_size = image_size
        self.resize = resize


def decode(content: bytes, name: str, size: int, resize: Resize) -> np.ndarray:
    return fit_image(read_image(content, name=name, min_size=draft_size(size, resize)), size, resize)


def draft_size(size: int, resize: Resize) -> int | None:
    return DRAFT_MARGIN * size if resize == "pad" else None


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise missing(str(path)) from None


def missing(name: str) -> CapsIEError:
    return CapsIEError(f"{name} is missing. Restore it, or leave its view out with `capsie-train pack --skip-broken`.")
