"""Sets of views that the evaluation makes for itself."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from capsie_hub import CapsIE
from capsie_hub.matching.running import model_batches
from capsie_train.data.views.combine import Selection
from capsie_train.data.views.fingerprints import fingerprint_of
from capsie_train.data.views.view_set import Views, ViewSet

CROP_VERSION = 3  # goes up whenever the same masks would give other crops
CROPS_AT_ONCE = 32
PRINTED_OBJECTS = 200
PRINTED_TURN = 30
FIRST_SEED = 5000  # beyond those of the shapes that training sees


class UpsideDown(Selection):
    """Every picture turned by half a turn, with the rotation that it then shows."""

    def __init__(self, upright: ViewSet) -> None:
        super().__init__([upright], range(len(upright)))
        self.fingerprint = fingerprint_of("upside down", upright.fingerprint)

    def read(self, index: int, views: Sequence[int] | None = None) -> Views:
        seen = super().read(index, views)
        rotations = Rotation.from_quat([0, 0, 1, 0]) * Rotation.from_quat(seen.rotations)
        return Views(seen.images[:, ::-1, ::-1].copy(), rotations.as_quat().astype(np.float32))


class Cropped(Selection):
    """Large pictures, each cut to the object that a model finds, as with `crop=True`."""

    def __init__(self, large: ViewSet, model: CapsIE) -> None:
        super().__init__([large], range(len(large)))
        self.model = model
        self.fingerprint = fingerprint_of("cropped", CROP_VERSION, large.fingerprint)
        self._crops: dict[int, Views] = {}  # several tasks read them, and each costs passes of the encoder

    def read(self, index: int, views: Sequence[int] | None = None) -> Views:
        if index not in self._crops:
            numbers = torch.arange(int(self.view_counts[index])).split(CROPS_AT_ONCE)
            blocks = [self._cut(index, block.tolist()) for block in numbers]
            self._crops[index] = Views(*map(np.concatenate, zip(*blocks, strict=True)))
        rows = slice(None) if views is None else list(views)
        return Views(self._crops[index].images[rows], self._crops[index].rotations[rows])

    def _cut(self, index: int, views: list[int]) -> tuple[np.ndarray, np.ndarray]:
        large = super().read(index, views)
        (crops,) = model_batches(self.model, large.images, batch_size=CROPS_AT_ONCE, crop=True)
        return crops.pixels.numpy(), large.rotations


class PrintedContainers(ViewSet):
    """Cans and boxes on a turntable, each seen twice, 30 degrees apart. Their print is from held-out photographs."""

    def __init__(self, photographs: Path, size: int) -> None:
        from capsie_train.render.cluttered.photographs import PhotographPool  # numba is slow to import

        self.photographs = PhotographPool(photographs, "val")
        self.size = size
        self.classes = ["can", "box"]
        self.labels = np.arange(PRINTED_OBJECTS) % 2
        self.names = [f"{self.classes[label]}-{index}" for index, label in enumerate(self.labels)]
        self.view_counts = np.full(PRINTED_OBJECTS, 2)
        self.fingerprint = fingerprint_of("printed", PRINTED_OBJECTS, size, self.photographs.fingerprint)

    def read(self, index: int, views: Sequence[int] | None = None) -> Views:
        from capsie_train.render.builtin import build
        from capsie_train.render.cluttered.printing import printed
        from capsie_train.render.turntable import turntable_views

        rng = np.random.default_rng(index)
        mesh = printed(build(self.classes[self.labels[index]], FIRST_SEED + index), self.photographs, rng)
        turns = np.array([0, PRINTED_TURN])
        return turntable_views(mesh, turns if views is None else turns[list(views)], self.size, rng)
