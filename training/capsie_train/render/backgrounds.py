"""Random backgrounds, from plain paper to clutter. Each is (size, size, 3) in 0..1."""

import colorsys
import math

import numpy as np
from PIL import Image, ImageDraw, ImageFilter


def random_colour(rng: np.random.Generator) -> np.ndarray:
    """Any hue; dull colours are commoner than vivid ones, as in photographs."""
    return np.array(colorsys.hsv_to_rgb(rng.random(), rng.random() ** 1.5, math.sqrt(rng.uniform(0.02, 1))))


def random_background(rng: np.random.Generator, size: int) -> np.ndarray:
    kinds = (_plain, _gradient, _horizon, _clouds, _pattern, _clutter)
    return kinds[rng.choice(len(kinds), p=(0.3, 0.15, 0.1, 0.17, 0.08, 0.2))](rng, size)


def _plain(rng: np.random.Generator, size: int) -> np.ndarray:
    """Often white or nearly black, as in product photographs."""
    kind = rng.random()
    colour = np.ones(3) if kind < 0.2 else rng.uniform(0, 0.12) * np.ones(3) if kind < 0.4 else random_colour(rng)
    return np.broadcast_to(colour, (size, size, 3))


def _gradient(rng: np.random.Generator, size: int) -> np.ndarray:
    return _two_colours(rng, 0.5 + _ramp(rng.uniform(0, 2 * math.pi), size) / 3)


def _horizon(rng: np.random.Generator, size: int) -> np.ndarray:
    height = _ramp(rng.normal(math.pi / 2, 0.25), size) + rng.uniform(-0.6, 0.8)
    return _two_colours(rng, height * rng.uniform(4, 40) + 0.5) * (1 + 0.1 * _noise(rng, size)[..., None])


def _clouds(rng: np.random.Generator, size: int) -> np.ndarray:
    return _two_colours(rng, 0.5 + rng.uniform(0.2, 1) * _noise(rng, size))


def _pattern(rng: np.random.Generator, size: int) -> np.ndarray:
    """Stripes or checks, a little warped."""
    angle = rng.uniform(0, math.pi)
    frequency = rng.uniform(4, 25)
    warp = rng.uniform(0, 2) * _noise(rng, size)
    wave = np.sin(frequency * _ramp(angle, size) + rng.uniform(0, 7) + warp)
    if rng.random() < 0.5:
        wave *= np.sin(frequency * _ramp(angle + rng.uniform(1, 2), size) + rng.uniform(0, 7))
    return _two_colours(rng, 0.5 + rng.uniform(0.3, 2) * wave)


def _clutter(rng: np.random.Generator, size: int) -> np.ndarray:
    """Overlapping shapes, out of focus."""
    base = random_colour(rng)
    variety = rng.uniform(0.3, 1)
    canvas = Image.new("RGB", (size, size), tuple(int(255 * value) for value in base))
    pen = ImageDraw.Draw(canvas)
    for _ in range(rng.integers(4, 20)):
        fill = tuple(int(255 * value) for value in base + variety * (random_colour(rng) - base))
        x, y, width, height, kind = rng.random(5).tolist()
        box = [size * edge for edge in (x - width / 3, y - height / 3, x + width / 3, y + height / 3)]
        if kind < 0.3:
            pen.rectangle(box, fill)
        elif kind < 0.6:
            pen.ellipse(box, fill)
        else:
            pen.polygon((size * rng.uniform(-0.3, 1.3, 6)).tolist(), fill)
    blurred = canvas.filter(ImageFilter.GaussianBlur(size * rng.uniform(0.008, 0.035)))
    return np.asarray(blurred) / 255 * (1 + 0.1 * _noise(rng, size)[..., None])


def _two_colours(rng: np.random.Generator, share: np.ndarray) -> np.ndarray:
    first = random_colour(rng)
    second = random_colour(rng) if rng.random() < 0.5 else first * rng.uniform(0.5, 0.9)
    return first + np.clip(share, 0, 1)[..., None] * (second - first)


def _ramp(angle: float, size: int) -> np.ndarray:
    steps = np.linspace(-1, 1, size)
    return math.cos(angle) * steps + math.sin(angle) * steps[:, None]


def _noise(rng: np.random.Generator, size: int) -> np.ndarray:
    """Three octaves, mostly within -1..1."""
    total = np.zeros((size, size))
    roughness = rng.uniform(0.3, 0.9)
    for octave, cells in enumerate((4, 11, 32)):
        grid = Image.fromarray(rng.standard_normal((cells, cells), dtype=np.float32))
        total += 0.45 * roughness**octave * np.asarray(grid.resize((size, size), Image.Resampling.BICUBIC))
    return total
