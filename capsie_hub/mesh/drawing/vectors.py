"""Three-vectors as tuples, which compiled code keeps in registers."""

import math
from typing import Any

import numba
import numpy as np

Vector = tuple[float, float, float]
Rows = tuple[Vector, Vector, Vector]
Corners = tuple[Any, Any, Any]  # a face's vertex indices; unsigned ones spare the check for negative indices


def vector(values: np.ndarray | float) -> Vector:
    x, y, z = np.full(3, values, dtype=np.float64).tolist()
    return x, y, z


def rows(matrix: np.ndarray) -> Rows:
    return vector(matrix[0]), vector(matrix[1]), vector(matrix[2])


@numba.njit(cache=True, nogil=True)
def dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@numba.njit(cache=True, nogil=True)
def cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@numba.njit(cache=True, nogil=True)
def scaled(a: Vector, factor: float) -> Vector:
    return a[0] * factor, a[1] * factor, a[2] * factor


@numba.njit(cache=True, nogil=True)
def plus(a: Vector, b: Vector, factor: float) -> Vector:
    """a + b * factor"""
    return a[0] + b[0] * factor, a[1] + b[1] * factor, a[2] + b[2] * factor


@numba.njit(cache=True, nogil=True)
def unit(a: Vector) -> Vector:
    return scaled(a, 1 / (math.sqrt(dot(a, a)) + 1e-20))


@numba.njit(cache=True, nogil=True)
def times(rows: Rows, a: Vector) -> Vector:
    return dot(rows[0], a), dot(rows[1], a), dot(rows[2], a)


@numba.njit(cache=True, nogil=True, inline="always")
def row_of(table: np.ndarray, index: int) -> Vector:
    return table[index, 0], table[index, 1], table[index, 2]


@numba.njit(cache=True, nogil=True)
def interpolate(values: np.ndarray, corners: Corners, weights: Vector) -> Vector:
    """The weighted sum of the rows of a face's three corners."""
    a, b, c = corners
    return (
        weights[0] * values[a, 0] + weights[1] * values[b, 0] + weights[2] * values[c, 0],
        weights[0] * values[a, 1] + weights[1] * values[b, 1] + weights[2] * values[c, 1],
        weights[0] * values[a, -1] + weights[1] * values[b, -1] + weights[2] * values[c, -1],  # UVs have two columns
    )
