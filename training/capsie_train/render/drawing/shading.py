"""The colour of each pixel, once the nearest faces are known. Everything is in the camera's frame."""

import math
from typing import NamedTuple

import numba
import numpy as np

from capsie_hub.mesh.drawing.texture import Rgba, full_side, look_up
from capsie_hub.mesh.drawing.vectors import Corners, Rows, Vector, cross, dot, interpolate, plus, scaled, times, unit


class Lights(NamedTuple):
    """In linear light. The spot alone casts a shadow."""

    ambient: Vector
    sun: Vector
    towards_sun: Vector
    spot: Vector
    spot_position: Vector
    spot_axis: Vector
    cone: tuple[float, float]  # cosines of the angles at which the spot has faded out, and starts to fade


class Finish(NamedTuple):
    """Changes to an object's own colours."""

    mixing: Rows = ((1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0))
    lift: Vector = (0.0, 0.0, 0.0)
    gloss: float = 0.15
    patch_waves: Rows = ((0.0, 0.0, 0.0), (0.0, 0.0, 0.0), (0.0, 0.0, 0.0))  # patches lie where their sum is high
    patch_colour: Vector = (0.0, 0.0, 0.0)
    patch_strength: float = 0.0


class Floor(NamedTuple):
    """The plane of points p with dot(p, up) = height."""

    up: Vector
    height: float
    is_lit: bool  # otherwise the background keeps its colours, and is only darkened by the shadow
    shadow: float  # how much of the spot the object holds back, 0..1


class ShadowView(NamedTuple):
    axes: Rows
    focal: float
    texel: float  # its width at the object


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _light_visibility(point: Vector, lights: Lights, view: ShadowView, shadow_map: np.ndarray) -> float:
    x, y, depth = times(view.axes, plus(point, lights.spot_position, -1.0))
    side = len(shadow_map)
    x, y = (x / depth * view.focal + 1) * side / 2 - 0.5, (y / depth * view.focal + 1) * side / 2 - 0.5
    if not (depth > view.texel and 0 <= x < side - 1 and 0 <= y < side - 1):
        return 1.0
    column, row, inverse_depth, share = int(x), int(y), 1 / (depth - view.texel), 0.0
    for j in range(2):
        for i in range(2):
            if shadow_map[row + j, column + i] < inverse_depth:
                share += (1 - abs(column + i - x)) * (1 - abs(row + j - y))
    return share


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _light(point: Vector, normal: Vector, lights: Lights, lit: float, gloss: float) -> tuple[Vector, Vector]:
    """The diffuse light at a point, and the specular light."""
    towards = unit(plus(lights.spot_position, point, -1.0))
    cone = min(max((-dot(towards, lights.spot_axis) - lights.cone[0]) / (lights.cone[1] - lights.cone[0]), 0.0), 1.0)
    spot = max(dot(normal, towards), 0.0) * cone * cone * (3 - 2 * cone) * lit
    sun = (0.5 + 0.5 * dot(normal, lights.towards_sun)) ** 2  # a broad source wraps round the object
    specular = 0.0
    if gloss * spot > 0:
        specular = gloss * min(4 * spot, 1.0) * max(dot(normal, unit(plus(towards, unit(point), -1.0))), 0.0) ** 32
    return plus(plus(lights.ambient, lights.sun, sun), lights.spot, spot), scaled(lights.spot, specular)


@numba.njit(cache=True, nogil=True)
def _to_gamma(colour: Vector, light: Vector, specular: Vector) -> Vector:
    """The colour and the result have a gamma of two, and the lights are linear."""
    return (
        min(math.sqrt(colour[0] ** 2 * light[0] + specular[0]), 1.0),
        min(math.sqrt(colour[1] ** 2 * light[1] + specular[1]), 1.0),
        min(math.sqrt(colour[2] ** 2 * light[2] + specular[2]), 1.0),
    )


@numba.njit(cache=True, nogil=True)
def _recoloured(colour: Vector, place: Vector, finish: Finish) -> Vector:
    red, green, blue = plus(times(finish.mixing, colour), finish.lift, 1.0)
    colour = min(max(red, 0.0), 1.0), min(max(green, 0.0), 1.0), min(max(blue, 0.0), 1.0)
    if finish.patch_strength > 0:
        x, y, z = times(finish.patch_waves, place)
        wave = math.sin(x + 1) + math.sin(y + 2) + math.sin(z + 4)
        share = finish.patch_strength * min(max(2 * wave - 0.5, 0.0), 1.0)
        colour = plus(scaled(colour, 1 - share), finish.patch_colour, share)
    return colour


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _floor_colour(
    ray: Vector, colour: Vector, floor: Floor, lights: Lights, view: ShadowView, shadow_map: np.ndarray
) -> Vector:
    depth = floor.height / dot(ray, floor.up)
    if not (floor.height < 0 < depth < 1e3):
        return colour
    point = scaled(ray, depth)
    lit = 1 - floor.shadow * (1 - _light_visibility(point, lights, view, shadow_map))
    if not floor.is_lit:
        return scaled(colour, math.sqrt(max(lit, 0.0)))
    light, specular = _light(point, floor.up, lights, max(lit, 0.0), 0.0)
    return _to_gamma(colour, light, specular)


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _barycentric(screen: np.ndarray, corners: Corners, x: float, y: float) -> tuple[Vector, float, float]:
    """At a point of the screen: the corners' weights, the depth, and twice the face's area in samples."""
    a, b, c = corners
    ax, ay = np.float64(screen[a, 0]), np.float64(screen[a, 1])
    bx, by, cx, cy = screen[b, 0] - ax, screen[b, 1] - ay, screen[c, 0] - ax, screen[c, 1] - ay
    area = bx * cy - cx * by
    share_b, share_c = ((x - ax) * cy - cx * (y - ay)) / area, (bx * (y - ay) - (x - ax) * by) / area
    weights = (1 - share_b - share_c) * screen[a, 2], share_b * screen[b, 2], share_c * screen[c, 2]
    depth = 1 / (weights[0] + weights[1] + weights[2])
    return scaled(weights, depth), depth, abs(area)


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _texel(textures: np.ndarray, texture: int, uv: np.ndarray, corners: Corners, weights: Vector, area: float) -> Rgba:
    a, b, c = corners
    uv_area = abs((uv[b, 0] - uv[a, 0]) * (uv[c, 1] - uv[a, 1]) - (uv[c, 0] - uv[a, 0]) * (uv[b, 1] - uv[a, 1]))
    side = full = full_side(textures)
    while side > 1 and uv_area * side * side > area:  # until a texel is no smaller than a sample
        side //= 2
    u, v, _ = interpolate(uv, corners, weights)
    return look_up(textures, texture, full, side, u, v)


@numba.njit(cache=True, nogil=True, error_model="numpy")
def shade(
    image: np.ndarray,
    face_ids: np.ndarray,
    screen: np.ndarray,
    surface: tuple[np.ndarray, ...],
    normal_matrix: Rows,
    focal: float,
    finish: Finish,
    floor: Floor,
    lights: Lights,
    view: ShadowView,
    shadow_map: np.ndarray,
) -> None:
    """Paint over the background in `image`. A pixel has 2x2 samples, and each face among them is shaded once."""
    vertices, faces, normals, colours, uv, textures, face_textures = surface
    size = len(image)
    for row in range(size):
        for column in range(size):
            total, done = (0.0, 0.0, 0.0), 0
            for first in range(4):
                if done >> first & 1:
                    continue
                face, count, x, y = face_ids[2 * row + first // 2, 2 * column + first % 2], 0, 0.0, 0.0
                for other in range(first, 4):
                    if face_ids[2 * row + other // 2, 2 * column + other % 2] == face:
                        done, count, x, y = done | 1 << other, count + 1, x + other % 2, y + other // 2
                x, y = 2 * column + x / count, 2 * row + y / count
                ray = ((x + 0.5) / size - 1) / focal, ((y + 0.5) / size - 1) / focal, 1.0
                if face < 0:
                    colour = image[row, column, 0], image[row, column, 1], image[row, column, 2]
                    total = plus(total, _floor_colour(ray, colour, floor, lights, view, shadow_map), count / 4)
                    continue
                corners = np.uint32(faces[face, 0]), np.uint32(faces[face, 1]), np.uint32(faces[face, 2])
                weights, depth, area = _barycentric(screen, corners, x, y)
                colour = interpolate(colours, corners, weights)
                if face_textures[face] >= 0:
                    red, green, blue, _ = _texel(textures, face_textures[face], uv, corners, weights, area)
                    colour = colour[0] * red, colour[1] * green, colour[2] * blue
                colour = _recoloured(colour, interpolate(vertices, corners, weights), finish)
                normal = _shading_normal(vertices, normals, corners, weights, normal_matrix, ray)
                point = scaled(ray, depth)
                lit = _light_visibility(plus(point, normal, 1.5 * view.texel), lights, view, shadow_map)
                light, specular = _light(point, normal, lights, lit, finish.gloss)
                total = plus(total, _to_gamma(colour, light, specular), count / 4)
            image[row, column, 0], image[row, column, 1], image[row, column, 2] = total


@numba.njit(cache=True, nogil=True)
def _shading_normal(
    vertices: np.ndarray, normals: np.ndarray, corners: Corners, weights: Vector, matrix: Rows, ray: Vector
) -> Vector:
    """The smooth normal, on the side of the face that the camera sees."""
    flat = cross(interpolate(vertices, corners, (-1.0, 1.0, 0.0)), interpolate(vertices, corners, (-1.0, 0.0, 1.0)))
    smooth = interpolate(normals, corners, weights)
    return scaled(unit(times(matrix, smooth)), -1.0 if dot(smooth, flat) * dot(times(matrix, flat), ray) > 0 else 1.0)
