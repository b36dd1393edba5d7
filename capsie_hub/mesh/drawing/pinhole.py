"""The compiled loops behind `render`, for any camera and one sample a pixel.

A vertex becomes the ray (column * depth, row * depth, depth). Faces are rasterised in these homogeneous coordinates
(Olano and Greer, 1997), so one that reaches behind the camera needs no clipping.
"""

import math

import numba
import numpy as np

from capsie_hub.mesh.drawing.texture import Rgba, full_side, look_up
from capsie_hub.mesh.drawing.vectors import (
    Corners,
    Rows,
    Vector,
    cross,
    dot,
    interpolate,
    plus,
    row_of,
    scaled,
    times,
    unit,
)

SLACK = 1e-7  # in pixels: a centre that lies on an edge belongs to the faces on both sides
DARKENING = 0.5  # of a surface that is seen edge on
SLANT = (0.08, 0.14)  # more of it for a surface that faces right or down, which sets a box's sides apart
# Two faces coincide where their depths differ by less than these shares.
SAME_SIDE = 2e-6  # then the first in the mesh is drawn
BACK_TO_BACK = 2e-5  # then the one that faces the camera is drawn


@numba.njit(cache=True, nogil=True, error_model="numpy")
def to_rays(vertices: np.ndarray, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each vertex's ray, and its column and row, which mean nothing behind the camera."""
    rays = np.empty((len(vertices), 3))
    pixels = np.empty((len(vertices), 2))
    for index in range(len(vertices)):
        vertex = row_of(vertices, index)
        for axis in range(3):
            rays[index, axis] = dot(row_of(matrix, axis), vertex) + matrix[axis, 3]
        for axis in range(2):
            pixels[index, axis] = rays[index, axis] / rays[index, 2]
    return rays, pixels


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _edges(a: Vector, b: Vector, c: Vector) -> tuple[Rows, float]:
    """For each corner, the linear function of (column, row, 1) that gives its weight over the depth.

    The second result is negative if the corners run anticlockwise in the picture, and 0 for a face seen edge on.
    """
    volume = dot(a, cross(plus(b, a, -1.0), plus(c, a, -1.0)))
    first = scaled(cross(b, plus(c, b, -1.0)), 1 / volume)
    second = scaled(cross(c, plus(a, c, -1.0)), 1 / volume)
    third = scaled(cross(a, plus(b, a, -1.0)), 1 / volume)
    return (first, second, third), volume


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _weights(edges: Rows, column: float, row: float) -> Vector:
    weights = times(edges, (column, row, 1.0))
    return scaled(weights, 1 / (weights[0] + weights[1] + weights[2]))


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _span(edges: Rows, row: int, low: float, high: float) -> tuple[int, int]:
    """The range of a row's columns, within low..high, at which no corner's weight is negative."""
    for slope, rise, constant in edges:
        start = rise * row + constant + SLACK * (abs(slope) + abs(rise))
        if slope > 0:
            low = max(low, -start / slope)
        elif slope < 0:
            high = min(high, -start / slope)
        elif not start >= 0:
            return 0, 0
    return (math.ceil(low), math.floor(high) + 1) if low <= high else (0, 0)


@numba.njit(cache=True, nogil=True, error_model="numpy", inline="always")
def _covered(pixels: np.ndarray, a: int, b: int, c: int, axis: int, count: int) -> tuple[float, float]:
    """The first and the last column, or row, that a face in front of the camera can cover."""
    low = min(pixels[a, axis], pixels[b, axis], pixels[c, axis]) - SLACK
    high = max(pixels[a, axis], pixels[b, axis], pixels[c, axis]) + SLACK
    return np.ceil(max(low, 0.0)), np.floor(min(high, count - 1.0))


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _texel(
    textures: np.ndarray, texture: int, uv: np.ndarray, corners: Corners, edges: Rows, column: int, row: int
) -> Rgba:
    """From the mipmap level whose texels are about as large as the pixel."""
    a, b, c = corners
    us, vs = (uv[a, 0], uv[b, 0], uv[c, 0]), (uv[a, 1], uv[b, 1], uv[c, 1])
    weights = _weights(edges, float(column), float(row))
    across = plus(_weights(edges, column + 0.01, float(row)), weights, -1.0)
    down = plus(_weights(edges, float(column), row + 0.01), weights, -1.0)
    area = 1e4 * abs(dot(across, us) * dot(down, vs) - dot(across, vs) * dot(down, us))
    side = full = full_side(textures)
    while side > 1 and area * side * side > 2:
        side //= 2
    return look_up(textures, texture, full, side, dot(weights, us), dot(weights, vs))


@numba.njit(cache=True, nogil=True, inline="always")
def depth_bias(is_front: bool, held_is_front: bool) -> float:
    """The share by which a face must be nearer than the one in the depth buffer, to replace it."""
    return SAME_SIDE if is_front == held_is_front else -BACK_TO_BACK if is_front else BACK_TO_BACK


@numba.njit(cache=True, nogil=True, error_model="numpy")
def rasterise(
    rays: np.ndarray,
    pixels: np.ndarray,
    surface: tuple[np.ndarray, ...],
    transparent: bool,
    winding: float,
    extent: float,
    is_front: np.ndarray,
    inverse_depth: np.ndarray,
    face_ids: np.ndarray,
) -> None:
    """Add the solid faces, or the transparent ones, to the buffers of 1 / depth and of face numbers."""
    faces, uv, textures, face_textures, opacity = surface
    height, width = inverse_depth.shape
    for face in range(len(faces)):
        a, b, c = faces[face, 0], faces[face, 1], faces[face, 2]
        if min(rays[a, 2], rays[b, 2], rays[c, 2]) > 0:
            left, right = _covered(pixels, a, b, c, 0, width)
            top, bottom = _covered(pixels, a, b, c, 1, height)
        elif max(rays[a, 2], rays[b, 2], rays[c, 2]) > 0:
            left, right = 0.0, width - 1.0
            top, bottom = 0.0, height - 1.0
        else:
            continue
        if left > right or top > bottom or (opacity[face] < 1) != transparent:
            continue
        edges, volume = _edges(row_of(rays, a), row_of(rays, b), row_of(rays, c))
        plane = plus(plus(edges[0], edges[1], 1.0), edges[2], 1.0)
        if not math.isfinite(dot(plane, plane)):
            continue
        is_front[face] = volume * winding < 0
        most = 1.000001 / max(min(rays[a, 2], rays[b, 2], rays[c, 2]), 0.0)  # guards against faces seen edge on
        least = 0.999999 / max(rays[a, 2], rays[b, 2], rays[c, 2])
        texture = face_textures[face]
        has_holes = texture >= 0 and textures[texture, 0, 2] > 0
        for row in range(int(top), int(bottom) + 1):
            start, stop = _span(edges, row, left, right)
            for column in range(start, stop):
                near = plane[0] * column + plane[1] * row + plane[2]
                if not least <= near <= most:
                    continue
                held = inverse_depth[row, column]
                margin = held * min(1.0, extent * held)  # from afar, a share of the depth would be a thick layer
                if near <= held + depth_bias(is_front[face], is_front[face_ids[row, column]]) * margin:
                    continue
                if has_holes and _texel(textures, texture, uv, (a, b, c), edges, column, row)[3] < 0.5:
                    continue
                inverse_depth[row, column] = near
                face_ids[row, column] = face


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _brightness(normal: Vector) -> float:
    """1 for a surface that is parallel to the picture. Either side of a face is lit alike."""
    x, y, z = scaled(unit(normal), -1.0 if normal[2] > 0 else 1.0)
    slant = (SLANT[0] * x + SLANT[1] * y) / max(math.sqrt(x * x + y * y), 1e-9)
    return 1 - (1 + z) * (DARKENING + slant)


@numba.njit(cache=True, nogil=True, error_model="numpy")
def paint(
    image: np.ndarray,
    face_ids: np.ndarray,
    rays: np.ndarray,
    surface: tuple[np.ndarray, ...],
    transparent: bool,
    colours: np.ndarray,
    normals: np.ndarray,
    normal_matrix: Rows,
) -> None:
    """Colour the pixels of the solid faces, or blend the transparent ones over them. No normals means no shading."""
    faces, uv, textures, face_textures, opacity = surface
    for row in range(image.shape[0]):
        for column in range(image.shape[1]):
            face = face_ids[row, column]
            if face < 0 or (opacity[face] < 1) != transparent:
                continue
            a, b, c = faces[face, 0], faces[face, 1], faces[face, 2]
            edges, _ = _edges(row_of(rays, a), row_of(rays, b), row_of(rays, c))
            weights = _weights(edges, float(column), float(row))
            colour = interpolate(colours, (a, b, c), weights)
            if face_textures[face] >= 0:
                red, green, blue, _ = _texel(textures, face_textures[face], uv, (a, b, c), edges, column, row)
                colour = colour[0] * red, colour[1] * green, colour[2] * blue
            if len(normals):
                normal = times(normal_matrix, interpolate(normals[face], (0, 1, 2), weights))
                colour = scaled(colour, _brightness(normal))
            alpha = min(opacity[face], 1.0)
            for channel in range(3):
                value = 255 * alpha * colour[channel] + (1 - alpha) * image[row, column, channel]
                image[row, column, channel] = min(max(value + 0.5, 0.0), 255.0)
