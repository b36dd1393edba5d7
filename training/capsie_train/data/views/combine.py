"""View sets made of other view sets."""

from collections.abc import Sequence

import numpy as np

from capsie_hub.errors import CapsIEError
from capsie_train.data.views.fingerprints import fingerprint_of
from capsie_train.data.views.view_set import Views, ViewSet


class Subset(ViewSet):
    def __init__(self, whole: ViewSet, indices: Sequence[int] | np.ndarray, max_views: int | None) -> None:
        if max_views is not None and max_views < 1:
            raise CapsIEError(f"max_views is {max_views}. Give 1 or more, or None for all views.")
        self._whole = whole
        self._indices = np.arange(len(whole))[np.asarray(indices)] if len(indices) else np.zeros(0, np.int64)
        self.names = [whole.names[index] for index in self._indices]
        self.labels = whole.labels[self._indices]
        self.classes = whole.classes
        self.view_counts = whole.view_counts[self._indices].clip(0, max_views)
        self._capped = max_views is not None
        chosen = self._indices.tolist(), self.view_counts.tolist()
        self.fingerprint = fingerprint_of(whole.fingerprint, *chosen)

    def read(self, index: int, views: Sequence[int] | None = None) -> Views:
        kept = range(int(self.view_counts[index]))
        return self._whole.read(int(self._indices[index]), list(kept) if views is None else [kept[v] for v in views])

    def sample(self, index: int, count: int, rng: np.random.Generator, *, same_rotation: bool = False) -> Views:
        if self._capped and not same_rotation:
            return super().sample(index, count, rng)
        return self._whole.sample(int(self._indices[index]), count, rng, same_rotation=same_rotation)

    def draws_afresh(self, index: int) -> bool:
        return not self._capped and self._whole.draws_afresh(int(self._indices[index]))


class Joined(ViewSet):
    """Several sources in a row. Classes of the same name are one class."""

    def __init__(self, parts: Sequence[ViewSet]) -> None:
        self._parts = list(parts)
        self._starts = np.cumsum([0] + [len(part) for part in parts])
        self.names = [name for part in parts for name in part.names]
        self.classes = list(dict.fromkeys(name for part in parts for name in part.classes))
        rank = {name: label for label, name in enumerate(self.classes)}
        # The final -1 is where the label -1 lands.
        self.labels = np.concatenate(
            [np.array([*(rank[name] for name in part.classes), -1], np.int64)[part.labels] for part in parts]
        )
        self.view_counts = np.concatenate([part.view_counts for part in parts])
        self.fingerprint = fingerprint_of(*(part.fingerprint for part in parts))

    def read(self, index: int, views: Sequence[int] | None = None) -> Views:
        part, inner = self._locate(index)
        return part.read(inner, views)

    def sample(self, index: int, count: int, rng: np.random.Generator, *, same_rotation: bool = False) -> Views:
        part, inner = self._locate(index)
        return part.sample(inner, count, rng, same_rotation=same_rotation)

    def draws_afresh(self, index: int) -> bool:
        part, inner = self._locate(index)
        return part.draws_afresh(inner)

    def _locate(self, index: int) -> tuple[ViewSet, int]:
        index = range(len(self))[index]
        number = int(np.searchsorted(self._starts, index, side="right")) - 1
        return self._parts[number], index - int(self._starts[number])


def subset(view_set: ViewSet, indices: Sequence[int] | np.ndarray, max_views: int | None = None) -> ViewSet:
    """The given objects, in that order, each with at most its first `max_views` views."""
    return Subset(view_set, indices, max_views)
