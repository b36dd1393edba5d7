"""Which face is nearest at each sample: for the camera, and for the light that casts the shadow."""

import math

import numba
import numpy as np

from capsie_hub.mesh.drawing.pinhole import depth_bias
from capsie_hub.mesh.drawing.texture import full_side, look_up


@numba.njit(cache=True, nogil=True, error_model="numpy")
def project(vertices: np.ndarray, matrix: np.ndarray, position: np.ndarray, focal: float, side: int) -> np.ndarray:
    """(V, 3): column, row and 1 / depth of `matrix @ vertex + position`. Sample (i, j) lies at whole coordinates."""
    screen = np.empty((len(vertices), 3), np.float32)
    for index in range(len(vertices)):
        x, y, z = vertices[index, 0], vertices[index, 1], vertices[index, 2]
        inverse_depth = 1 / (matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 2] * z + position[2])
        for axis in range(2):
            along = matrix[axis, 0] * x + matrix[axis, 1] * y + matrix[axis, 2] * z + position[axis]
            screen[index, axis] = (along * inverse_depth * focal + 1) * side / 2 - 0.5
        screen[index, 2] = inverse_depth
    return screen


@numba.njit(cache=True, nogil=True, error_model="numpy")
def rasterise(screen: np.ndarray, surface: tuple[np.ndarray, ...], winding: float, side: int) -> tuple[np.ndarray, ...]:
    """Square buffers of inverse depth and of face numbers. Transparency is dithered over each 2x2 samples.

    `winding` is 1 if a face's corners run anticlockwise from its front, -1 if clockwise, and 0 if faces have no front.
    """
    faces, uv, textures, face_textures, opacity = surface
    inverse_depth, face_ids = np.zeros((side, side), np.float32), np.full((side, side), -1, np.int32)
    full = full_side(textures)
    first_sample = np.empty((len(screen), 2), np.int16)  # at or after each vertex
    for vertex in range(len(screen)):
        for axis in range(2):
            first_sample[vertex, axis] = math.ceil(min(max(screen[vertex, axis], 0.0), side))
    is_front = np.empty(len(faces), np.bool_)
    for face in range(len(faces)):
        a, b, c = np.uint32(faces[face, 0]), np.uint32(faces[face, 1]), np.uint32(faces[face, 2])
        left = min(first_sample[a, 0], first_sample[b, 0], first_sample[c, 0])
        right = max(first_sample[a, 0], first_sample[b, 0], first_sample[c, 0])
        top = min(first_sample[a, 1], first_sample[b, 1], first_sample[c, 1])
        bottom = max(first_sample[a, 1], first_sample[b, 1], first_sample[c, 1])
        if (left == right) | (top == bottom):  # most faces fall between the samples
            continue
        ax, ay = np.float64(screen[a, 0]), np.float64(screen[a, 1])
        bx, by, cx, cy = screen[b, 0] - ax, screen[b, 1] - ay, screen[c, 0] - ax, screen[c, 1] - ay
        area = bx * cy - cx * by
        if abs(area) < 1e-9:
            continue
        is_front[face] = area * winding < 0
        near_a, near_b, near_c = screen[a, 2], screen[b, 2], screen[c, 2]
        texture, inverse = face_textures[face], 1 / area
        has_holes = texture >= 0 and textures[texture, 0, 2] > 0
        is_solid = opacity[face] >= 1 and not has_holes
        slope_b, slope_c = cy * inverse, -by * inverse  # of the barycentric coordinates, along a row
        for row in range(np.uint32(top), np.uint32(bottom)):
            start_b = -(ax * cy + cx * (row - ay)) * inverse
            start_c = (ax * by + bx * (row - ay)) * inverse
            low, high = _clip_span(np.float64(left), right - 1.0, start_b, slope_b)
            low, high = _clip_span(low, high, start_c, slope_c)
            low, high = _clip_span(low, high, 1 - start_b - start_c, -slope_b - slope_c)
            if low > high:
                continue
            for column in range(np.uint32(math.ceil(low)), np.uint32(high + 1)):
                share_b, share_c = start_b + slope_b * column, start_c + slope_c * column
                wa, wb, wc = (1 - share_b - share_c) * near_a, share_b * near_b, share_c * near_c
                near = wa + wb + wc
                bias = depth_bias(is_front[face], is_front[face_ids[row, column]])
                if near <= inverse_depth[row, column] * (1 + bias):
                    continue
                if not is_solid:
                    alpha = np.float64(opacity[face])
                    if has_holes:
                        u = (wa * uv[a, 0] + wb * uv[b, 0] + wc * uv[c, 0]) / near
                        v = (wa * uv[a, 1] + wb * uv[b, 1] + wc * uv[c, 1]) / near
                        alpha *= look_up(textures, texture, full, max(full // 2, 1), u, v)[3]
                    if alpha <= 0.125 + 0.5 * ((row ^ column) & 1) + 0.25 * (row & 1):
                        continue
                inverse_depth[row, column] = near
                face_ids[row, column] = face
    return inverse_depth, face_ids


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _clip_span(low: float, high: float, start: float, slope: float) -> tuple[float, float]:
    """The part of low..high where start + slope * x is not negative."""
    crossing = -(start + 1e-9) / slope
    if slope == 0:
        return (low, high) if start >= -1e-9 else (low, -1.0)
    return max(low, crossing if slope > 0 else low), min(high, high if slope > 0 else crossing)
