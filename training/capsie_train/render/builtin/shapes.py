"""Plain containers and rounded lumps, whose pose shows mainly in the print or the carving on them."""

import zlib
from collections.abc import Callable

import numpy as np

from capsie_train.render.builtin import solids
from capsie_train.render.builtin.sketch import Sketch
from capsie_train.render.mesh import Mesh

SIDES = 40


def can(sketch: Sketch, rng: np.random.Generator) -> None:
    height = rng.uniform(0.8, 4)
    top = rng.uniform(1, 1.35) if rng.random() < 0.2 else 1
    sketch.add(solids.revolved([(0, 0), (1, 0), (top, height), (0, height)], SIDES), sketch.paint())
    if rng.random() < 0.7:
        rim = top * rng.uniform(1.01, 1.06)
        low = height * rng.uniform(0.82, 0.97)
        high = height + 0.08
        lid = [(0, low), (rim, low), (rim, high), (0.9 * rim, high), (0.9 * rim, high - 0.06), (0, high - 0.06)]
        sketch.add(solids.revolved(lid, SIDES), sketch.metal() if rng.random() < 0.6 else sketch.paint())


def box(sketch: Sketch, rng: np.random.Generator) -> None:
    width, depth, height = rng.uniform((0.5, 0.18, 0.35), (1, 0.9, 1.4)).tolist()
    sketch.box(width, depth, height, sketch.paint())


def bottle(sketch: Sketch, rng: np.random.Generator) -> None:
    body, shoulder, neck, length = rng.uniform((1.5, 0.3, 0.25, 0.2), (4, 1.5, 0.8, 1.2))
    waist = rng.uniform(-0.12, 0.15) * (rng.random() < 0.5)
    side = [(1 - waist * np.sin(np.pi * step), body * step) for step in np.linspace(0, 1, 6)]
    slope = [(neck + (1 - neck) * (1 + np.cos(np.pi * t)) / 2, body + shoulder * t) for t in np.linspace(0.2, 1, 5)]
    top = body + shoulder + length
    flattening = np.array([1, rng.uniform(0.45, 1) if rng.random() < 0.4 else 1, 1])
    vertices, faces, normals = solids.revolved([(0, 0), *side, *slope, (neck, top), (0, top)], SIDES)
    sketch.add((vertices * flattening, faces, solids.unit(normals / flattening)), sketch.paint())
    sketch.rod((0, 0, top - 0.2), (0, 0, top + 0.2), 1.1 * neck, sketch.paint())


def lump(sketch: Sketch, rng: np.random.Generator) -> None:
    """From one to five carved, rounded lobes."""
    colour = sketch.natural()
    for lobe in range(rng.integers(1, 6)):
        directions, faces, _ = solids.sphere(48 if lobe else 96)
        radii = np.ones(len(directions))
        for frequency, depth in ((2, rng.uniform(0, 0.16)), (6, rng.uniform(0, 0.07)), (15, rng.uniform(0, 0.045))):
            waves = np.sin(directions @ rng.normal(0, frequency, (3, 8)) + rng.uniform(0, 7, 8)).sum(1) / 2
            radii += depth * (1 - 2 * abs(waves).clip(0, 1) if rng.random() < 0.5 else waves)
        vertices = directions * radii[:, None] * rng.uniform(0.55, 1, 3)
        if lobe:
            vertices = vertices * rng.uniform(0.3, 0.75) + 0.8 * solids.unit(rng.standard_normal(3))
        corners = vertices[faces]
        normals = 1e-9 * directions
        np.add.at(normals, faces, np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])[:, None])
        sketch.add((vertices, faces, solids.unit(normals)), colour if rng.random() < 0.7 else sketch.natural())


SHAPES: dict[str, Callable[[Sketch, np.random.Generator], None]] = {
    shape.__name__: shape for shape in (bottle, box, can, lump)
}


def build_shape(name: str, seed: int) -> Mesh:
    rng = np.random.default_rng([zlib.crc32(name.encode()), seed])
    sketch = Sketch(rng)
    SHAPES[name](sketch, rng)
    return sketch.finish()
