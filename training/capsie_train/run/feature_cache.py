"""Batches for a frozen encoder, whose features of each view are computed once and kept on disk.

A file holds one render of a mesh, or all the stored views of an object. Files end in a checksum, and any rank makes
those that it does not find whole, so a run can stop at any moment and ranks need not share a disk. Features are rounded
to int8 whether they are stored or not, so what the cache holds never changes what a run learns.
"""

import logging
import shutil
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load, save
from torch import Tensor
from torch.utils.data import get_worker_info

from capsie_hub import CapsIE, CapsIEError
from capsie_hub.layers.precision import autocast, compute_dtype
from capsie_hub.store.files import atomic_path, cache_folder
from capsie_train.data.loading import read_ahead
from capsie_train.data.views.fingerprints import fingerprint_of
from capsie_train.data.views.view_set import GEOMETRY_CHANNELS
from capsie_train.evaluation.features.cache import weights_key
from capsie_train.methods import Method
from capsie_train.methods.batches import Batch, Sample, Slot, StepBatches, to_device
from capsie_train.run.int8 import runs_int8, with_int8_encoder

CACHE_VERSION = 2  # part of the key, so other versions' files are never read
CPU_BATCH = 64
GPU_BATCH = 256
VIEWS_AHEAD = 512  # a GPU encodes at once all that is new in the steps that hold this many views
CHECKSUM_BYTES = 4
HELD_BYTES = 500e6  # of stored views' files, which a reader also keeps in memory, since a step takes few of their rows

logger = logging.getLogger(__name__)


class Fetched(NamedTuple):
    sample: Sample  # with features if it was cached, and otherwise with images
    path: Path | None  # where it belongs, if it is new and is to be kept
    rows: Tensor | None = None  # the views that the step uses, unless it uses all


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
            return Fetched(_rows(cached, rows), None)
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
        self._storing: Future[None] | None = None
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
                f"The cached features need {needed / 1e9:.1f} GB in {folder.parent}, which has {free / 1e9:.1f} GB "
                "free. Point CAPSIE_CACHE at a larger disk, or lower --cache-gigabytes."
            )

    def load(self, first_step: int, *, workers: int, device: torch.device) -> Iterator[Batch]:
        """A thread copies new features to the host and stores them, so that no step waits for a GPU or a disk."""
        steps = range(first_step, self.steps)
        reads = read_ahead(self.reader, steps, workers=workers, pin=device.type == "cuda")
        views = len(self.batches.slots) * self.batches.recipe.views_per_object
        depth = 1 if device.type == "cpu" else max(1, VIEWS_AHEAD // views)
        ahead: deque[list[Fetched]] = deque()
        with ThreadPoolExecutor(1) as writer:
            for step in steps:
                ahead.extend(islice(reads, depth - len(ahead)))
                if any(self.encoded not in one.sample for one in ahead[0]):
                    self._add_features([one for fetched in ahead for one in fetched], writer)
                for slot in self.batches.leaving(step):
                    if slot.render is not None:
                        writer.submit(self.reader.path(slot).unlink, missing_ok=True)
                samples = [
                    _rows({name: to_device(values, device) for name, values in one.sample.items()}, one.rows)
                    for one in ahead.popleft()
                ]
                batch = self.batches.join(samples, step).to(device)
                if batch.maps is not None:
                    scales = torch.stack([sample["scales"] for sample in samples])
                    batch = batch._replace(maps=batch.maps.float().mul_(scales))
                yield batch

    def _add_features(self, fetched: list[Fetched], writer: ThreadPoolExecutor) -> None:
        """Completes in place each sample that has only its images. Those of one file are encoded once."""
        if self._storing is not None:
            self._storing.result()  # its files may have been made while these samples waited their turn
        missing: dict[Path | int, list[Fetched]] = defaultdict(list)
        for number, one in enumerate(fetched):
            if self.encoded not in one.sample:
                one.sample.update((one.path and _read(one.path)) or {})
            if self.encoded not in one.sample:
                missing[one.path or number].append(one)
        if not missing:
            return
        new = [first for first, *_ in missing.values()]
        images = [self._take_images(one.sample) for one in new]
        counts = [len(some) for some in images]
        features = self._encode_all(images)
        self._storing = writer.submit(self._store, [(one.path, dict(one.sample)) for one in new], features, counts)
        for alike, own in zip(missing.values(), _split(features, counts), strict=True):
            for one in alike:
                one.sample.update(alike[0].sample | own)

    def _encode_all(self, images: list[Tensor]) -> Sample:
        return self._in_batches(self._encode, images)

    def _in_batches(self, encode: Callable[[Tensor], Sample], images: list[Tensor]) -> Sample:
        device = self.model.device
        if device.type == "cpu":  # an object at a time, so that its features never depend on what else is new
            batches = [batch for some in images for batch in some.split(CPU_BATCH)]
        else:
            batches = list(torch.cat([to_device(some, device) for some in images]).split(GPU_BATCH))
        with torch.no_grad(), autocast(device, compute_dtype(device, self.method.recipe.precision)):
            parts = [encode(batch) for batch in batches]
        place = device if device.type == "cuda" else "cpu"  # MPS is not safe to read from another thread
        return {name: torch.cat([part[name] for part in parts]).to(place) for name in parts[0]}

    def _store(self, samples: list[tuple[Path | None, Sample]], features: Sample, counts: list[int]) -> None:
        if not (self.can_write and any(path for path, _ in samples)):
            return
        on_host = _split({name: values.cpu() for name, values in features.items()}, counts)
        try:
            for (path, sample), own in zip(samples, on_host, strict=True):
                if path is not None:
                    _write(path, sample | own)
        except OSError as error:
            self.can_write = False
            logger.warning("%s The run goes on more slowly, computing the features that are not stored.", error)

    def _take_images(self, sample: Sample) -> Tensor:
        """The images to encode. The sample keeps only those that training needs."""
        images = sample["images"]
        sample["images"] = images[:, :0, :0]
        return images

    def _encode(self, images: Tensor) -> Sample:
        model = self.encoding_model
        features = self.method.features(model, model.normalize(images), embed=self.method.reads_embedding)
        maps = features.maps.float().permute(0, 2, 3, 1)
        scales = maps.abs().amax((1, 2), keepdim=True).clamp_min(1e-12) / 127  # for each view and channel
        return {
            "maps": (maps / scales).round().to(torch.int8),
            "scales": scales,
            "embedding": features.embedding.float(),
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
            weights_key(self.model.encoder) if recipe.freezes_encoder else None,
            [config.encoder, config.blocks, config.mean, config.std, self.method.reads_embedding],
            [views.fingerprint, self.batches.grid, *self.model.map_shape],
            [seed, recipe.views_per_object, recipe.same_rotation, recipe.mirror, recipe.pool is None],
            [str(compute_dtype(self.model.device, recipe.precision)), self.in_int8],
        )


def _rows(sample: Sample, rows: Tensor | None) -> Sample:
    if rows is None:
        return sample
    rows = to_device(rows, sample["rotations"].device)
    return {name: values.index_select(0, rows) for name, values in sample.items()}


def _split(features: Sample, counts: list[int]) -> list[Sample]:
    """By object. A teacher's labels have fewer rows than there are pictures, but the same share of each object's."""
    columns = [values.split([count * len(values) // sum(counts) for count in counts]) for values in features.values()]
    return [dict(zip(features, rows, strict=True)) for rows in zip(*columns, strict=True)]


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
