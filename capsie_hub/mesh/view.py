"""A mesh as a calibrated camera sees it."""

import operator
from typing import Any, NamedTuple

import numpy as np

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh.drawing.pinhole import paint, rasterise, to_rays
from capsie_hub.mesh.drawing.vectors import rows
from capsie_hub.mesh.triangle_mesh import TriangleMesh

MAX_PIXELS = 1 << 26


class View(NamedTuple):
    """What is seen at the centre of each pixel."""

    image: np.ndarray  # (height, width, 3) uint8 RGB, black off the mesh
    mask: np.ndarray  # (height, width) bool
    depth: np.ndarray  # (height, width) float32: z in the camera's frame, in the mesh's units; 0 off the mesh


def render(
    mesh: TriangleMesh, pose: Any, intrinsics: Any, size: tuple[int, int] = (640, 480), *, shaded: bool = True
) -> View:
    """Draw a mesh in its own colours. Whatever lies behind the camera is left out.

    Args:
        mesh: From `load_mesh`, or made of your own arrays.
        pose: The 4x4 (or 3x4) matrix from the mesh's frame to the camera's: x right, y down, z forward.
        intrinsics: OpenCV's 3x3 camera matrix, or (fx, fy, cx, cy), with pixel centres at whole numbers.
        size: The width and the height in pixels.
        shaded: Darken surfaces as they turn away from the camera, so that a mesh of one colour shows its shape.
            A surface that is parallel to the picture keeps its colour exactly. False gives every surface its colour.
    """
    if not isinstance(mesh, TriangleMesh):
        raise CapsIEError(f"mesh is a {type(mesh).__name__}. Give load_mesh(path) or TriangleMesh(vertices, faces).")
    pose = _pose(pose)
    intrinsics = camera_matrix(intrinsics)
    width, height = _size(size)

    linear = pose[:, :3]
    rays, pixels = to_rays(mesh.vertices, intrinsics @ pose)
    textures = np.zeros((1, 1, 4), np.uint8) if mesh.paint.textures is None else mesh.paint.textures
    surface = mesh.faces, mesh.paint.uv, textures, mesh.paint.face_textures, mesh.paint.opacity
    normals = mesh.corner_normals if shaded else np.zeros((0, 3, 3), np.float32)
    extent = float(np.linalg.norm(linear @ (mesh.bounds[1] - mesh.bounds[0])))
    winding = float(np.sign(np.linalg.det(linear)))
    normal_matrix = rows(np.linalg.inv(linear).T)

    image = np.zeros((height, width, 3), np.uint8)
    inverse_depth = np.zeros((height, width))
    face_ids = np.full((height, width), -1, np.int32)
    is_front = np.empty(len(mesh.faces), np.bool_)
    for transparent in (False, True) if mesh.paint.opacity.min() < 1 else (False,):
        rasterise(rays, pixels, surface, transparent, winding, extent, is_front, inverse_depth, face_ids)
        paint(image, face_ids, rays, surface, transparent, mesh.colours, normals, normal_matrix)
    mask = face_ids >= 0
    return View(image, mask, np.divide(1, inverse_depth, out=inverse_depth, where=mask).astype(np.float32))


def checked_numbers(values: Any, name: str, shapes: list[tuple[int, ...]], wanted: str) -> np.ndarray:
    """A float64 copy of a user's list, array or tensor."""
    try:
        array = np.array(values.tolist() if hasattr(values, "tolist") else values, dtype=np.float64)
    except (TypeError, ValueError):
        raise CapsIEError(f"{name} is not made of numbers. Give {wanted}.") from None
    if array.shape not in shapes:
        raise CapsIEError(f"{name} has the shape {array.shape}. Give {wanted}.")
    if not np.isfinite(array).all():
        raise CapsIEError(f"{name} holds NaN or infinity. Give {wanted}.")
    return array


def _pose(values: Any) -> np.ndarray:
    pose = checked_numbers(values, "pose", [(4, 4), (3, 4)], "a 4x4 matrix of finite numbers")
    if len(pose) == 4 and np.abs(pose[3] - (0, 0, 0, 1)).max() > 1e-5:
        raise CapsIEError("The last row of pose is not 0 0 0 1. Put the translation in the last column.")
    if np.linalg.matrix_rank(pose[:3, :3]) < 3:
        raise CapsIEError("pose flattens the mesh. Put a rotation in its first three rows and columns.")
    return pose[:3]


def camera_matrix(values: Any) -> np.ndarray:
    matrix = checked_numbers(values, "intrinsics", [(3, 3), (4,)], "OpenCV's 3x3 camera matrix, or fx, fy, cx and cy")
    if matrix.ndim == 1:
        fx, fy, cx, cy = matrix
        matrix = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
    if np.abs(matrix[2] - (0, 0, 1)).max() > 1e-9 or min(matrix[0, 0], matrix[1, 1], np.linalg.det(matrix)) <= 0:
        raise CapsIEError(
            "These intrinsics are impossible. Give [[fx, s, cx], [0, fy, cy], [0, 0, 1]], with fx and fy above 0. "
            "If the matrix is transposed, undo that."
        )
    matrix[2] = (0, 0, 1)
    return matrix


def _size(size: Any) -> tuple[int, int]:
    try:
        width, height = map(operator.index, size)
    except (TypeError, ValueError) as error:
        raise CapsIEError(f"size is {size!r}. Give two whole numbers: (width, height).") from error
    if min(width, height) < 1 or width * height > MAX_PIXELS:
        raise CapsIEError(f"size is {width} x {height}. Ask for 1 to {MAX_PIXELS:,} pixels.")
    return width, height
