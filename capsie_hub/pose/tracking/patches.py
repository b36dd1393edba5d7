"""Matching small patches of an expected picture to the seen one, by normalised cross-correlation."""

import math

import numba
import numpy as np

from capsie_hub.pose.alignment.fitting import Matches
from capsie_hub.pose.target.shape import Rendering

UNKNOWN = np.float32(-1000)  # a colour that stays negative in a mean of four
CELLS = 16  # across the window, each with one patch at most
RADIUS = 3  # of a patch, in pixels
REACH = 3  # of its search
FAINTEST = 12.0  # the variance of a patch that is worth matching, in square grey levels
LEAST_CORRELATION = 0.7
SHIFT_PENALTY = 0.004  # off the correlation for each square pixel of movement, which holds a patch still along an edge
LEAST_VARIANCE = 0.3  # of a match's place, in square pixels
HIDDEN = 0.1  # in radii, behind the surface that a picture shows


def patch_matches(render: Rendering, expected: np.ndarray, seen: np.ndarray, reduction: int) -> Matches:
    """One match for each patch with some contrast. Its precision is zero if it was not found.

    The pictures are float32 (S, S, 3) through the rendering's window, and `expected` is negative where it is unknown.
    """
    size = len(seen) // reduction
    found = np.zeros((4 * CELLS**2, 9))  # a column and a row, the movement, the correlation, and the slopes' moments
    found = found[: _match_cells(_reduced(expected, reduction), _reduced(seen, reduction), found)]
    pixels, flow, correlations, slopes = found[:, :2], found[:, 2:4], found[:, 4], found[:, 5:].reshape(-1, 2, 2)
    columns, rows = (reduction * pixels).astype(int).T
    points = render.points((2 * pixels + 1) / size - 1, render.depth[rows, columns])
    covariances = (1.02 - correlations**2)[:, None, None] * np.linalg.inv(slopes) + LEAST_VARIANCE * np.eye(2)
    matches = Matches(points, (2 * (pixels + flow) + 1) / size - 1, np.linalg.inv(covariances))
    return matches.scaled(correlations > LEAST_CORRELATION)


@numba.njit(cache=True, nogil=True, error_model="numpy")
def reproject(picture: np.ndarray, own_depth: np.ndarray, warp: np.ndarray, depth: np.ndarray, out: np.ndarray) -> None:
    """The picture in another view of half its size. `warp` takes that view's pixels, times their depth, to its own."""
    for row, column in np.ndindex(depth.shape):
        z = depth[row, column]
        if z == 0:
            continue
        own = (warp[2, 0] * column + warp[2, 1] * row + warp[2, 2]) * z + warp[2, 3]
        x = ((warp[0, 0] * column + warp[0, 1] * row + warp[0, 2]) * z + warp[0, 3]) / own - 0.5
        y = ((warp[1, 0] * column + warp[1, 1] * row + warp[1, 2]) * z + warp[1, 3]) / own - 0.5
        if not (0 <= x < len(picture) - 2 and 0 <= y < len(picture) - 2):
            continue
        left, top = int(x), int(y)
        if abs(own_depth[top + 1, left + 1] - own) > HIDDEN:
            continue
        across, down = (1 - x + left, 1.0, x - left), (1 - y + top, 1.0, y - top)  # a box of two pixels
        for channel in range(3):
            total = 0.0
            for i in range(3):
                for j in range(3):
                    total += down[i] * across[j] * picture[top + i, left + j, channel]
            out[row, column, channel] = total / 4


def _reduced(picture: np.ndarray, factor: int) -> np.ndarray:
    parts = [picture[row::factor, column::factor] for row, column in np.ndindex(factor, factor)]
    return np.asarray(sum(parts) / np.float32(len(parts)))


@numba.njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def _match_cells(expected: np.ndarray, seen: np.ndarray, found: np.ndarray) -> int:
    """Fills a row of `found` for the steepest pixel of each cell, and counts them."""
    border = RADIUS + REACH + 1
    end = len(seen) - border
    step = max(len(seen) // CELLS, RADIUS + 1)
    count = 0
    for top in range(border, end, step):
        for left in range(border, end, step):
            steepest = 0.0
            for row in range(top, min(top + step, end)):
                for column in range(left, min(left + step, end)):
                    if min(expected[row, column, 0], expected[row + 1, column, 0], expected[row, column + 1, 0]) < 0:
                        continue
                    slope = 0.0
                    for channel in range(3):
                        slope += abs(expected[row, column + 1, channel] - expected[row, column, channel])
                        slope += abs(expected[row + 1, column, channel] - expected[row, column, channel])
                    if slope > steepest:
                        steepest, found[count, 0], found[count, 1] = slope, column, row
            if steepest > 0:
                count += _match(expected.reshape(-1), seen.reshape(-1), 3 * len(seen), found[count])
    return count


@numba.njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def _match(expected: np.ndarray, seen: np.ndarray, width: int, out: np.ndarray) -> int:
    """The best whole shift, and then one Lucas-Kanade step. Returns 0 for a patch that cannot be matched."""
    starts = np.empty((2 * RADIUS + 1) ** 2, np.int64)
    count = 0
    for down in range(-RADIUS, RADIUS + 1):
        for across in range(-RADIUS, RADIUS + 1):
            starts[count] = (int(out[1]) + down) * width + 3 * (int(out[0]) + across)
            count += expected[starts[count]] >= 0
    starts = starts[:count]
    own, norm = _normalised(expected, starts, 0)
    if count < 2 * RADIUS**2 or norm**2 < FAINTEST * own.size:
        return 0
    best = -2.0
    for down in range(-REACH, REACH + 1):
        for across in range(-REACH, REACH + 1):
            red = green = blue = squares = product = np.float32(0)
            for index in range(count):
                at = np.uint64(starts[index] + down * width + 3 * across)  # unsigned, so that it is not checked
                r, g, b = seen[at], seen[at + np.uint64(1)], seen[at + np.uint64(2)]
                red, green, blue = red + r, green + g, blue + b
                squares += r * r + g * g + b * b
                product += r * own[index, 0] + g * own[index, 1] + b * own[index, 2]
            correlation = product / math.sqrt(abs(squares - (red * red + green * green + blue * blue) / count) + count)
            if correlation - SHIFT_PENALTY * (down * down + across * across) > best:
                best = float(correlation - SHIFT_PENALTY * (down * down + across * across))
                out[2], out[3], out[4] = across, down, correlation

    shift = int(out[3]) * width + 3 * int(out[2])
    other, norm = _normalised(seen, starts, shift)
    xx = yy = 1e-4
    xy = along_x = along_y = 0.0
    for index in range(count):
        for channel in range(3):
            start = starts[index] + shift + channel
            x = (seen[start + 3] - seen[start - 3]) / (2 * norm)
            y = (seen[start + width] - seen[start - width]) / (2 * norm)
            miss = own[index, channel] - other[index, channel]
            xx, xy, yy = xx + x * x, xy + x * y, yy + y * y
            along_x, along_y = along_x + x * miss, along_y + y * miss
    out[5], out[6], out[7], out[8] = xx, xy, xy, yy
    xx, yy = xx + 0.02, yy + 0.02
    out[2] += min(max((yy * along_x - xy * along_y) / (xx * yy - xy * xy), -0.7), 0.7)
    out[3] += min(max((xx * along_y - xy * along_x) / (xx * yy - xy * xy), -0.7), 0.7)
    return 1


@numba.njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def _normalised(pixels: np.ndarray, starts: np.ndarray, shift: int) -> tuple[np.ndarray, float]:
    """(N, 3) colours less their mean and with a norm of 1, and the norm that they had."""
    colours = np.empty((len(starts), 3), np.float32)
    squares = 1e-6
    for channel in range(3):
        mean = 0.0
        for start in starts:
            mean += pixels[start + shift + channel] / len(starts)
        for index in range(len(starts)):
            colours[index, channel] = pixels[starts[index] + shift + channel] - mean
            squares += colours[index, channel] * colours[index, channel]
    colours /= math.sqrt(squares)
    return colours, math.sqrt(squares)
