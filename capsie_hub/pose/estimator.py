"""`PoseEstimator`."""

import os
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from capsie_hub.errors import CapsIEError
from capsie_hub.images.read import ImageSource
from capsie_hub.mesh import TriangleMesh, load_mesh
from capsie_hub.model import CapsIE, checked_model
from capsie_hub.pose.found import Pose, draw_overlay
from capsie_hub.pose.inputs import checked_shot, checked_up, one_picture
from capsie_hub.pose.network import Network
from capsie_hub.pose.saving import load_finder, save_finder
from capsie_hub.pose.search.finder import Finder
from capsie_hub.pose.search.locating import FrameTokens
from capsie_hub.pose.shape import Shape
from capsie_hub.pose.templates import TEMPLATES, make_templates

MOST_TEMPLATES = 1000


class PoseEstimator:
    """Finds the pose of one rigid object in photographs, from its mesh. Threads can share an estimator.

    Args:
        model: A model with geometric capsules on a vision transformer, such as capsie-dino.
        mesh: A mesh file, or what `capsie_hub.mesh.load_mesh` returns. Its colours help, if they are the object's.
        up: The mesh's axis that points up, such as "z" or "-y", or a direction. Give it only if the object always
            stands that way, and the pictures are upright and taken from its side or from above.
        templates: How many views of the mesh the model looks at beforehand.
    """

    def __init__(
        self, model: CapsIE, mesh: str | os.PathLike[str] | TriangleMesh, *, up: Any = None, templates: int = TEMPLATES
    ) -> None:
        self._finder = prepare(model, mesh, up=up, templates=templates)

    @property
    def model(self) -> CapsIE:
        return self._finder.network.model

    @property
    def mesh(self) -> TriangleMesh:
        return self._finder.shape.mesh

    def estimate(
        self, image: ImageSource, *, box: Any = None, mask: ImageSource | None = None, intrinsics: Any = None
    ) -> Pose:
        """The object's pose in one picture. With neither `box` nor `mask`, the whole picture is searched for it.

        Args:
            image: A path, a PIL image, an array or a tensor. The other arguments refer to it upright and at full size.
            box: Left, top, right and bottom of what is visible of the object, in pixels.
            mask: An image or an array that marks the object, in place of a box.
            intrinsics: OpenCV's 3x3 camera matrix, (fx, fy, cx, cy), or the path of a calibration file of OpenCV or
                ROS. Without it the EXIF focal length is used, or else a guess, and the distance is approximate.
        """
        photograph, box, camera = checked_shot(image, intrinsics=intrinsics, box=box, mask=mask)
        finder = self._finder
        if box is None:
            finding = finder.anywhere(FrameTokens(finder.network, photograph))
        else:
            finding = finder.at(photograph, photograph.place(box))
        alternatives = tuple(Pose.of_shape(finder.shape, camera, *other) for other in finding.alternatives)
        return Pose.of_shape(finder.shape, camera, finding.pose, finding.confidence, alternatives)

    def overlay(self, image: ImageSource, found: Pose) -> Image.Image:
        """The picture with the outline, orange if the confidence is low, and x, y and z in red, green and blue."""
        return draw_overlay(one_picture(image), self._finder.shape, found)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> Path:
        """Write the templates together with the model and the mesh."""
        return save_finder(self._finder, folder, overwrite=overwrite)

    @classmethod
    def load(cls, folder: str | Path, *, device: str | torch.device = "cpu") -> "PoseEstimator":
        """The saved estimator, with its model on `device`."""
        estimator = cls.__new__(cls)
        estimator._finder = load_finder(folder, device)
        return estimator


def prepare(
    model: CapsIE, mesh: str | os.PathLike[str] | TriangleMesh, *, up: Any = None, templates: int = TEMPLATES
) -> Finder:
    network = Network(checked_model(model))
    direction = checked_up(up)
    if not isinstance(templates, Integral) or not 1 <= templates <= MOST_TEMPLATES:
        raise CapsIEError(f"templates is {templates!r}. Give a whole number from 1 to {MOST_TEMPLATES:,}.")
    if not isinstance(mesh, str | os.PathLike | TriangleMesh):
        raise CapsIEError(f"mesh is of type {type(mesh).__name__}. Give a path, or TriangleMesh(vertices, faces).")
    shape = Shape(mesh if isinstance(mesh, TriangleMesh) else load_mesh(mesh))
    shape_up = None if direction is None else shape.axes @ direction
    return Finder(network, shape, make_templates(network, shape, int(templates)), shape_up)
