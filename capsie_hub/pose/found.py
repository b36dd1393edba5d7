"""An estimate, and its picture."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage
from scipy.spatial.transform import Rotation

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh import render
from capsie_hub.pose.camera import Box, Photograph, moved
from capsie_hub.pose.inputs import IntrinsicsSource
from capsie_hub.pose.shape import Shape

CONFIDENT = 0.5
OUTLINE_COLOURS = {True: (0, 255, 200), False: (255, 150, 0)}  # by whether the pose is confident
AXIS_COLOURS = ((255, 40, 40), (40, 220, 40), (50, 110, 255))
LARGEST_OUTLINE = 1000  # pixels; a larger one is drawn at this size and enlarged


@dataclass(frozen=True, eq=False)
class Pose:
    """From the mesh file's frame to the camera's (x right, y down, z forward), in the file's units."""

    matrix: np.ndarray  # (4, 4)
    box: Box  # of the whole mesh in this pose, also where it is hidden or beyond the picture
    confidence: float  # 0..1; below a half, the object is probably absent or the pose wrong
    intrinsics: np.ndarray = field(repr=False)  # (3, 3)
    intrinsics_from: IntrinsicsSource  # unless "given", the distance is approximate
    image_size: tuple[int, int] = field(repr=False)
    alternatives: tuple["Pose", ...] = ()  # other distinct poses that fit about as well, best first

    @property
    def rotation(self) -> np.ndarray:
        """(4,) xyzw, with w >= 0."""
        return np.asarray(Rotation.from_matrix(self.matrix[:3, :3]).as_quat(canonical=True))

    @property
    def translation(self) -> np.ndarray:
        """(3,): where the file's origin is."""
        return self.matrix[:3, 3].copy()

    def to_dict(self) -> dict[str, Any]:
        """Plain values, for JSON."""
        return {
            **self._placement(),
            "alternatives": [alternative._placement() for alternative in self.alternatives],
            "intrinsics": self.intrinsics.tolist(),
            "intrinsics_from": self.intrinsics_from,
        }

    def _placement(self) -> dict[str, Any]:
        return {
            "rotation": self.rotation.tolist(),
            "translation": self.translation.tolist(),
            "matrix": self.matrix.tolist(),
            "box": list(self.box),
            "confidence": self.confidence,
        }


def draw_overlay(image: Image.Image, shape: Shape, found: Pose) -> Image.Image:
    """Draws on `image`. The file's axes start from the mesh's centre, since its origin may be far away."""
    if not isinstance(found, Pose):
        raise CapsIEError(f"found is of type {type(found).__name__}. Pass what estimate returned.")
    if image.size != found.image_size:
        raise CapsIEError(
            f"The picture is {image.width} x {image.height}, and the pose was found in one of "
            f"{found.image_size[0]} x {found.image_size[1]}. Pass the same picture."
        )
    width = max(1, round(max(image.size) / 500))
    _draw_outline(image, shape, found, width)
    centre = np.linalg.inv(shape.from_file)[:3, 3]
    ends = moved(found.matrix, centre + 0.7 * shape.radius * np.eye(4, 3, k=-1))
    start, *tips = Photograph(image, found.intrinsics).project(ends / shape.radius).clip(-1e5, 1e5).tolist()
    for axis in np.argsort(-ends[1:, 2]):  # the nearest on top
        ImageDraw.Draw(image).line([*start, *tips[axis]], fill=AXIS_COLOURS[axis], width=width + 1)
    return image


def _draw_outline(image: Image.Image, shape: Shape, found: Pose, width: int) -> None:
    corners = np.reshape(found.box, (2, 2))
    margin = 0.05 * np.ptp(corners, axis=0).max() + 2 * width + 2
    low, high = (corners + np.array([[-margin], [margin]])).clip(0, image.size).astype(int)
    if (high <= low).any():
        return
    size = np.ceil((high - low) * min(1, LARGEST_OUTLINE / (high - low).max())).astype(int)
    scale = size / (high - low)
    to_region = np.diag([*scale, 1.0])
    to_region[:2, 2] = (0.5 - low) * scale - 0.5
    mask = render(shape.mesh, found.matrix, to_region @ found.intrinsics, tuple(size), shaded=False).mask
    outline = ndimage.binary_dilation(mask, iterations=max(1, round(width * scale[0]))) & ~mask
    stencil = Image.fromarray(np.uint8(255) * outline).resize(tuple(high - low), Image.Resampling.BILINEAR)
    image.paste(OUTLINE_COLOURS[found.confidence >= CONFIDENT], (*low.tolist(), *high.tolist()), stencil)
