"""The views in a folder that `capsie-train render` wrote, which has 3DIEBench's layout."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from capsie_hub.errors import CapsIEError
from capsie_hub.rotations import canonical, from_matrix, multiply

_HALF = math.sqrt(0.5)
# The camera is at (0, 1.77, 1.77) and looks at the origin, with Z up. Rows: its right, down and forward in the world.
WORLD_TO_CAMERA = ((-1, 0, 0), (0, _HALF, -_HALF), (0, -_HALF, -_HALF))


def is_contact_sheet(file: Path) -> bool:
    return file.name == "contact_sheet.png" and file.with_name("render.json").exists()


def rendered_rotations(files: Sequence[Path]) -> Tensor | None:
    """(N, 4) xyzw, object to camera, if every file is an `image_N.jpg` with its `latent_N.npy`."""
    latents = []
    for file in files:
        number = re.fullmatch(r"image_([0-9]+)\.jpg", file.name)
        if not number or not (latent := file.with_name(f"latent_{number[1]}.npy")).exists():
            return None
        latents.append(latent)
    halves = torch.from_numpy(np.stack([_euler_angles(latent) for latent in latents])) / 2
    turns = torch.cat([halves.sin().diag_embed(), halves.cos().unsqueeze(2)], dim=2)  # about the world's x, y and z
    in_world = multiply(turns[:, 2], multiply(turns[:, 1], turns[:, 0]))
    return canonical(multiply(from_matrix(torch.tensor(WORLD_TO_CAMERA)), in_world))


def _euler_angles(latent: Path) -> np.ndarray:
    try:
        return np.load(latent).ravel()[:3].astype(np.float32).reshape(3)
    except (ValueError, EOFError):
        raise CapsIEError(f"{latent} is damaged. Delete it, and render that folder again.") from None
