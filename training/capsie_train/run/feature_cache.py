"""Batches for a frozen encoder, whose features of each view are computed once and kept on disk.

A file holds one render of a mesh, or all the stored views of an object. Files end in a checksum, and any rank makes
those that it does not find whole, so a run can stop at any moment and ranks need not share a disk. Features are rounded
to int8 whether they are stored or not, so what the cache holds never changes what a run learns.
"""

import logging
import shutil
import zlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load, save
from torch.utils.data import get_worker_info

from capsie_hub import CapsIE, CapsIEError
from capsie_hub.layers.precision import autocast, compute_dtype
from capsie_hub.store.files import atomic_path, cache_folder
from capsie_train.data.loading import read_ahead
from capsie_train.data.views.fingerprints import fingerprint_of
from capsie_train.data.views.view_set import GEOMETRY_CHANNELS
from capsie_train.evaluation.cache import weights_key
from capsie_train.methods import Method
from capsie_train.methods.batches import Batch, Sample, Slot, StepBatches
from capsie_train.run.int8 import runs_int8, with_int8_encoder

CACHE_VERSION = 2  # part of the key, so other versions' files are never read
IMAGES_AT_ONCE = 64
CHECKSUM_BYTES = 4
HELD_BYTES = 500e6  # of stored views' files, which a reader also keeps in memory, since a step takes few of their rows

logger = logging.getLogger(__name__)


class Fetched(NamedTuple):
    sample: Sample  # with features if it was cached, and otherwise with images
    path: Path | None  # where it belongs, if it is new and is to be kept
    rows: torch.Tensor | None = None  # the views that the step uses, unless it uses all


class CacheReader:
    """The part that loader processes run: it reads a file or else the images, and needs no model."""

    def __init__(self, batches: StepBatches, folder: Path, files: set[tuple[int, int]]) -> None:
        self.batches = batches
        self.folder = folder
        self.files = files  # the object and the render of those within the cache's bound
        self._held: dict[Path, Sample] = {}
        self._held_bytes = 0

    def __call__(self, step: int) -> list[Fetched]:
        return [self.fetch(slot) for slot in self.batches.plan(step)]

    def fetch(self, slot: Slot) -> Fetched:
        batches = self.batches
        render = 0 if batches.recipe.pool else slot.render or 0  # a pool keeps all of an object's renders, or none
        if (slot.index, render) not in self.files or (batches.recipe.same_rotation and slot.render is None):
            return Fetched(batches.sample(slot), None)
        rows = None
        mirror = False
        if slot.render is None:
            rows = torch.tensor(batches.views.pick_views(slot.index, batches.recipe.views_per_object, slot.rng))
            mirror = batches.is_mirrored(slot)
        path = self.path(slot, mirror=mirror)
        if cached := self._read_and_hold(path) if slot.render is None else _read(path):
            return Fetched(cached, None, rows)
        if slot.render is None:
            return Fetched(batches.as_sample(batches.views.read(slot.index), mirror=mirror), path, rows)
        return Fetched(batches.sample(slot), path, rows)

    def path(self, slot: Slot, *, mirror: bool = False) -> Path:
        return self.folder / str(slot.index) / f"{slot.render or 0}{'-mirrored' if mirror else ''}.features"

    def _read_and_hold(self, path: Path) -> Sample | None:
        if path in self._held:
            return self._held[path]
        sample = _read(path)
        # A worker would keep a file open for each tensor that it has both held and sent.
        if sample and self._held_bytes < HELD_BYTES and get_worker_info() is None:
            self._held[path] = sample
            self._held_bytes += sum(values.nbytes for values in sample.values())
        return sample


class CachedBatches:
    encoded = "maps"  # what a sample holds once `_encode` has seen it

    def __init__(self, batches: StepBatches, method: Method, gigabytes: float) -> None:
        self.batches = batches
        self.method = method
        self.steps = batches.steps
        self.in_int8 = method.recipe.int8_encoder and runs_int8(self.model.device)
        self.can_write = True
        files, self.bytes = self._within(gigabytes * 1e9)
        self.reader = CacheReader(batches, cache_folder() / "training-features" / self._key(), files)

    @property
    def model(self) -> CapsIE:
        return self.method.models[0]

    @cached_property
    def encoding_model(self) -> CapsIE:
        return with_int8_encoder(self.model) if self.in_int8 else self.model

    def check_space(self) -> None:
        folder = self.reader.folder
        folder.mkdir(parents=True, exist_ok=True)
        needed = self.bytes - sum(file.stat().st_size for file in folder.glob("*/[0-9]*"))
        if needed > (free := shutil.disk_usage(folder).free):
            raise CapsIEError(
                f"The encoder's features need {needed / 1e9:.1f} GB in {folder.parent}, which has {free / 1e9:.1f} GB "
                "free. Point CAPSIE_CACHE at a larger disk, or lower --cache-gigabytes."
            )

    def load(self, first_step: int, *, workers: int, device: torch.device) -> Iterator[Batch]:
        steps = range(first_step, self.steps)
        for step, fetched in zip(steps, read_ahead(self.reader, steps, workers=workers), strict=True):
            samples = [self.with_features(one) for one in fetched]
            for slot in self.batches.leaving(step):
                if slot.render is not None:
                    self.reader.path(slot).unlink(missing_ok=True)
            batch = self.batches.join(samples, step).to(device)
            if batch.maps is not None:
                scales = torch.stack([sample["scales"] for sample in samples]).to(device)
                batch = batch._replace(maps=batch.maps.float().mul_(scales))
            yield batch

    def with_features(self, fetched: Fetched) -> Sample:
        sample, path, rows = fetched
        if path is not None and (cached := _read(path)):  # made while this one waited its turn
            return self.with_features(Fetched(cached, None, rows))
        if self.encoded not in sample:
            sample = sample | self._encode(sample["images"])
        if path is not None and self.can_write:
            try:
                _write(path, sample)
            except OSError as error:
                self.can_write = False
                logger.warning("%s The run goes on more slowly, computing the features that are not stored.", error)
        return sample if rows is None else {name: values.index_select(0, rows) for name, values in sample.items()}

    @torch.no_grad()
    def _encode(self, images: torch.Tensor) -> Sample:
        model = self.encoding_model
        with autocast(model.device, compute_dtype(model.device, self.method.recipe.precision)):
            parts = [
                self.method.features(model, model.normalize(part), embed=self.method.reads_embedding)
                for part in images.split(IMAGES_AT_ONCE)
            ]
        maps = torch.cat([part.maps for part in parts]).float().permute(0, 2, 3, 1)
        scales = maps.abs().amax((1, 2), keepdim=True).clamp_min(1e-12) / 127  # for each view and channel
        return {
            "images": images[:, :0, :0],
            "maps": (maps / scales).round().to("cpu", torch.int8),
            "scales": scales.cpu(),
            "embedding": torch.cat([part.embedding for part in parts]).float().cpu(),
        }

    def _view_bytes(self) -> int:
        return self.model.map_shape.numel() + 4 * (self.model.map_shape[0] + self.model.embedding_size + 16)

    def _within(self, bound: float) -> tuple[set[tuple[int, int]], int]:
        """The files that fit in `bound` bytes, earlier renders first, and their size."""
        views, recipe, grid = self.batches.views, self.batches.recipe, self.batches.grid
        view_bytes = self._view_bytes() + (2 * GEOMETRY_CHANNELS * grid[0] * grid[1] if grid else 0)
        files = set()
        total = 0
        pooled = (recipe.pool or 0) / len(views)  # the renders of each object that the pool holds, on average
        for render in range(recipe.renders_per_object or 1):
            for index in range(len(views)):
                if self.batches.draws_afresh(index):
                    count = recipe.views_per_object * (1 if recipe.renders_per_object else pooled)
                else:
                    count = 0 if render else int(views.view_counts[index]) * (1 + recipe.mirror)
                if count and total + (size := int(count * view_bytes) + 1024) <= bound:
                    files.add((index, render))
                    total += size
        return files, total

    def _key(self) -> str:
        """What decides the files' contents. Runs that differ in their heads, losses or length share them."""
        recipe, config, views = self.batches.recipe, self.model.config, self.batches.views
        seed = recipe.seed if any(map(self.batches.draws_afresh, range(len(views)))) else None
        return fingerprint_of(
            CACHE_VERSION,
            weights_key(self.model.encoder),
            [config.encoder, config.blocks, config.mean, config.std, self.method.reads_embedding],
            [views.fingerprint, self.batches.grid, *self.model.map_shape],
            [seed, recipe.views_per_object, recipe.same_rotation, recipe.mirror, recipe.pool is None],
            [str(compute_dtype(self.model.device, recipe.precision)), self.in_int8],
        )


def _write(path: Path, sample: Sample) -> None:
    content = save({name: values.contiguous() for name, values in sample.items()})
    with atomic_path(path) as partial:
        partial.write_bytes(content + _checksum(content))


def _read(path: Path) -> Sample | None:
    """None if the file is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    content = stored[:-CHECKSUM_BYTES]
    return load(content) if content and stored[-CHECKSUM_BYTES:] == _checksum(content) else None


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(CHECKSUM_BYTES, "big")
