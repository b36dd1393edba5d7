"""Places in a frame at which the object may be."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from scipy import ndimage
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d, interpolate, max_pool2d, normalize

from capsie_hub.pose.camera import Photograph, Place, Window
from capsie_hub.pose.network import Look, Network
from capsie_hub.pose.search.colours import FrameColours
from capsie_hub.pose.search.target import WORDS, Target

LEVELS = 3  # resized copies of the frame, each with a quarter of the last one's tokens
TILE = 32  # at most, in tokens: attention's cost grows with the square of their number
SPANS = (3, 5)  # sides, in tokens, of the squares that are scored
COLOUR_WEIGHT = 0.35  # beside the cosines of tokens
OBJECT_SIDE = 1.3  # over that of the square that best matches it
WINDOW_WEIGHT = 0.5  # of a window's score in the frame, beside its best template's


class FrameTokens:
    """A frame's tokens at several scales, which are encoded once and serve for any object."""

    def __init__(self, network: Network, photograph: Photograph, finest: int) -> None:
        self.photograph = photograph
        self.colours = FrameColours(photograph.image)
        counts = [max(finest // 4**level, 1) for level in range(LEVELS)]
        levels = [_level(network, photograph.image, count)[..., network.locating_channels] for count in counts]
        tokens = torch.cat([level.flatten(0, 1) for level in levels])
        self._mean = tokens.mean(0)
        variances, axes = torch.linalg.eigh(tokens.T.cov())
        self._whitening = axes * (variances.abs() + variances.mean() + 1e-6).rsqrt()
        self._levels = [self._whitened(level) for level in levels]

    def windows(self, words: Tensor, histogram: np.ndarray, count: int) -> list[tuple[Window, float]]:
        """The best distinct windows for (templates, WORDS, channels) tokens, with their scores. Roll plays no part."""
        whitened = self._whitened(words.flatten(0, 1))
        usual = torch.cat([level.flatten(0, 1) for level in self._levels]).mean(0) @ whitened.T
        chances = self.colours.chances(histogram, self.colours.pixels).unsqueeze(0)
        peaks = np.concatenate([self._peaks(level @ whitened.T - usual, chances) for level in self._levels])
        peaks = peaks[np.argsort(-peaks[:, 0], kind="stable")]
        chosen: list[tuple[Window, float]] = []
        while len(peaks) and len(chosen) < count:
            score, x, y, side = peaks[0]
            box = (x - side / 2, y - side / 2, x + side / 2, y + side / 2)
            chosen.append((Window.around(self.photograph.side_rays(box), margin=1.3), float(score)))
            is_apart = np.hypot(peaks[:, 1] - x, peaks[:, 2] - y) > 0.45 * np.maximum(peaks[:, 3], side)
            peaks = peaks[is_apart | (np.abs(np.log(peaks[:, 3] / side)) > 0.6)]
        return chosen

    def _whitened(self, tokens: Tensor) -> Tensor:
        """What is common in this frame counts for less."""
        return normalize((tokens - self._mean) @ self._whitening, dim=-1)

    def _peaks(self, cosines: Tensor, chances: Tensor) -> np.ndarray:
        """(N, 4) scores, centres and sides in pixels, from (rows, columns, words) cosines and chances by colour."""
        cell = np.divide(self.photograph.image.size, cosines.shape[1::-1])
        likeness = cosines.amax(2) + COLOUR_WEIGHT * adaptive_avg_pool2d(chances, (len(cosines), cosines.shape[1]))
        best_nearby = cosines.unsqueeze(0).permute(0, 3, 1, 2)
        peaks = []
        for span in SPANS:
            # A square scores if it holds all of some templates' words, and if it holds little else.
            best_nearby = max_pool2d(best_nearby, 3, 1, 1)
            by_template = best_nearby[0].permute(1, 2, 0).unflatten(2, (-1, WORDS)).mean(3)
            whole = by_template.topk(min(3, by_template.shape[2])).values.mean(2)
            scores = whole + _box_mean(likeness, span) - 0.5 * _box_mean(likeness, span + 4)
            _, rows, columns = (scores == max_pool2d(scores, 3, 1, 1)).nonzero().T.numpy()
            centres = (np.stack([columns, rows], axis=1) + 0.5) * cell
            sides = np.full(len(rows), OBJECT_SIDE * span * cell.mean())
            peaks.append(np.column_stack([scores[0].numpy()[rows, columns], centres, sides]))
        return np.concatenate(peaks)


def locate(target: Target, frame: FrameTokens) -> list[Place]:
    """Best first. The model boxes what it sees in each window, and looks again to compare it with the templates."""
    windows, scores = zip(*frame.windows(target.words, target.histogram, target.settings.windows), strict=True)
    places: list[tuple[Place, float]] = []
    for place, score in zip(box_objects(target, frame, windows), scores, strict=True):
        if not any(place.is_near(other) for other, _ in places):
            places.append((place, score))
    looks = target.network.look_through(frame.photograph, [place.window for place, _ in places])
    totals = []
    for index, (place, score) in enumerate(places):
        look = Look._make(field[index : index + 1] for field in looks)
        ranked = target.ranker.scores(look, np.zeros(1), place.sides).combined
        totals.append(ranked[target.is_allowed].max() + WINDOW_WEIGHT * score)
    return [places[index][0] for index in np.argsort(totals)[::-1]]


def box_objects(target: Target, frame: FrameTokens, windows: Sequence[Window]) -> list[Place]:
    """The object in each window, by the model's mask and the mesh's colours."""
    network = target.network
    crops = np.stack([frame.photograph.crop(window, network.size) for window in windows])
    by_colour = adaptive_avg_pool2d(frame.colours.chances(target.histogram, crops), network.cells)
    foregrounds = network.look(crops).foreground + by_colour.flatten(1)
    return [_foreground_place(*pair) for pair in zip(windows, foregrounds, strict=True)]


def _foreground_place(window: Window, foreground: Tensor) -> Place:
    """The box of the largest piece of the model's (cells,) mask."""
    side = math.isqrt(len(foreground))
    chances = interpolate(foreground.view(1, 1, side, side), scale_factor=4, mode="bilinear")[0, 0].numpy()
    pieces, _ = ndimage.label(chances >= 0.5 * chances.max())
    largest = np.bincount(pieces.ravel())[1:].argmax()
    rows, columns = ndimage.find_objects(pieces)[largest]
    corners = np.array([[columns.start, rows.start], [columns.stop, rows.stop]])
    return Place.around(window.rays(2 * corners / len(chances) - 1))


def _box_mean(values: Tensor, span: int) -> Tensor:
    return avg_pool2d(torch.nn.functional.pad(values, [span // 2] * 4, mode="replicate"), span, 1)


def _level(network: Network, image: Image.Image, count: int) -> Tensor:
    """(rows, columns, channels), with about `count` tokens whatever the picture's size and shape."""
    scale = math.sqrt(count / (image.width * image.height))
    tokens = [min(max(round(scale * length), 1), count) for length in image.size]
    across, down = (math.ceil(number / TILE) for number in tokens)
    size = (network.patch * (tokens[0] // across) * across, network.patch * (tokens[1] // down) * down)
    pixels = np.asarray(image.resize(size, Image.Resampling.BICUBIC, reducing_gap=2.0))
    tiles = np.stack([tile for row in np.split(pixels, down) for tile in np.split(row, across, axis=1)])
    maps = network.tokens(tiles, early=True).unflatten(0, (down, across))
    return maps.transpose(1, 2).flatten(2, 3).flatten(0, 1)
