"""The photographs that become backgrounds and print."""

import functools
import hashlib
import math
from pathlib import Path

import numpy as np
from PIL import Image

from capsie_hub.images import read_image
from capsie_hub.images.folders import image_files
from capsie_train.data.views.fingerprints import digest_of_files
from capsie_train.data.views.splits import held_out
from capsie_train.data.views.view_set import Split
from capsie_train.render.backgrounds import random_background

KEPT_SIDE = 384  # larger photographs are reduced to this


class PhotographPool:
    """A folder's pictures, split as objects are, so that held-out objects also have unseen print and backgrounds."""

    def __init__(self, folder: Path | None, split: Split) -> None:
        files = [] if folder is None else [file.absolute() for file in image_files(folder)]
        is_val = held_out([file.name for file in files])
        self.files = [file for file, val in zip(files, is_val, strict=True) if val == (split == "val")]
        if split == "all" or not self.files:
            self.files = files
        self.fingerprint = digest_of_files(self.files) if self.files else hashlib.sha256().hexdigest()

    def crop(self, side: int, rng: np.random.Generator, *, least: float = 0.22, upright: float = 0.4) -> Image.Image:
        """A random square of at least that share of a random picture's side, turned or mirrored unless upright.

        Without photographs, a drawn pattern stands in.
        """
        if not self.files:
            return Image.fromarray((255 * random_background(rng, side).clip(0, 1)).astype(np.uint8))
        picture = _decoded(self.files[rng.integers(len(self.files))])
        extent = min(picture.size) * math.exp(rng.uniform(math.log(least), 0))
        left, top = (rng.uniform(0, length - extent) for length in picture.size)
        square = picture.resize((side, side), Image.Resampling.BILINEAR, (left, top, left + extent, top + extent))
        return square if rng.random() < upright else square.transpose(Image.Transpose(int(rng.integers(7))))


@functools.lru_cache(maxsize=1024)
def _decoded(file: Path) -> Image.Image:
    picture = read_image(file, min_size=KEPT_SIDE)
    picture.thumbnail((2 * KEPT_SIDE, KEPT_SIDE) if picture.width > picture.height else (KEPT_SIDE, 2 * KEPT_SIDE))
    return picture
