"""Plain containers and rounded lumps, whose pose shows mainly in the print or the carving on them."""

import numpy as np

from capsie_train.render.builtin import solids
from capsie_train.render.builtin.sketch import Sketch

SIDES = 40


def can(s: Sketch) -> None:
    height = s.rng.uniform(0.8, 4)
    top = s.rng.uniform(1, 1.35) if s.chance(0.2) else 1
    s.add(solids.revolved([(0, 0), (1, 0), (top, height), (0, height)], SIDES), s.paint())
    if s.chance(0.7):
        rim = top * s.rng.uniform(1.01, 1.06)
        low = height * s.rng.uniform(0.82, 0.97)
        high = height + 0.08
        lid = [(0, low), (rim, low), (rim, high), (0.9 * rim, high), (0.9 * rim, high - 0.06), (0, high - 0.06)]
        s.add(solids.revolved(lid, SIDES), s.metal() if s.chance(0.6) else s.paint())


def box(s: Sketch) -> None:
    width, depth, height = s.rng.uniform((0.5, 0.18, 0.35), (1, 0.9, 1.4)).tolist()
    s.box(width, depth, height, s.paint())


def bottle(s: Sketch) -> None:
    body, shoulder, neck, length = s.rng.uniform((1.5, 0.3, 0.25, 0.2), (4, 1.5, 0.8, 1.2))
    waist = s.rng.uniform(-0.12, 0.15) * s.chance()
    side = [(1 - waist * np.sin(np.pi * step), body * step) for step in np.linspace(0, 1, 6)]
    slope = [(neck + (1 - neck) * (1 + np.cos(np.pi * t)) / 2, body + shoulder * t) for t in np.linspace(0.2, 1, 5)]
    top = body + shoulder + length
    flattening = np.array([1, s.rng.uniform(0.45, 1) if s.chance(0.4) else 1, 1])
    vertices, faces, normals = solids.revolved([(0, 0), *side, *slope, (neck, top), (0, top)], SIDES)
    s.add((vertices * flattening, faces, solids.unit(normals / flattening)), s.paint())
    s.rod((0, 0, top - 0.2), (0, 0, top + 0.2), 1.1 * neck, s.paint())


def lump(s: Sketch) -> None:
    """From one to five carved, rounded lobes."""
    colour = s.natural()
    for lobe in range(s.rng.integers(1, 6)):
        directions, faces, _ = solids.sphere(48 if lobe else 96)
        radii = np.ones(len(directions))
        for frequency, depth in zip((2, 6, 15), s.rng.uniform(0, (0.16, 0.07, 0.045)), strict=True):
            waves = np.sin(directions @ s.rng.normal(0, frequency, (3, 8)) + s.rng.uniform(0, 7, 8)).sum(1) / 2
            radii += depth * (1 - 2 * abs(waves).clip(0, 1) if s.chance() else waves)
        vertices = directions * radii[:, None] * s.rng.uniform(0.55, 1, 3)
        if lobe:
            vertices = vertices * s.rng.uniform(0.3, 0.75) + 0.8 * solids.unit(s.rng.standard_normal(3))
        corners = vertices[faces]
        normals = 1e-9 * directions
        np.add.at(normals, faces, np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])[:, None])
        s.add((vertices, faces, solids.unit(normals)), colour if s.chance(0.7) else s.natural())
