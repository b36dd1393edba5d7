"""Places in a frame at which the object may be: those of the frame's own regions that are most like the templates."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from scipy import ndimage
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, grid_sample, interpolate, normalize

from capsie_hub.pose.cameras.geometry import Photograph, Place, Window
from capsie_hub.pose.search.regions import STEP, Regions, means_by_label, superpixels
from capsie_hub.pose.target.colours import FrameColours, opponent_colours
from capsie_hub.pose.target.network import Network
from capsie_hub.pose.target.prepared import WORDS, Target

MERGING_CHANNELS = 96  # the tokens' strongest principal components
# A hierarchy is made for each. Tokens alone keep a printed object whole, and colour finds the borders of a plain one.
COLOUR_WEIGHTS = (0, 4)
SAME_BOX = 0.55  # an intersection over union
LARGE_AREAS = (0.1, 0.3)  # of the frame. The best region that is larger than each is always looked at
USUAL_AREA = 0.008  # of the frame
CROP_WEIGHT = 70  # of the words' likeness in a region's crop, beside the region's own score


class FrameTokens:
    """A frame's regions and their tokens, which are encoded once and serve for any object."""

    def __init__(self, network: Network, photograph: Photograph, count: int) -> None:
        image = photograph.image
        scale = math.sqrt(count / (image.width * image.height))
        columns, rows = (min(max(round(scale * length), 1), count) for length in image.size)
        resized = image.resize(
            (network.patch * columns, network.patch * rows), Image.Resampling.BICUBIC, reducing_gap=2
        )
        self.photograph = photograph
        self.colours = FrameColours(image.resize((STEP * columns, STEP * rows), Image.Resampling.BOX))
        colours = opponent_colours(self.colours.pixels)
        labels = superpixels(colours)
        self.superpixel_colours = means_by_label(colours, labels)

        centres = means_by_label(np.moveaxis(np.indices(labels.shape)[::-1], 0, 2) + 0.5, labels) / labels.shape[::-1]
        grid = torch.from_numpy(2 * centres - 1).float()[None, None]
        maps = network.locating_tokens(np.array(resized)).permute(2, 0, 1)[None]
        tokens = grid_sample(maps, grid, padding_mode="border", align_corners=False)[0, :, 0].T
        self._mean = tokens.mean(0)
        centred = tokens - self._mean
        variances, axes = torch.linalg.eigh(centred.T @ centred / len(centred))
        self._whitening = axes * (variances.abs() + variances.mean() + 1e-6).rsqrt()
        self._tokens = self._whitened(tokens)
        strongest = normalize(self._tokens[:, -MERGING_CHANNELS:]).numpy()
        features = [np.hstack([strongest, weight * self.superpixel_colours]) for weight in COLOUR_WEIGHTS]
        self.regions = Regions(labels, features)
        self.boxes = self.regions.boxes * np.tile(np.divide(image.size, labels.shape[::-1]), 2)  # in the photograph

    def cosines(self, words: Tensor) -> np.ndarray:
        """(superpixels, N) for (N, channels) tokens, less each one's mean over the frame."""
        return ((self._tokens - self._tokens.mean(0)) @ self._whitened(words).T).numpy()

    def _whitened(self, tokens: Tensor) -> Tensor:
        """What is common in this frame counts for less."""
        return normalize((tokens - self._mean) @ self._whitening, dim=-1)


def locate(target: Target, frame: FrameTokens) -> list[tuple[Place, float]]:
    """Places with their log odds, best first. The model looks closer at the best regions, to box and to rank them."""
    scores = region_scores(target, frame)
    spans = (frame.boxes[:, 2:] - frame.boxes[:, :2]).max(1) / frame.photograph.intrinsics[0, 0]
    chosen = _shortlist(frame, scores, _is_possible_span(target, frame, spans), target.settings.windows)
    regions = [frame.photograph.place(tuple(box)) for box in frame.boxes[chosen]]
    boxed, likenesses = box_objects(target, frame, [region.window for region in regions])
    spans = np.array([place.window.tan_half_fov * place.sides.max() for place in boxed])
    is_possible = _is_possible_span(target, frame, spans)
    odds = scores[chosen] + CROP_WEIGHT * likenesses
    return [((boxed if is_possible[index] else regions)[index], float(odds[index])) for index in np.argsort(-odds)]


def region_scores(target: Target, frame: FrameTokens) -> np.ndarray:
    """Log odds of being the object. The weights were chosen on 19 photographs, and hold on rendered scenes.

    A region scores if it holds all of some templates' words. It loses if what surrounds it is like them too, since it
    is then only a part of the object. Roll plays no part.
    """
    regions = frame.regions
    cosines = frame.cosines(target.words.flatten(0, 1))
    scores = 50 * _likeness(regions.maxima(cosines)) - 20 * regions.means_around(cosines.max(1))
    scores += 3.6 * regions.fills - 0.7 * regions.sides_on_border
    # A larger region holds more words by chance, and a smaller one has too few tokens to judge by.
    scores -= 0.7 * np.log(regions.shares / USUAL_AREA).clip(max=3) ** 2
    if target.shape.has_colours_in(frame.photograph):
        by_pixel = frame.colours.chances(target.histogram, frame.colours.pixels).numpy()
        chances = means_by_label(by_pixel[..., None], regions.labels)[:, 0]
        scores += 18 * regions.means(chances) - 11 * regions.means_around(chances)
        scores -= 4.7 * np.linalg.norm(regions.means(frame.superpixel_colours) - target.mean_colour, axis=1)
    return np.asarray(scores)


def box_objects(target: Target, frame: FrameTokens, windows: Sequence[Window]) -> tuple[list[Place], np.ndarray]:
    """The object in each window, by the model's mask and the mesh's colours, and each window's likeness to it."""
    network = target.network
    crops = np.stack([frame.photograph.crop(window, network.size) for window in windows])
    features = network.features(crops)
    by_colour = adaptive_avg_pool2d(frame.colours.chances(target.histogram, crops), network.cells).flatten(1)
    places = list(map(_foreground_place, windows, features.foreground + by_colour))
    tokens = normalize(features.tokens[..., network.locating_channels].flatten(1, 2), dim=2)
    return places, _likeness((tokens @ normalize(target.words.flatten(0, 1)).T).amax(1).numpy())


def _likeness(cosines: np.ndarray) -> np.ndarray:
    """From the (N, words) cosines of each word's best match, wherever it lies, to the mean of three templates."""
    return np.asarray(np.sort(cosines.reshape(len(cosines), -1, WORDS).mean(2))[:, -3:].mean(1))


def _is_possible_span(target: Target, frame: FrameTokens, spans: np.ndarray) -> np.ndarray:
    """For boxes' longer sides in focal lengths, given the range of distances, and that half may be hidden."""
    nearest, furthest = frame.photograph.distances
    least = np.median(np.ptp(target.shape.hull, axis=0))
    return np.asarray((spans * (nearest - 1) < 2.4) & (spans * furthest > least / 2))


def _shortlist(frame: FrameTokens, scores: np.ndarray, is_possible: np.ndarray, count: int) -> list[int]:
    """The best regions with distinct boxes."""
    order = np.argsort(-scores, kind="stable")
    order = order[is_possible[order]] if is_possible.any() else order
    boxes = frame.boxes
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    chosen: list[int] = []
    for least in (*[0] * count, *LARGE_AREAS):
        options = order[frame.regions.shares[order] > least]
        if len(options):
            chosen.append(best := int(options[0]))
            shared = np.minimum(boxes[order, 2:], boxes[best, 2:]) - np.maximum(boxes[order, :2], boxes[best, :2])
            overlaps = shared.clip(0).prod(1)
            order = order[overlaps < SAME_BOX * (areas[order] + areas[best] - overlaps)]
    return chosen


def _foreground_place(window: Window, foreground: Tensor) -> Place:
    """The box of the largest piece of the model's (cells,) mask."""
    side = math.isqrt(len(foreground))
    chances = interpolate(foreground.view(1, 1, side, side), scale_factor=4, mode="bilinear")[0, 0].numpy()
    pieces, _ = ndimage.label(chances >= 0.5 * chances.max())
    largest = np.bincount(pieces.ravel())[1:].argmax()
    rows, columns = ndimage.find_objects(pieces)[largest]
    corners = np.array([[columns.start, rows.start], [columns.stop, rows.stop]])
    return Place.around(window.rays(2 * corners / len(chances) - 1))
