"""An estimate, and its picture."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage
from scipy.spatial.transform import Rotation

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh import render
from capsie_hub.pose.cameras.geometry import Box, Photograph, transform
from capsie_hub.pose.cameras.lens import Camera, Distortion, IntrinsicsSource
from capsie_hub.pose.target.shape import Shape

CONFIDENT = 0.5
SURE = 0.9  # a confidence that ends a search
UNIT_NAMES = {1e-6: "um", 0.001: "mm", 0.01: "cm", 0.0254: "in", 0.3048: "ft", 1: "m"}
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
    distortion: Distortion | None = field(default=None, repr=False)  # of the lens, if a calibration file gave one
    unit: float | None = field(default=None, repr=False)  # metres in one unit of the translation, if the mesh says

    @classmethod
    def of_shape(
        cls, shape: Shape, camera: Camera, pose: np.ndarray, confidence: float, alternatives: tuple["Pose", ...] = ()
    ) -> "Pose":
        """A pose of the shape, in the terms of the user's mesh file and picture."""
        box = camera.box_around(transform(pose, shape.hull))
        placement = shape.camera_from_mesh(pose), box, confidence
        seen_by = camera.intrinsics.copy(), camera.source, camera.size
        return cls(*placement, *seen_by, alternatives, camera.distortion, shape.mesh.unit)

    @classmethod
    def from_dict(cls, fields: dict[str, Any], image_size: tuple[int, int]) -> "Pose":
        """What `to_dict` gave, without its alternatives."""
        lens = fields.get("distortion")
        distortion = Distortion(lens["model"], tuple(lens["coefficients"])) if lens else None
        placement = np.array(fields["matrix"]), tuple(fields["box"]), fields["confidence"]
        seen_by = np.array(fields["intrinsics"]), fields["intrinsics_from"], image_size
        return cls(*placement, *seen_by, (), distortion, fields.get("metres_per_unit"))

    @property
    def is_confident(self) -> bool:
        """If not, the object counts as not found, and this is only the best guess."""
        return bool(self.confidence >= CONFIDENT)

    @property
    def unit_name(self) -> str | None:
        return None if self.unit is None else UNIT_NAMES.get(round(self.unit, 12), f"x {self.unit:g} m")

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
            "found": self.is_confident,
            **self._placement(),
            "unit": self.unit_name,
            "metres_per_unit": self.unit,
            "alternatives": [alternative._placement() for alternative in self.alternatives],
            "intrinsics": self.intrinsics.tolist(),
            "intrinsics_from": self.intrinsics_from,
            **({} if self.distortion is None else {"distortion": self.distortion._asdict()}),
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
    camera = Camera(found.intrinsics, image.size, distortion=found.distortion)
    project = Photograph(image, camera.pinhole).project
    pose = shape.camera_from_shape(found.matrix)
    draw = ImageDraw.Draw(image)
    hull = project(transform(pose, shape.hull))
    margin = 0.05 * np.ptp(hull, axis=0).max() + 2 * width + 2
    low, high = np.clip([hull.min(0) - margin, hull.max(0) + margin], 0, camera.pinhole_size).astype(int)
    if (low < high).all():
        step = max(1, (high - low).max() / LARGEST_OUTLINE)  # pixels of the picture in one of the rendering
        to_pixels = np.array([[step, 0, low[0]], [0, step, low[1]], [0, 0, 1]])
        size = np.ceil((high - low) / step).astype(int)
        mask = render(shape.mesh, found.matrix, np.linalg.solve(to_pixels, camera.pinhole), size, shaded=False).mask
        outline = ndimage.binary_dilation(mask, iterations=max(1, round(width / step))) & ~mask
        centres = camera.distorted(low + step * np.argwhere(outline.T))
        for dot in np.hstack([centres - (step - 1) / 2, centres + (step - 1) / 2]).round().tolist():
            draw.rectangle(dot, OUTLINE_COLOURS[found.is_confident])
    lengths = np.linspace(0, 0.7, 2 if found.distortion is None else 12)  # a lens bends the axes
    axes = transform(pose, shape.axes.T[:, None] * lengths[:, None])
    for axis in np.argsort(-axes[:, -1, 2]):  # the nearest on top
        line = camera.distorted(project(axes[axis]).clip(-1e5, 1e5) - 0.5) + 0.5
        draw.line(line.ravel().tolist(), AXIS_COLOURS[axis], width + 1)
    return image
