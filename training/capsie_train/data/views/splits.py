"""Which objects are kept out of training, where a source does not say."""

import hashlib
from collections.abc import Sequence

import numpy as np

HELD_OUT_SHARE = 0.2

# In 3DIEBench's layout these record the split. A render writes its record first and the split files last.
SPLIT_FILES = ("train_images.npy", "train_labels.npy", "val_images.npy", "val_labels.npy")
RENDER_RECORD = "render.json"
MESH_READING = 3  # goes up whenever the same file would give another mesh; runs, renders and the cache record it


def held_out(groups: Sequence[str]) -> np.ndarray:
    """For each object, given its group's name, whether it is for validation.

    A hash of the name decides, so adding objects moves no other. The exception: where two or more groups would all
    fall on one side, the one nearest the boundary crosses it.
    """
    draws = np.array([_draw(group) for group in groups], dtype=np.float64)
    chosen = draws < HELD_OUT_SHARE
    if len(set(groups)) > 1 and not chosen.any():
        return np.asarray(draws == draws.min())
    if len(set(groups)) > 1 and chosen.all():
        return np.asarray(draws != draws.max())
    return chosen


def _draw(name: str) -> float:
    digest = hashlib.sha256(name.encode("utf-8", "surrogateescape")).digest()
    return int.from_bytes(digest[:6], "big") / 2**48
