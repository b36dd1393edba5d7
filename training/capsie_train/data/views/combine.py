"""View sets made of other view sets."""

from collections.abc import Sequence

import numpy as np

from capsie_hub.errors import CapsIEError
from capsie_train.data.views.fingerprints import fingerprint_of
from capsie_train.data.views.view_set import Views, ViewSet


class Selection(ViewSet):
    """Some objects of several sets in a row. Classes of the same name are one class."""

    def __init__(self, parts: Sequence[ViewSet], indices: Sequence[int], max_views: int | None = None) -> None:
        objects = [(part, inner) for part in parts for inner in range(len(part))]
        self._objects = [objects[index] for index in indices]
        self._capped = max_views is not None
        self.names = [part.names[inner] for part, inner in self._objects]
        self.classes = list(dict.fromkeys(name for part in parts for name in part.classes))
        rank = {name: label for label, name in enumerate(self.classes)}
        # The final -1 is where the label -1 lands.
        labels = [np.array([*(rank[name] for name in part.classes), -1], np.int64)[part.labels] for part in parts]
        self.labels = np.concatenate(labels)[list(indices)]
        self.view_counts = np.concatenate([part.view_counts for part in parts])[list(indices)].clip(0, max_views)

    def read(self, index: int, views: Sequence[int] | None = None) -> Views:
        part, inner = self._objects[index]
        kept = range(int(self.view_counts[index]))
        return part.read(inner, list(kept) if views is None else [kept[view] for view in views])

    def sample(self, index: int, count: int, rng: np.random.Generator, *, same_rotation: bool = False) -> Views:
        if self._capped and not same_rotation:
            return super().sample(index, count, rng)
        part, inner = self._objects[index]
        return part.sample(inner, count, rng, same_rotation=same_rotation)

    def draws_afresh(self, index: int) -> bool:
        part, inner = self._objects[index]
        return not self._capped and part.draws_afresh(inner)


def joined(parts: Sequence[ViewSet]) -> ViewSet:
    views = Selection(parts, range(sum(map(len, parts))))
    views.fingerprint = fingerprint_of(*(part.fingerprint for part in parts))
    return views


def subset(whole: ViewSet, indices: Sequence[int] | np.ndarray, max_views: int | None = None) -> ViewSet:
    """The given objects, in that order, each with at most its first `max_views` views."""
    if max_views is not None and max_views < 1:
        raise CapsIEError(f"max_views is {max_views}. Give 1 or more, or None for all views.")
    chosen = np.arange(len(whole))[np.asarray(indices)].tolist() if len(indices) else []
    views = Selection([whole], chosen, max_views)
    views.fingerprint = fingerprint_of(whole.fingerprint, chosen, views.view_counts.tolist())
    return views
