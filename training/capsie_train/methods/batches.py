"""Training batches. Each depends only on the seed and its step, so a run resumes exactly, on any number of ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from capsie_train.data.loading import read_ahead
from capsie_train.data.views.view_set import NORMAL, POSITION, Views, ViewSet
from capsie_train.distributed import gather
from capsie_train.recipe import Recipe
from capsie_train.render.cluttered.photographs import PhotographPool

Sample = dict[str, Tensor]  # some views of one object, by the names of Batch's fields; each has a row for each view


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Only a copy from pinned memory is queued without a wait for the GPU. A loader may have pinned it already."""
    if device.type == "cuda" and values.is_cpu:
        return values.pin_memory().to(device, non_blocking=True)
    return values.to(device)


class Batch(NamedTuple):
    """One rank's objects of one step."""

    images: Tensor  # (objects, views, S, S, 3) uint8; S is 0 where `maps` takes their place
    rotations: Tensor  # (objects, views, 4) xyzw, object to camera
    latents: Tensor  # (objects, views, 7 or 10), with no columns unless every view has them
    labels: Tensor  # (objects,)
    start: int  # where these objects begin in the global batch
    total: int  # the objects of all ranks
    progress: float  # the fraction of the run that lies behind
    in_studio: Tensor | None = None  # (objects,) bool: seen in the 3DIEBench scene. None counts as one scene for all
    objects: Tensor | None = None  # (objects,): their numbers in the data
    geometry: Tensor | None = None  # (objects, views, cells, 10): `Views.geometry`, averaged over each cell
    maps: Tensor | None = None  # (objects, views, height, width, channels): a frozen encoder's features
    embedding: Tensor | None = None  # (objects, views, D), with those
    # With a teacher, `images` holds photographs after each object's views, and these describe the last few pictures.
    teacher_cells: Tensor | None = None  # (objects, pictures, rows, columns, 7 + 48): geometry and descriptors
    teacher_embedding: Tensor | None = None  # (objects, pictures, D)
    step: int = 0

    def to(self, device: torch.device) -> "Batch":
        return Batch._make(to_device(v, device) if isinstance(v, Tensor) else v for v in self)

    def gather(self, local: Tensor) -> Tensor:
        """A tensor with a row for each of this rank's objects, joined with those of the other ranks."""
        return gather(local, self.start, self.total)

    def own(self, gathered: Tensor) -> Tensor:
        """This rank's rows of a tensor over the global batch."""
        return gathered[self.start : self.start + len(self.images)]


class Slot(NamedTuple):
    """One object's place in a step."""

    index: int  # type: ignore[assignment]  # the object's, in the data
    render: int | None  # which of its renders this is; None for views that are not seen again
    rng: np.random.Generator


@dataclass
class StepBatches:
    """Walks through one shuffle of the objects after another, so that no step is short.

    With `grid`, the rows and columns of a projector's cells, batches hold the renderer's geometry.
    `photographs` are those from which a teacher teaches, each folder as often as any other.
    """

    views: ViewSet
    recipe: Recipe
    slots: range
    grid: tuple[int, int] | None = None
    photographs: Sequence[PhotographPool] = ()

    def __post_init__(self) -> None:
        self.steps = self.recipe.total_steps(len(self.views))

    def __getitem__(self, step: int) -> Batch:
        return self.join([self.sample(slot) for slot in self.plan(step)], step)

    def load(self, first_step: int, *, workers: int, device: torch.device) -> Iterator[Batch]:
        loader = read_ahead(self.__getitem__, range(first_step, self.steps), workers=workers, pin=device.type == "cuda")
        return (batch.to(device) for batch in loader)

    def plan(self, step: int) -> Iterator[Slot]:
        for slot in self.slots:
            yield self._slot(step, slot, self._turn_in_pool(step, slot) if self.recipe.pool else step)

    def leaving(self, step: int) -> Iterator[Slot]:
        """The renders that drop out of the pool at this step, and that no later step uses."""
        for slot in self.slots if self.recipe.pool else ():
            turns, is_fresh = self._pool(step, slot)
            if is_fresh and turns.start > 0:
                yield self._slot(step, slot, turns.start - 1)

    def draws_afresh(self, index: int) -> bool:
        """Whether each sample of the object is new. With a teacher, stored views are picked and labelled anew."""
        return self.recipe.teacher is not None or self.views.draws_afresh(index)

    def _slot(self, step: int, slot: int, turn: int) -> Slot:
        """The object that the walk gives a slot on its turn of this number."""
        recipe = self.recipe
        epoch, place = divmod(turn * recipe.objects_per_step + slot, len(self.views))
        index = int(_shuffle(recipe.seed, epoch, len(self.views))[place])
        if (recipe.renders_per_object or recipe.pool) and self.draws_afresh(index):
            render = epoch % recipe.renders_per_object if recipe.renders_per_object else epoch
            return Slot(index, render, np.random.default_rng([recipe.seed, 2, index, render]))
        return Slot(index, None, np.random.default_rng([recipe.seed, 1, step, slot]))

    def _pool(self, step: int, slot: int) -> tuple[range, bool]:
        """The turns in a slot's own part of the pool, so that ranks share no render; and whether the last is new."""
        newest, wait = divmod(step + slot % self.recipe.pool_uses, self.recipe.pool_uses)
        size = (self.recipe.pool or 0) // self.recipe.objects_per_step
        return range(max(0, newest + 1 - size), newest + 1), wait == 0

    def _turn_in_pool(self, step: int, slot: int) -> int:
        turns, is_fresh = self._pool(step, slot)
        return turns[-1 if is_fresh else np.random.default_rng([self.recipe.seed, 3, step, slot]).integers(len(turns))]

    def sample(self, slot: Slot) -> Sample:
        recipe = self.recipe
        views = self.views.sample(slot.index, recipe.views_per_object, slot.rng, same_rotation=recipe.same_rotation)
        sample = self.as_sample(views, mirror=self.is_mirrored(slot))
        if self.photographs:
            folder = self.photographs[int(slot.rng.integers(len(self.photographs)))]
            photograph = folder.crop(views.images.shape[1], slot.rng, least=0.55, upright=0.9)
            sample["images"] = torch.cat([sample["images"], torch.from_numpy(np.array(photograph))[None]])
        return sample

    def is_mirrored(self, slot: Slot) -> bool:
        return self.recipe.mirror and slot.rng.random() < 0.5

    def as_sample(self, views: Views, *, mirror: bool) -> Sample:
        in_studio = np.full(len(views.images), views.latents is not None)
        views = mirrored(views) if mirror else views
        latents = views.rotations[:, :0] if views.latents is None else views.latents
        arrays = {"images": views.images, "rotations": views.rotations, "latents": latents, "in_studio": in_studio}
        sample = {name: torch.from_numpy(values.copy()) for name, values in arrays.items()}
        if self.grid and views.geometry is not None:
            cells = torch.nn.functional.adaptive_avg_pool2d(torch.from_numpy(views.geometry).movedim(3, 1), self.grid)
            sample["geometry"] = cells.flatten(2).mT.half()
        return sample

    def join(self, samples: Sequence[Sample], step: int) -> Batch:
        def stacked(name: str) -> Tensor | None:
            """Stored images have no geometry. Zeros, which mark no object at all, stand in and teach nothing."""
            like = next((sample[name] for sample in samples if name in sample), None)
            if like is None:
                return None
            return torch.stack([sample.get(name, like.new_zeros(()).expand_as(like)) for sample in samples])

        objects = [slot.index for slot in self.plan(step)]
        shared_columns = min(sample["latents"].shape[1] for sample in samples)
        return Batch(
            images=torch.stack([sample["images"] for sample in samples]),
            rotations=torch.stack([sample["rotations"] for sample in samples]),
            latents=torch.stack([sample["latents"][:, :shared_columns] for sample in samples]),
            labels=torch.from_numpy(self.views.labels[objects]),
            start=self.slots.start,
            total=self.recipe.objects_per_step,
            progress=step / self.steps,
            in_studio=torch.stack([sample["in_studio"][0] for sample in samples]),
            objects=torch.tensor(objects),
            geometry=stacked("geometry"),
            maps=stacked("maps"),
            embedding=stacked("embedding"),
            teacher_cells=stacked("teacher_cells"),
            teacher_embedding=stacked("teacher_embedding"),
            step=step,
        )


def mirrored(views: Views) -> Views:
    """The views of the object's mirror image: with M = diag(-1, 1, 1), R becomes M R M. No latents describe them."""
    geometry = None
    if views.geometry is not None:
        geometry = views.geometry[:, :, ::-1].copy()
        geometry[..., [POSITION.start, NORMAL.start]] *= -1
    return Views(views.images[:, :, ::-1], views.rotations * np.array([1, -1, -1, 1], dtype=np.float32), None, geometry)


@lru_cache(maxsize=16)
def _shuffle(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(count)
