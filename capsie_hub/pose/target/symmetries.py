"""Declared symmetries: the motions that leave an object looking the same."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh.view import checked_numbers
from capsie_hub.pose.cameras.geometry import rigid, transform
from capsie_hub.pose.inputs import checked_rigid
from capsie_hub.pose.target.shape import Shape, sphere_directions

TURNS = 720  # that stand for a continuous symmetry
KEYS = ("symmetries_discrete", "symmetries_continuous")
WANTED = "one object's entry of BOP's models_info.json, or a list of 4x4 matrices in the mesh's frame"
MISFIT = 0.2  # in radii: how far a symmetry may move the shape's hull


def checked_symmetries(declared: Any, shape: Shape) -> np.ndarray:
    """(N, 4, 4) in the shape's frame, starting with the identity."""
    if isinstance(declared, list | tuple | np.ndarray):
        declared = {KEYS[0]: declared}
    if not isinstance(declared, Mapping) or (declared and not {*KEYS, "diameter"} & set(declared)):
        raise CapsIEError(f"symmetries holds neither {KEYS[0]} nor {KEYS[1]}. Give {WANTED}.")
    try:
        matrices = [np.reshape(one, (4, 4)) for one in declared.get(KEYS[0], [])]
        axes = [(one["axis"], one.get("offset", (0, 0, 0))) for one in declared.get(KEYS[1], [])]
    except (TypeError, ValueError, KeyError) as error:
        raise CapsIEError(f"symmetries cannot be read ({error!r}). Give {WANTED}.") from None
    discrete = np.array([np.eye(4), *(checked_rigid(matrix, "A symmetry") for matrix in matrices)])
    continuous = [np.eye(4)[None]]
    for pair in axes:
        axis, offset = checked_numbers(pair, "A symmetry's axis and offset", [(2, 3)], "three numbers for each")
        if not axis.any():
            raise CapsIEError("A symmetry's axis has no length. Give a direction, such as [0, 0, 1].")
        turns = Rotation.from_rotvec(np.outer(np.arange(1, TURNS) * 2 * np.pi / TURNS, axis / np.linalg.norm(axis)))
        continuous.append(rigid(turns.as_matrix(), offset - turns.apply(offset)))
    in_mesh = (np.concatenate(continuous) @ discrete[:, None]).reshape(-1, 4, 4)
    symmetries = shape.shape_from_mesh @ in_mesh @ np.linalg.inv(shape.shape_from_mesh)
    hulls = np.array([(transform(one, shape.hull) @ sphere_directions(50).T).max(0) for one in symmetries])
    if (misfit := np.abs(hulls - hulls[0]).max()) > MISFIT:
        raise CapsIEError(
            f"A symmetry moves the mesh's outside by {misfit * shape.radius:.3g}, so it is not this mesh's. "
            "Check its axis, and give its offset or translation in the mesh's frame and units."
        )
    return np.asarray(symmetries)
