"""The frozen features of every view of a set, from one pass of the encoder."""

from collections.abc import Collection, Iterator

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from capsie_hub import CapsIE, CapsIEError
from capsie_hub.layers.projector import CAPSULE_GRID, CELLS
from capsie_hub.matching.running import in_eval_mode
from capsie_hub.probe.features import read_features
from capsie_train.data.loading import read_ahead
from capsie_train.data.views.view_set import LIGHT_HUE, ViewSet

VECTORS = ("embedding", "activations", "poses", "primary")
HALVES = ("invariant-half", "equivariant-half")  # of SIE's embedding
LATENT_COLUMNS = LIGHT_HUE + 1
BATCH = 64


class NonFiniteFeatures(CapsIEError):
    """The model is broken, most likely by a run that diverged."""


class Features:
    """A row for each view, object after object: the features, "rotations", and "latents" (NaN where there are none)."""

    def __init__(self, views: ViewSet, arrays: dict[str, np.ndarray]) -> None:
        self.views = views
        self.arrays = arrays  # in memory, or mapped from disk
        self.counts = torch.tensor(views.view_counts)
        self.starts = self.counts.cumsum(0) - self.counts
        self.owners = torch.arange(len(views)).repeat_interleave(self.counts)  # each row's object
        self.view_numbers = torch.arange(len(self.owners)) - self.starts[self.owners]

    def rows_of(self, index: int) -> Tensor:
        return self.starts[index] + torch.arange(int(self.counts[index]))

    def take(self, name: str, rows: Tensor) -> Tensor:
        array = self.arrays["embedding" if name in HALVES else name]
        values = torch.from_numpy(array[rows.numpy()]).float()
        return values.tensor_split([values.shape[-1] // 2], dim=-1)[HALVES.index(name)] if name in HALVES else values

    def image(self, row: int) -> np.ndarray:
        return self.views.read(int(self.owners[row]), [int(self.view_numbers[row])]).images[0]


@torch.no_grad()
def array_shapes(model: CapsIE, names: Collection[str]) -> dict[str, tuple[int, ...]]:
    """The shape of a row of each array, leaving out the features that the model lacks."""
    blank = torch.zeros(1, model.config.image_size, model.config.image_size, 3, dtype=torch.uint8)
    found = read_features(in_eval_mode(model), model.normalize(blank), names)
    return {name: tuple(v.shape[1:]) for name, v in found.items()} | {"rotations": (4,), "latents": (LATENT_COLUMNS,)}


def stored_dtype(name: str) -> np.dtype:
    return np.dtype(np.float16 if name in (CAPSULE_GRID, CELLS) else np.float32)  # the grids are most of the cache


def encode_objects(
    model: CapsIE, views: ViewSet, objects: range, names: Collection[str], *, workers: int = 0, progress: bool = False
) -> Iterator[dict[str, np.ndarray]]:
    """Each object's rows of every array."""
    model = in_eval_mode(model)
    loader = read_ahead(views.read, objects, workers=workers)
    shown = tqdm(loader, "Encoding", len(objects), leave=False, unit="object", disable=None if progress else True)
    for index, seen in zip(objects, shown, strict=True):
        with torch.no_grad():
            parts = [read_features(model, model.normalize(p), names) for p in torch.tensor(seen.images).split(BATCH)]
        rows = stored_rows(parts, views.names[index])
        latents = np.full((len(seen.images), LATENT_COLUMNS), np.nan) if seen.latents is None else seen.latents
        known = {"rotations": seen.rotations, "latents": latents[:, :LATENT_COLUMNS]}
        yield rows | {name: values.astype(np.float32) for name, values in known.items()}


def stored_rows(parts: list[dict[str, Tensor]], owner: str) -> dict[str, np.ndarray]:
    """The features of one object's views, joined, in the formats that they are kept in."""
    rows = {name: torch.cat([part[name] for part in parts]).float().cpu().numpy() for name in parts[0]}
    with np.errstate(over="ignore"):
        rows = {name: values.astype(stored_dtype(name), copy=False) for name, values in rows.items()}
    if broken := [name for name, values in rows.items() if not np.isfinite(values).all()]:
        raise NonFiniteFeatures(f"The model gives NaN or infinity in its {broken[0]} of {owner}. Check its training.")
    return rows


def features_in_memory(model: CapsIE, views: ViewSet, names: Collection[str]) -> Features:
    objects = list(encode_objects(model, views, range(len(views)), names))
    return Features(views, {name: np.concatenate([rows[name] for rows in objects]) for name in objects[0]})
