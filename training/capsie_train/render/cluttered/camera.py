"""Where the camera stands, how it frames the object, and what it does to the picture."""

import io
import math
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter
from scipy.spatial.transform import Rotation

from capsie_hub.images import fit_image
from capsie_train.render.builtin.solids import frame_along, unit
from capsie_train.render.cluttered.styles import Style
from capsie_train.render.mesh import Mesh
from capsie_train.render.random_scene import outline, world_to_camera

MIN_FOCAL = 1.8  # in half widths: a field of view of 58 degrees


class Framing(NamedTuple):
    aim: np.ndarray  # (3, 3): from a camera that looks straight at the object to the one that takes the picture
    distance: float
    focal: float
    span: float  # the object's share of the picture's width


def random_viewpoints(count: int, style: Style, rng: np.random.Generator) -> Rotation:
    """World to camera for the views of one object: mostly near each other, and often rolled."""
    base = np.array([rng.uniform(0, 360), math.degrees(math.asin(rng.uniform(-0.25, 1))), 0])
    reach = (rng.uniform(28, 60), 28, 7) if rng.random() < 1 - style.far_apart else style.far_reach
    steps = rng.uniform(-1, 1, (count, 3)) * reach
    if style.small_turns and rng.random() < style.small_turns:
        steps *= rng.uniform(0.1, 0.4)
    angles = base + steps
    kind = rng.random()
    if kind < style.rolled:  # one roll for each view, or one for all
        angles[:, 2] += rng.uniform(0, 360, count if kind < 0.56 * style.rolled else 1)
    return world_to_camera(angles)


def frame(mesh: Mesh, matrix: np.ndarray, distance: float, style: Style, rng: np.random.Generator) -> Framing:
    """`matrix` takes the mesh to the axes of a camera that looks straight at it, from `distance` or further."""
    _, least, most = rng.choice(style.framings, p=[share for share, _, _ in style.framings])
    span = rng.uniform(least, most)
    distance = max(distance, MIN_FOCAL / span)
    centre, half_width = outline(mesh, matrix, distance, min_radius=0.4)
    focal = span / half_width
    room = abs(1 - span) * (1 if span < 0.6 else 0.6) + 0.04
    towards = np.array([*(rng.uniform(-room, room, 2) / focal - centre), 1])
    aim = frame_along(*unit(towards)).T  # the smallest turn that takes the camera's axis there
    return Framing(aim, distance, focal, span)


def photographed(image: np.ndarray, mask: np.ndarray, rng: np.random.Generator, *, detail: float = 112) -> np.ndarray:
    """Floats to bytes, by way of exposure, noise, blur, a low resolution, JPEG and the padding of a narrow picture."""
    size = len(image)
    gain = np.exp(rng.normal(0.08, 0.12) + rng.normal(0, 0.03, 3)).astype(np.float32)
    image = gain * image.astype(np.float32).clip(0, 1) ** np.float32(math.exp(rng.normal(0, 0.13)))
    if rng.random() < 0.4:
        image += np.float32(rng.uniform(0, 0.025)) * rng.standard_normal(image.shape, dtype=np.float32)
    picture = Image.fromarray((255 * image.clip(0, 1) + 0.5).astype(np.uint8))
    if rng.random() < 0.15:
        picture = picture.filter(ImageFilter.GaussianBlur(rng.uniform(0.3, 1.1) * size / detail))
    if rng.random() < 0.2:
        picture = picture.resize((max(8, round(size * rng.uniform(0.33, 0.85))),) * 2, Image.Resampling.BILINEAR)
    if rng.random() < 0.3:
        picture.save(stored := io.BytesIO(), "JPEG", quality=int(rng.integers(35, 95)))
        picture = Image.open(stored)
    picture = picture.resize((size, size), Image.Resampling.BICUBIC)
    if rng.random() < 0.2 and mask.any():
        rows, columns = (np.flatnonzero(mask.any(axis)) for axis in (1, 0))
        above, beside = (int(rng.uniform(0.5, 1) * min(on[0], size - 1 - on[-1], size // 4)) for on in (rows, columns))
        box = (0, above, size, size - above) if above > beside else (beside, 0, size - beside, size)
        picture = picture.crop(box)
        return fit_image(picture, size)
    return np.asarray(picture)
