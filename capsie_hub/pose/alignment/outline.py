"""Matching a rendering's outline to the photograph's edges, which fixes the distance far better than tokens do."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage
from scipy.special import softmax

from capsie_hub.pose.alignment.fitting import Matches
from capsie_hub.pose.cameras.geometry import Photograph, Window
from capsie_hub.pose.target.shape import DRAWN_SIZE, Rendering

POINTS = 160  # at most, on the outline
REACH = 6  # steps along the normal, each way
EXPECTED_STEPS = 4
SPAN = 4  # steps on each side of an edge that tell the object from the background
LEAST_VARIANCE = 0.5  # of an edge's place, in square steps
NOISE = 3  # in grey levels
FAINT_SLOPE = 0.5  # squared, in grey levels a pixel
BINS = 16  # of each colour channel
RING = 0.05  # of the window's width: the background that is sampled around the shape
OFFSETS = np.stack(np.meshgrid(np.arange(-6, 7), np.arange(-6, 7)), axis=2)
SLOPES = OFFSETS * np.exp(-np.square(OFFSETS).sum(2, keepdims=True) / (2 * 1.6**2))  # a Gaussian's derivatives


class Edges:
    """The photograph in a window, and how likely each pixel is to show the object.

    That comes from the colours inside and around `expected`, a rough (S, S) mask, and from the user's mask if any.
    In a video, `expected` is the `colour_histograms` of earlier frames instead.
    """

    def __init__(self, photograph: Photograph, window: Window, expected: np.ndarray) -> None:
        self._photograph = photograph
        self.picture = photograph.crop(window, DRAWN_SIZE)
        histograms = colour_histograms(self.picture, expected) if expected.dtype == bool else expected
        chances = (histograms[0] / histograms.sum(0))[_bins(self.picture)]
        if photograph.mask is not None:
            chances = (chances + photograph.mask.crop(window, DRAWN_SIZE) / 255) / 2
        self._layers = np.concatenate([chances[None], self.picture.transpose(2, 0, 1)], dtype=np.float32)

    def matches(self, render: Rendering, stride: float) -> Matches:
        """Where each point of the outline lies along its normal, looked for in steps of `stride` in the window."""
        places, normals, depth = _outline(render)
        steps = np.arange(-REACH - SPAN, REACH + SPAN) + 0.5
        lines = places[:, None] + stride * steps[:, None] * normals[:, None]
        pixels = ((lines + 1) * DRAWN_SIZE / 2 - 0.5).transpose(2, 0, 1)[::-1]
        chances, *colours = (ndimage.map_coordinates(layer, pixels, order=1, mode="nearest") for layer in self._layers)

        # An edge is likely where the object's colours lie inside it, others lie outside, and the colour changes fast.
        is_inner = 0.5 - 0.4 * np.tanh(np.arange(-SPAN, SPAN) + 0.5)
        nearby = sliding_window_view(chances, 2 * SPAN, axis=1)
        regions = np.log(is_inner * nearby + (1 - is_inner) * (1 - nearby)).sum(2)
        slopes = np.linalg.norm(np.diff(colours, axis=2), axis=0)[:, SPAN - 1 : SPAN + 2 * REACH]
        shifts = np.arange(-REACH, REACH + 1)
        logits = regions + 2 * np.log(slopes + NOISE) - 0.5 * (shifts / EXPECTED_STEPS) ** 2
        shares = softmax(logits, axis=1)
        near_peak = shares * (np.abs(shifts - shifts[shares.argmax(1), None]) <= 1)
        shift = near_peak @ shifts / near_peak.sum(1)
        variance = (shares * (shifts - shift[:, None]) ** 2).sum(1) + LEAST_VARIANCE

        found = places + stride * shift[:, None] * normals
        is_shown = self._photograph.shows(render.window.rays(found + stride * normals))  # the border is no edge
        matches = Matches(render.points(places, depth), found, normals[:, :, None] * normals[:, None])
        return matches.scaled(is_shown / variance)


def edge_support(picture: np.ndarray, render: Rendering) -> float:
    """1 if the picture's edges run along all of the outline, 0 if there are none or they ignore it, -1 if across it."""
    places, normals, _ = _outline(render)
    columns, rows = ((places + 1) * len(picture) / 2).astype(int).clip(0, len(picture) - 1).T
    smooth = ndimage.gaussian_filter(picture.astype(np.float32), (1.5, 1.5, 0))
    slopes = np.stack([np.gradient(smooth, axis=axis)[rows, columns] for axis in (1, 0)], axis=2)  # (N, colours, 2)
    outward = np.square(slopes @ normals[:, :, None]).sum((1, 2))
    total = np.square(slopes).sum((1, 2))
    return float(((2 * outward - total) / (total + FAINT_SLOPE)).sum() / max(len(places), 1))


def inner_edge_support(picture: np.ndarray, drawn: np.ndarray, mask: np.ndarray) -> float:
    """As `edge_support`, for the slopes of a drawn picture inside its mask. It is near 0 if there are few."""
    inside = ndimage.minimum_filter(mask, 1 + 2 * round(len(mask) / 56))

    def directions(pixels: np.ndarray) -> np.ndarray:
        """Complex, at twice each slope's angle so that its sign does not matter, and up to 1 long."""
        blur = len(mask) / 150
        down, across = np.gradient(ndimage.gaussian_filter(pixels.astype(np.float32), (blur, blur, 0)), axis=(0, 1))
        slopes = (across[inside] + 1j * down[inside]) * len(mask) / DRAWN_SIZE
        return np.asarray(np.square(slopes).sum(1) / (np.square(np.abs(slopes)).sum(1) + 1))

    expected = directions(drawn)
    return float((expected * directions(picture).conj()).real.sum() / (np.abs(expected).sum() + 0.006 * mask.size))


def colour_histograms(picture: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """(2, colours): inside the mask, which may be coarser than the picture, and around it."""
    bins = _bins(picture)
    inside = mask.repeat(len(picture) // len(mask), 0).repeat(len(picture) // len(mask), 1)
    around = ndimage.maximum_filter(inside, 1 + 2 * round(RING * len(inside))) & ~inside
    shares = [np.bincount(bins[where], minlength=BINS**3) / max(where.sum(), 1) for where in (inside, around)]
    smooth = ndimage.gaussian_filter(np.reshape(shares, (2, BINS, BINS, BINS)), (0, 0.7, 0.7, 0.7))
    return np.asarray(smooth.reshape(2, -1) + 1e-6)


def _bins(picture: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(picture // (256 // BINS), 2, 0).astype(np.intp)
    return np.asarray((red * BINS + green) * BINS + blue)


def _outline(render: Rendering) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Places along the outline, with their outward normals and depths."""
    mask = render.mask
    padded = np.pad(mask, len(SLOPES) // 2, mode="symmetric")
    nearby = sliding_window_view(padded, SLOPES.shape[:2])
    middle = len(SLOPES) // 2
    above, below, left, right = (nearby[..., middle + y, middle + x] for y, x in ((-1, 0), (1, 0), (0, -1), (0, 1)))
    rows, columns = np.nonzero(mask & ~(above & below & left & right))
    kept = slice(None, None, 1 + len(rows) // POINTS)
    rows, columns = rows[kept], columns[kept]
    normals = -np.tensordot(nearby[rows, columns], SLOPES)
    normals /= np.linalg.norm(normals, axis=1, keepdims=True) + 1e-9
    pixels = np.stack([columns, rows], axis=1) + 0.45 * normals  # from a pixel's centre to the edge, on average
    return (2 * pixels + 1) / len(mask) - 1, normals, render.depth[rows, columns]
