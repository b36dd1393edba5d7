"""Between 3DIEBench's Euler angles, which turn the object in the world, and object-to-camera rotations."""

import numpy as np
from scipy.spatial.transform import Rotation

from capsie_hub.images import rendered
from capsie_train.data.views.view_set import EULER_ANGLES

WORLD_TO_CAMERA = Rotation.from_matrix(rendered.WORLD_TO_CAMERA)


def rotations_from_latents(latents: np.ndarray) -> np.ndarray:
    """(N, 3 or more) latents to (N, 4) xyzw object-to-camera quaternions."""
    in_world = Rotation.from_euler("xyz", np.array(latents, dtype=np.float64)[..., EULER_ANGLES])
    return np.asarray((WORLD_TO_CAMERA * in_world).as_quat(), dtype=np.float32)


def latents_from_rotations(rotations: np.ndarray) -> np.ndarray:
    """(N, 4) xyzw object-to-camera quaternions to (N, 3) extrinsic xyz Euler angles in radians."""
    in_world = WORLD_TO_CAMERA.inv() * Rotation.from_quat(np.array(rotations, dtype=np.float64))
    return np.asarray(in_world.as_euler("xyz"), dtype=np.float32)


def rotations_from_viewpoints(azimuth: np.ndarray, elevation: np.ndarray) -> np.ndarray:
    """(N,) degrees to (N, 4) xyzw. Azimuth 0 faces the object's front, and grows anticlockwise seen from above."""
    turned = Rotation.from_euler("zx", np.stack([-azimuth, 45 - elevation], axis=-1), degrees=True)
    return np.asarray((WORLD_TO_CAMERA * turned).as_quat(), dtype=np.float32)
