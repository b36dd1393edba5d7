"""A frame's own regions, of every size, as candidates for any object.

As in selective search (Uijlings et al., 2013), superpixels are merged until one is left, and every step is a region.
Here their likeness comes from the encoder's tokens as well as from colour.
"""

import heapq
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

STEP = 6  # pixels between the seeds of superpixels
COMPACTNESS = 0.08  # the difference in colour that counts as much as a step's distance
ROUNDS = 3


class Regions:
    """Those of one hierarchy for each set of (superpixels, D) features, without the smallest."""

    def __init__(self, labels: np.ndarray, features: Sequence[np.ndarray]) -> None:
        self.labels = labels
        self._areas = np.bincount(labels.ravel())
        pairs = _touching(labels)
        self._hierarchies = [_merges(one, self._areas, pairs) for one in features]
        self._kept: slice | np.ndarray = slice(None)
        signs = np.array([-1, -1, 1, 1])
        own = [(across.start, down.start, across.stop, down.stop) for down, across in ndimage.find_objects(labels + 1)]
        boxes = signs * self.maxima(signs * own)
        areas = self._combined(self._areas, np.add)
        is_large = ((boxes[:, 2:] - boxes[:, :2]).max(1) >= 2 * STEP) & (areas > 1.5 * STEP**2)
        self._kept = np.flatnonzero(is_large | (areas == labels.size))
        self.boxes = boxes[self._kept]  # (regions, 4) in pixels of the labels
        self.shares = areas[self._kept] / labels.size  # of the frame
        self.fills = areas[self._kept] / (self.boxes[:, 2:] - self.boxes[:, :2]).prod(1)  # of its box
        self.sides_on_border = (self.boxes == (0, 0, *labels.shape[::-1])).sum(1)

    def maxima(self, values: np.ndarray) -> np.ndarray:
        """(superpixels, ...) to (regions, ...)."""
        return self._combined(values, np.maximum)

    def means(self, values: np.ndarray) -> np.ndarray:
        """(superpixels, ...) to (regions, ...)."""
        return np.asarray((self._combined((values.T * self._areas).T, np.add).T / (self.shares * self.labels.size)).T)

    def means_around(self, values: np.ndarray) -> np.ndarray:
        """(superpixels,) to (regions,): in the rest of each one's enlarged box, or in the frame if there is no rest."""
        margins = (self.boxes[:, 2:] - self.boxes[:, :2]).sum(1, keepdims=True) // 8 + STEP // 2
        left, top, right, bottom = (self.boxes + margins * [-1, -1, 1, 1]).clip(0, 2 * self.labels.shape[::-1]).T
        pixels = values[self.labels].astype(float)
        table = np.pad(pixels.cumsum(0).cumsum(1), ((1, 0), (1, 0)))
        in_box = table[bottom, right] - table[top, right] - table[bottom, left] + table[top, left]
        areas = self.shares * self.labels.size
        around = (right - left) * (bottom - top) - areas
        return np.asarray((in_box - areas * self.means(values) + pixels.mean()) / (around + 1))

    def _combined(self, values: np.ndarray, combine: np.ufunc) -> np.ndarray:
        hierarchies = []
        for merges in self._hierarchies:
            rows = list(values)
            for first, second in merges:
                rows.append(combine(rows[first], rows[second]))
            hierarchies += rows
        return np.array(hierarchies)[self._kept]


def superpixels(colours: np.ndarray) -> np.ndarray:
    """SLIC (Achanta et al., 2012): (H, W) labels, for sides that are multiples of STEP."""
    height, width = colours.shape[:2]
    places = COMPACTNESS / STEP * np.mgrid[:height, :width]
    values = np.concatenate([colours.transpose(2, 0, 1), places], dtype=np.float32)
    seeds = np.arange(height * width // STEP**2).reshape(height // STEP, width // STEP)
    nearby = np.lib.stride_tricks.sliding_window_view(np.pad(seeds, 1, "edge"), (3, 3)).reshape(*seeds.shape, 9)
    blocks = values.reshape(5, len(seeds), STEP, -1, STEP).transpose(1, 3, 2, 4, 0).reshape(*seeds.shape, -1, 5)
    labels = np.broadcast_to(seeds[..., None], blocks.shape[:3])
    for _ in range(ROUNDS):
        centres = means_by_label(blocks, labels, seeds.size)[nearby]
        distances = np.square(centres).sum(3)[:, :, None] - 2 * blocks @ centres.swapaxes(2, 3)
        labels = np.take_along_axis(nearby, distances.argmin(3), 2)
    labels = labels.reshape(*seeds.shape, STEP, STEP).swapaxes(1, 2).reshape(height, width)
    return np.unique(labels, return_inverse=True)[1].reshape(height, width)


def means_by_label(values: np.ndarray, labels: np.ndarray, count: int = 0) -> np.ndarray:
    """(..., D) values to (labels, D)."""
    sums = [np.bincount(labels.ravel(), column.ravel(), count) for column in np.moveaxis(values, -1, 0)]
    return np.stack(sums, axis=1) / np.bincount(labels.ravel(), minlength=count).clip(1)[:, None]


def _touching(labels: np.ndarray) -> np.ndarray:
    """(N, 2): each pair of superpixels that share a border."""
    count = labels.max() + 1
    first = np.concatenate([labels[1:].ravel(), labels[:, 1:].ravel()])
    second = np.concatenate([labels[:-1].ravel(), labels[:, :-1].ravel()])
    codes = np.unique((np.minimum(first, second) * count + np.maximum(first, second))[first != second])
    return np.stack(np.divmod(codes, count), axis=1)


def _merges(features: np.ndarray, areas: np.ndarray, pairs: np.ndarray) -> list[tuple[int, int]]:
    """The two touching regions that each step joins into a new one. It is Ward's method, with less weight on size."""
    count = len(features)
    means = np.concatenate([features, features[1:]], dtype=np.float32)
    sizes = np.concatenate([areas, areas[1:]]).astype(float)

    def costs(first: np.ndarray | int, second: np.ndarray) -> list[float]:
        harmonic = 1 / (1 / sizes[first] + 1 / sizes[second])
        return list((np.square(means[first] - means[second]).sum(1) * np.sqrt(harmonic)).tolist())

    neighbours: dict[int, set[int]] = {region: set() for region in range(count)}
    for first, second in pairs.tolist():
        neighbours[first].add(second)
        neighbours[second].add(first)
    queue = list(zip(costs(*pairs.T), *pairs.T.tolist(), strict=True))
    heapq.heapify(queue)
    merges: list[tuple[int, int]] = []
    while queue:
        _, first, second = heapq.heappop(queue)
        if first not in neighbours or second not in neighbours:
            continue
        region = count + len(merges)
        merges.append((first, second))
        sizes[region] = sizes[first] + sizes[second]
        means[region] = (sizes[first] * means[first] + sizes[second] * means[second]) / sizes[region]
        around = neighbours[region] = (neighbours.pop(first) | neighbours.pop(second)) - {first, second}
        for other, cost in zip(around, costs(region, np.fromiter(around, int)), strict=True):
            neighbours[other] -= {first, second}
            neighbours[other].add(region)
            heapq.heappush(queue, (cost, other, region))
    return merges
