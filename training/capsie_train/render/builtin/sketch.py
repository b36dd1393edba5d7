"""An object under construction: X to its right, Y to its front, Z up, and about two units across."""

import colorsys
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import numpy as np

from capsie_train.render.builtin import solids
from capsie_train.render.mesh import Mesh

Point = tuple[float, float, float]
Colour = tuple[float, float, float]
Span = float | tuple[float, float]  # a single number h stands for (-h, h)
Axis = Literal["x", "y", "z"]

DARK: Colour = (0.08, 0.08, 0.09)
PALE: Colour = (0.93, 0.92, 0.88)
GLASS: Colour = (0.2, 0.32, 0.42)
RED: Colour = (0.8, 0.1, 0.08)
YELLOW: Colour = (0.95, 0.75, 0.15)


def shade(colour: Colour, factor: float) -> Colour:
    red, green, blue = (min(1.0, channel * factor) for channel in colour)
    return red, green, blue


def _ends(span: Span) -> tuple[float, float]:
    return (min(span), max(span)) if isinstance(span, tuple) else (-span, span)


class Sketch:
    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self._parts: list[tuple[solids.Solid, Colour]] = []

    def between(self, low: float, high: float) -> float:
        return low + (high - low) * self.rng.random()

    def count(self, least: int, most: int) -> int:
        return int(self.between(least, most + 1))

    def chance(self, probability: float = 0.5) -> bool:
        return self.rng.random() < probability

    def paint(self) -> Colour:
        saturation = self.between(0, 0.12) if self.chance(0.2) else self.between(0.3, 0.9)
        return colorsys.hsv_to_rgb(self.between(0, 1), saturation, self.between(0.3, 0.95))

    def natural(self) -> Colour:
        """Wood, leather or fur; sometimes paint, so that a colour never gives a class away."""
        brown = colorsys.hsv_to_rgb(self.between(0.04, 0.12), self.between(0.1, 0.75), self.between(0.25, 0.92))
        return self.paint() if self.chance(0.3) else brown

    def metal(self) -> Colour:
        return colorsys.hsv_to_rgb(self.between(0, 1), self.between(0, 0.1), self.between(0.25, 0.85))

    def add(self, solid: solids.Solid, colour: Colour) -> None:
        self._parts.append((solid, colour))

    def box(self, x: Span, y: Span, z: Span, colour: Colour) -> None:
        low, high = np.array([_ends(x), _ends(y), _ends(z)]).T
        vertices, faces, normals = solids.cube()
        self._parts.append(((low + vertices * (high - low), faces, normals), colour))

    def ball(self, centre: Point, radii: float | Point, colour: Colour) -> None:
        vertices, faces, normals = solids.sphere(6 if np.max(radii) < 0.09 else 12)
        self._parts.append(((vertices * radii + centre, faces, solids.unit(normals / radii)), colour))

    def prism(self, axis: Axis, span: Span, outline: solids.Outline, colour: Colour) -> None:
        """An outline in the other two axes, in alphabetical order, drawn out along `axis`."""
        vertices, faces, normals = solids.extruded(outline, *_ends(span))
        order = {"x": [2, 0, 1], "y": [0, 2, 1], "z": [0, 1, 2]}[axis]
        self._parts.append(((vertices[:, order], faces, normals[:, order]), colour))

    def lathe(self, base: Point, direction: Point, profile: solids.Outline, colour: Colour) -> None:
        widest = max(radius for radius, _ in profile)
        vertices, faces, normals = solids.revolved(profile, 6 if widest < 0.07 else 12 if widest < 0.4 else 20)
        frame = solids.frame_along(*direction)
        self._parts.append(((vertices @ frame + base, faces, normals @ frame), colour))

    def rod(self, start: Point, end: Point, radius: float, colour: Colour, taper: float = 1.0) -> None:
        length = math.dist(start, end)
        x, y, z = ((b - a) / length for a, b in zip(start, end, strict=True))
        self.lathe(start, (x, y, z), [(0, 0), (radius, 0), (radius * taper, length), (0, length)], colour)

    def pipe(self, path: Sequence[Point], radius: float, colour: Colour, taper: float = 1.0) -> None:
        radii = np.linspace(radius, radius * taper, len(path))
        self._parts.append((solids.swept(np.array(path, dtype=float), radii, 6 if radius < 0.07 else 8), colour))

    def curve(self, controls: Sequence[Point], radius: float, colour: Colour, taper: float = 1.0) -> None:
        """A pipe along the Bezier curve of the control points."""
        degree, t = len(controls) - 1, np.linspace(0, 1, 2 * len(controls) + 1)
        weights = np.array([math.comb(degree, k) * t**k * (1 - t) ** (degree - k) for k in range(degree + 1)])
        self.pipe((weights.T @ np.array(controls)).tolist(), radius, colour, taper)

    @contextmanager
    def mirrored(self) -> Iterator[None]:
        """What is added in the block appears on the left as well."""
        first = len(self._parts)
        yield
        self._parts += self._mapped(first, np.diag([-1.0, 1.0, 1.0]), (0, 0, 0))

    @contextmanager
    def turned(self, axis: Axis, degrees: float, about: Point = (0, 0, 0)) -> Iterator[None]:
        first = len(self._parts)
        yield
        a, b = {"x": (1, 2), "y": (2, 0), "z": (0, 1)}[axis]
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        matrix = np.eye(3)
        matrix[[a, a, b, b], [a, b, a, b]] = cos, sin, -sin, cos
        self._parts[first:] = self._mapped(first, matrix, about)

    def _mapped(self, first: int, matrix: np.ndarray, about: Point) -> list[tuple[solids.Solid, Colour]]:
        shift = np.array(about) - np.array(about) @ matrix
        return [
            ((vertices @ matrix + shift, faces, normals @ matrix), colour)
            for (vertices, faces, normals), colour in self._parts[first:]
        ]

    def finish(self) -> Mesh:
        parts, colours = zip(*self._parts, strict=True)
        sizes = [len(part[0]) for part in parts]
        vertices, faces, normals = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        faces += np.repeat(np.cumsum(sizes) - sizes, [len(part[1]) for part in parts])[:, None]
        corners = vertices[faces]
        faces = faces[np.abs(corners - corners[:, [1, 2, 0]]).sum(2).min(1) > 1e-9]  # rings that shrink to a point
        vertices -= (vertices.min(0) + vertices.max(0)) / 2
        vertices *= 0.999 / np.linalg.norm(vertices, axis=1).max()
        return Mesh(
            vertices=vertices.astype(np.float32),
            faces=faces.astype(np.int32),
            normals=normals.astype(np.float32),
            colours=np.repeat(np.array(colours, dtype=np.float32), sizes, axis=0),
        )
