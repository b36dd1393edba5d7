"""What every source of stored images shares: a list of its objects, and one way to decode."""

from dataclasses import dataclass

import numpy as np

from capsie_hub.images import Resize, fit_image, read_image
from capsie_hub.images.fit import DETAIL
from capsie_train.data.views.view_set import ViewSet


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
    return DETAIL * size if resize == "pad" else None
