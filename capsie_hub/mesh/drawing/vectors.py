"""Three-vectors as tuples, which compiled code keeps in registers."""

import math

import numba

Vector = tuple[float, float, float]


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
