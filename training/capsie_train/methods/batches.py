"""Training batches. Each depends only on the seed and its step, so a run resumes exactly, on any number of ranks."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from capsie_train.data.loading import read_ahead
from capsie_train.distributed import gather
from capsie_train.recipe import Recipe
from capsie_train.views.view_set import Views, ViewSet


class Batch(NamedTuple):
    """One rank's objects of one step."""

    images: Tensor  # (objects, views, S, S, 3) uint8
    rotations: Tensor  # (objects, views, 4) xyzw, object to camera
    latents: Tensor  # (objects, views, 7 or 10), with no columns unless every view has them
    labels: Tensor  # (objects,)
    start: int  # where these objects begin in the global batch
    total: int  # the objects of all ranks
    progress: float  # the fraction of the run that lies behind
    in_studio: Tensor | None = None  # (objects,) bool: seen in the 3DIEBench scene. None counts as one scene for all
    objects: Tensor | None = None  # (objects,): their numbers in the data

    def to(self, device: torch.device) -> "Batch":
        return Batch._make(v.to(device, non_blocking=True) if isinstance(v, Tensor) else v for v in self)

    def gather(self, local: Tensor) -> Tensor:
        """A tensor with a row for each of this rank's objects, joined with those of the other ranks."""
        return gather(local, self.start, self.total)

    def own(self, gathered: Tensor) -> Tensor:
        """This rank's rows of a tensor over the global batch."""
        return gathered[self.start : self.start + len(self.images)]


class StepBatches:
    """Walks through one shuffle of the objects after another, so that no step is short."""

    def __init__(self, views: ViewSet, recipe: Recipe, slots: range) -> None:
        self.views, self.recipe, self.slots = views, recipe, slots
        self.steps = recipe.total_steps(len(views))

    def __getitem__(self, step: int) -> Batch:
        recipe, objects, samples, in_studio = self.recipe, [], [], []
        for slot in self.slots:
            epoch, place = divmod(step * recipe.objects_per_step + slot, len(self.views))
            objects.append(int(_shuffle(recipe.seed, epoch, len(self.views))[place]))
            rng = np.random.default_rng([recipe.seed, 1, step, slot])
            sample = self.views.sample(objects[-1], recipe.views_per_object, rng, same_rotation=recipe.same_rotation)
            in_studio.append(sample.latents is not None)
            samples.append(mirrored(sample) if recipe.mirror and rng.random() < 0.5 else sample)
        rotations = np.stack([sample.rotations for sample in samples])
        latents = [rotations[0, :, :0] if sample.latents is None else sample.latents for sample in samples]
        shared_columns = min(values.shape[1] for values in latents)
        return Batch(
            images=torch.from_numpy(np.stack([sample.images for sample in samples])),
            rotations=torch.from_numpy(rotations),
            latents=torch.from_numpy(np.stack([values[:, :shared_columns] for values in latents])),
            labels=torch.from_numpy(self.views.labels[objects]),
            start=self.slots.start,
            total=recipe.objects_per_step,
            progress=step / self.steps,
            in_studio=torch.tensor(in_studio),
            objects=torch.tensor(objects),
        )

    def load(self, first_step: int, *, workers: int, device: torch.device) -> Iterator[Batch]:
        loader = read_ahead(self.__getitem__, range(first_step, self.steps), workers=workers, pin=device.type == "cuda")
        return (batch.to(device) for batch in loader)


def mirrored(views: Views) -> Views:
    """The views of the object's mirror image: with M = diag(-1, 1, 1), R becomes M R M. No latents describe them."""
    return Views(views.images[:, :, ::-1], views.rotations * np.array([1, -1, -1, 1], dtype=np.float32))


@lru_cache(maxsize=2)
def _shuffle(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(count)
