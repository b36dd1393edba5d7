"""What a model extracts from each picture, once, for any number of matches."""

import copy
import math
from collections.abc import Iterable, Iterator
from typing import Any, cast

import torch
from torch import Tensor

from capsie_hub.errors import CapsIEError
from capsie_hub.images.batches import ImageBatch
from capsie_hub.layers.architecture import Architecture
from capsie_hub.layers.precision import Precision
from capsie_hub.matching.provenance import inherit_origin, note_origin
from capsie_hub.matching.running import run_batches


class ViewFeatures:
    """The features of N pictures, as `CapsIE.extract` returns them. An output that the model lacks is None.

    An index, a slice, a list of indices or a boolean mask selects pictures, and the result keeps its batch axis.
    A selection shares the memory of the whole until an output is read, so `views[rows]` is cheap for any `rows`.
    The dense outputs lie on a grid of h x w cells over each crop, and their vectors have the camera's axes.
    """

    def __init__(
        self,
        embedding: Tensor,
        activations: Tensor | None,
        poses: Tensor | None,
        cells: Tensor | None = None,
        boxes: Tensor | None = None,
    ) -> None:
        self._stored = {"embedding": embedding, "activations": activations, "poses": poses}
        self._stored |= {"cells": cells, "boxes": boxes}
        if any(values is not None and len(values) != len(embedding) for values in self._stored.values()):
            raise CapsIEError("The features' outputs differ in length. Pass what extract or encode returned.")
        self._rows: Tensor | None = None

    def __len__(self) -> int:
        return len(self.embedding if self._rows is None else self._rows)

    def __getitem__(self, index: Any) -> "ViewFeatures":
        rows = torch.arange(len(self)) if self._rows is None else self._rows
        chosen = copy.copy(self)
        chosen._rows = rows[list(range(len(self))[index]) if isinstance(index, slice) else index].reshape(-1)
        return chosen

    def __repr__(self) -> str:
        return f"ViewFeatures of {len(self)} pictures"

    def split(self, size: int) -> Iterator["ViewFeatures"]:
        """Selections of at most `size` pictures. As with a tensor, there is one even if it is empty."""
        return (self[rows] for rows in torch.arange(len(self)).split(size))

    @property
    def embedding(self) -> Tensor:
        """(N, D), as from `CapsIE.embed`."""
        embedding = self._read("embedding")
        inherit_origin(embedding, cast(Tensor, self._stored["embedding"]))
        return embedding

    @property
    def activations(self) -> Tensor:
        """(N, C), as from `CapsIE.activations`."""
        return self._read("activations")

    @property
    def poses(self) -> Tensor:
        """(N, C, 4, 4), as from `CapsIE.poses`."""
        return self._read("poses")

    @property
    def boxes(self) -> Tensor:
        """(N, 4): each crop's left, top, right and bottom in the upright picture's pixels. Padding lies outside."""
        return self._read("boxes")

    @property
    def cells(self) -> Tensor | None:
        """(N, h * w, 56): the dense outputs, packed as the pair stage reads them."""
        return self._read("cells")

    @property
    def masks(self) -> Tensor | None:
        """(N, h, w) in 0..1: where the object is."""
        return self._dense(0)

    @property
    def positions(self) -> Tensor | None:
        """(N, h, w, 3): each cell's surface point, from the object's centre, in half widths of the crop."""
        return self._dense(slice(2, 5))

    @property
    def normals(self) -> Tensor | None:
        """(N, h, w, 3): the surface's normal, shorter where the model is unsure."""
        return self._dense(slice(5, 8))

    @property
    def descriptors(self) -> Tensor | None:
        """(N, h, w, 48), of unit length: alike for one surface point in any view."""
        return self._dense(slice(8, None))

    def _read(self, name: str) -> Tensor:
        values = self._stored[name]
        return cast(Tensor, values if values is None or self._rows is None else values[self._rows])

    def _dense(self, channels: int | slice) -> Tensor | None:
        if (cells := self.cells) is None:
            return None
        side = math.isqrt(cells.shape[1])
        return cells.unflatten(1, (side, side))[..., channels]


def extract_features(model: Architecture, batches: Iterable[ImageBatch], precision: Precision = "full") -> ViewFeatures:
    """The joined features of batches from `model_batches`."""
    boxes = [torch.zeros(0, 4)]

    def pixels() -> Iterator[Tensor]:
        for batch in batches:
            boxes.append(batch.boxes)
            yield batch.pixels

    embedding, activations, poses, cells = run_batches(model, pixels(), view_outputs, precision)
    assert embedding is not None
    note_origin(embedding, model)
    return ViewFeatures(embedding, activations, poses, cells, torch.cat(boxes))


def view_outputs(model: Architecture, batch: Tensor) -> list[Tensor | None]:
    """The embedding, activations, poses and cells of a normalised batch."""
    features = model.features(batch)
    invariant, poses, cells = model.projector.for_pairs(*features)
    return [features.embedding, invariant if model.config.has_capsules else None, poses, cells]
