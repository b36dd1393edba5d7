"""An index of images, searched for the same object or for that object turned."""

import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from capsie_hub.errors import CapsIEError
from capsie_hub.gallery.vector_blocks import (
    BLOCK_ROWS,
    Block,
    append_rows,
    best_of_groups,
    largest_products,
    merge_batches,
    take_rows,
)
from capsie_hub.images import Images
from capsie_hub.layers.precision import resolve_device
from capsie_hub.matching.provenance import is_from_another
from capsie_hub.matching.running import in_eval_mode, model_batches
from capsie_hub.model import CapsIE, Encoding, checked_model
from capsie_hub.rotation_search import search_rotations
from capsie_hub.rotations import RotationLike, as_quaternions, turn
from capsie_hub.store.checkpoint import load_model
from capsie_hub.store.storage import RESTORE, read_manifest, write_folder

Key = str | int | float | tuple["Key", ...]

# Held only while entries are appended or merged. It is shared by all galleries so that they can be pickled.
_changing = threading.RLock()


class Hits(NamedTuple):
    """For each query, its best entries first."""

    indices: Tensor  # (N, k): places in the gallery, in order of adding
    scores: Tensor  # (N, k): cosines
    keys: list[list[Key]]
    orientations: Tensor | None  # (N, k, 4) xyzw, object to camera: the query's, as judged from each hit


class _Entries(NamedTuple):
    """What a gallery held at one moment. Later additions do not change it."""

    size: int
    blocks: list[Block]
    rotations: Tensor | None


class Gallery:
    """Exact search among images. Wherever it takes images, it also takes what `model.encode` returned for them.

    Threads may add to, search and save one gallery at the same time.
    """

    def __init__(
        self,
        model: CapsIE,
        images: Images | Encoding = (),
        *,
        keys: Iterable[Any] | None = None,
        rotations: RotationLike | None = None,
        crop: bool = False,
    ) -> None:
        self.model = model = checked_model(model)
        self.keys: list[Key] = []
        self._rotations: list[Tensor] = []
        self._blocks: list[Block] = []
        self._unmerged: deque[Block] = deque()  # added since the blocks were last read
        self._widths = {name: rows.shape[1] for name, rows in self._columns(model.encode([])).items()}
        self.add(images, keys=keys, rotations=rotations, crop=crop)

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def rotations(self) -> Tensor | None:
        """(len, 4) xyzw: each entry's object-to-camera rotation, if they were given."""
        return self._entries().rotations

    def add(
        self,
        images: Images | Encoding,
        *,
        keys: Iterable[Any] | None = None,
        rotations: RotationLike | None = None,
        crop: bool = False,
    ) -> None:
        """Add all of the images or, after an error, none.

        `keys` has one for each image, or is one string for all; by default, a file's path or else the entry's index.
        `rotations` are the views' object-to-camera rotations, which a gallery has for every entry or for none.
        """
        given = None if keys is None or isinstance(keys, str) else _as_keys(keys)
        quaternions = None if rotations is None else as_quaternions(rotations, name="rotations")
        self._check_rotations(quaternions)  # before the work, and again after it in case another thread came first

        blocks: list[Block] = []
        names: list[str | None] = []
        for encoding, batch_names in self._encodings(images, crop):
            append_rows(blocks, self._checked_columns(encoding))
            names += batch_names
        if given is not None and len(given) != len(names):
            raise CapsIEError(f"keys holds {len(given)} keys for {len(names)} images. Pass one for each.")
        if not names:
            return
        if quaternions is not None:
            quaternions = as_quaternions(quaternions, len(names), name="rotations")
        with _changing:
            self._check_rotations(quaternions)
            if given is None:
                given = [name or index for index, name in enumerate(names, len(self))]
            self.keys += [keys] * len(names) if isinstance(keys, str) else given
            self._unmerged += blocks
            self._rotations += [] if quaternions is None else [quaternions]

    def search(
        self,
        queries: Images | Encoding,
        *,
        rotation: RotationLike | None = None,
        k: int = 5,
        groups: Iterable[Any] | None = None,
        crop: bool = False,
    ) -> Hits:
        """The k entries, or all if there are fewer, whose embeddings are most like each query's.

        With `rotation`, as `model.predict` takes it, those whose poses are most like the query's after that rotation.
        With `groups`, a label for each entry, only the best entry of each label counts.
        """
        if not isinstance(k, Integral) or k < 1:
            raise CapsIEError(f"k is {k!r}; choose a whole number of at least 1.")
        if not len(self):
            raise CapsIEError("The gallery is empty. Add images before searching.")
        encoding = self._own(queries, crop) if isinstance(queries, Encoding) else self.model.encode(queries, crop=crop)
        columns = self._checked_columns(encoding)
        poses = self.model.comparable(encoding.poses)
        if rotation is None:
            column, targets = "embedding", columns["embedding"]
        else:
            column, targets = "poses", normalize(self.model.predict(poses, rotation).flatten(1))
        entries = self._entries()
        if groups is None:
            scores, indices = largest_products(entries.blocks, column, targets, int(k))
        else:
            scores, indices = best_of_groups(entries.blocks, column, targets, int(k), _numbered(groups, entries.size))
        keys = [[self.keys[index] for index in row] for row in indices.tolist()]
        return Hits(indices, scores, keys, self._orientations(entries, poses, indices))

    def save(self, folder: str | Path, *, overwrite: bool = False) -> Path:
        """Write the entries together with the model, so that they outlive any change of its weights elsewhere."""
        entries = self._entries()
        tensors = self.model.state_dict()
        for number, block in enumerate(entries.blocks):
            tensors |= {f"gallery.{name}.{number}": rows for name, rows in block.items()}
        if entries.rotations is not None:
            tensors["gallery.rotations"] = entries.rotations
        fields = {
            "model": self.model.config.to_dict(),
            "widths": self._widths,
            "has_rotations": entries.rotations is not None,
            "keys": self.keys[: entries.size],
        }
        return write_folder(folder, "gallery", fields, tensors, overwrite=overwrite)

    @classmethod
    def load(cls, folder: str | Path, *, device: str | torch.device = "cpu") -> "Gallery":
        """The saved gallery, with its model on `device`."""
        target = resolve_device(device)
        manifest = read_manifest(folder, "gallery")
        keys = _as_keys(manifest.field("keys", list), str(manifest.path))
        widths = manifest.field("widths", dict)
        sizes = [min(BLOCK_ROWS, len(keys) - start) for start in range(0, len(keys), BLOCK_ROWS)]
        shapes = {f"gallery.{name}.{n}": (size, widths[name]) for n, size in enumerate(sizes) for name in widths}
        if manifest.field("has_rotations", bool):
            shapes["gallery.rotations"] = (len(keys), 4)
        model, tensors = load_model(CapsIE, manifest, shapes)
        gallery = cls(model.to(target))
        if widths != gallery._widths or any(tensor.dtype != torch.float32 for tensor in tensors.values()):
            raise CapsIEError(f"The entries in {folder} do not fit the model saved with them. {RESTORE}")
        gallery.keys = keys
        gallery._rotations = [tensors["gallery.rotations"]] if "gallery.rotations" in tensors else []
        gallery._blocks = [{name: tensors[f"gallery.{name}.{n}"] for name in widths} for n in range(len(sizes))]
        return gallery

    def _entries(self) -> _Entries:
        with _changing:
            merge_batches(self._blocks, self._unmerged)
            if len(self._rotations) > 1:
                self._rotations = [torch.cat(self._rotations)]
            return _Entries(len(self), list(self._blocks), self._rotations[0] if self._rotations else None)

    def _check_rotations(self, quaternions: Tensor | None) -> None:
        with _changing:
            if len(self) and (quaternions is not None) != bool(self._rotations):
                have, fix = ("have", "Pass rotations=") if quaternions is None else ("have no", "Leave rotations out")
                raise CapsIEError(f"The entries of this gallery {have} rotations, and new ones must match. {fix}.")

    def _own(self, encoding: Encoding, crop: bool) -> Encoding:
        if crop:
            raise CapsIEError("An encoding cannot be cropped. Pass crop=True to the model's encode instead.")
        if is_from_another(encoding.embedding, self.model):
            raise CapsIEError("The encoding comes from a model with other weights. Use the gallery's model.encode.")
        return encoding

    def _encodings(self, images: Images | Encoding, crop: bool) -> Iterator[tuple[Encoding, list[str | None]]]:
        if not isinstance(images, Encoding):
            for batch in model_batches(self.model, images, crop=crop):
                yield self.model.encode(batch.pixels), batch.names
            return
        for start in range(0, len(self._own(images, crop).embedding), BLOCK_ROWS):
            part = Encoding._make(None if values is None else values[start : start + BLOCK_ROWS] for values in images)
            yield part, [None] * len(part.embedding)

    def _columns(self, encoding: Encoding) -> Block:
        """Unit vectors to search. The poses' lengths are kept too, since a predictor need not be linear."""
        columns = {"embedding": normalize(encoding.embedding.detach().to("cpu", torch.float32))}
        if self.model.predictor is not None and encoding.poses is not None:
            poses = self.model.comparable(encoding.poses.detach().to("cpu", torch.float32)).flatten(1)
            columns |= {"poses": normalize(poses), "pose_length": poses.norm(dim=1, keepdim=True)}
        return columns

    def _checked_columns(self, encoding: Encoding) -> Block:
        if encoding.embedding.ndim != 2:
            raise CapsIEError("The encoding has no batch axis. Pass what the gallery's model.encode returns.")
        columns = self._columns(encoding)
        count = len(encoding.embedding)
        if any(name not in columns or columns[name].shape != (count, width) for name, width in self._widths.items()):
            raise CapsIEError("The encoding has other shapes than this model's. Use the gallery's model.encode.")
        if not all(rows.sum().isfinite() for rows in columns.values()):
            raise CapsIEError("The encoding holds NaN or infinity. Check the model's weights and dtype.")
        return columns

    def _orientations(self, entries: _Entries, query_poses: Tensor, indices: Tensor) -> Tensor | None:
        """Each hit's rotation, followed by the predictor's estimate of the rotation from the hit to the query."""
        if entries.rotations is None:
            return None
        orientations = entries.rotations[indices]
        device = self.model.device
        k = indices.shape[1]
        if self.model.predictor is None or not len(indices):
            return orientations
        predictor = in_eval_mode(self.model.predictor)
        step = max(1, BLOCK_ROWS // k)
        query_poses = query_poses.expand(len(indices), *query_poses.shape[1:])  # one query may have many rotations
        for rows, poses, out in zip(*(part.split(step) for part in (indices, query_poses, orientations)), strict=True):
            unit, length = (take_rows(entries.blocks, name, rows.flatten()) for name in ("poses", "pose_length"))
            targets = poses.repeat_interleave(k, dim=0).to(device)
            turns = search_rotations(predictor, (unit * length).view(targets.shape).to(device), targets).rotations
            out.copy_(turn(out, turns.cpu().view_as(out), self.model.config.frame))
        return orientations


def _numbered(groups: Iterable[Any], entries: int) -> Tensor:
    labels = _as_keys(groups, "groups")
    if len(labels) != entries:
        raise CapsIEError(f"groups holds {len(labels)} labels for {entries} entries. Pass one for each.")
    numbers: dict[Key, int] = {}
    return torch.tensor([numbers.setdefault(label, len(numbers)) for label in labels])


def _as_keys(keys: Iterable[Any], name: str = "keys") -> list[Key]:
    """Plain values, which come back from a saved gallery as they went in."""
    if not isinstance(keys, Iterable) or isinstance(keys, set | frozenset | bytes):
        raise CapsIEError(f"{name} is of type {type(keys).__name__}. Pass a list with one key for each image.")
    plain: list[Key] = []
    for key in keys:
        key = key.tolist() if isinstance(key, np.generic | np.ndarray | Tensor) else key
        key = os.fspath(key) if isinstance(key, os.PathLike) else key
        if not isinstance(key, str | int | float | tuple | list):
            raise CapsIEError(f"{name} holds a {type(key).__name__}. Use strings, numbers, paths or tuples of those.")
        plain.append(tuple(_as_keys(key, name)) if isinstance(key, tuple | list) else key)
    return plain
