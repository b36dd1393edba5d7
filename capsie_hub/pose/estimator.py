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
from capsie_hub.pose.inputs import checked_colour, checked_distance, checked_shot, checked_up, one_picture
from capsie_hub.pose.network import Network
from capsie_hub.pose.saving import load_target, save_target
from capsie_hub.pose.search.locating import FrameTokens
from capsie_hub.pose.search.pipeline import find_in_box, find_in_frame
from capsie_hub.pose.search.target import Target
from capsie_hub.pose.settings import SearchSettings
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
        colour: The object's one colour, in place of the mesh's own: a name, a code such as "#e0a020", or RGB.
        templates: How many views of the mesh the model looks at beforehand.
        settings: How much work an estimate does.
    """

    def __init__(
        self,
        model: CapsIE,
        mesh: str | os.PathLike[str] | TriangleMesh,
        *,
        up: Any = None,
        templates: int = TEMPLATES,
        settings: SearchSettings | None = None,
        colour: Any = None,
    ) -> None:
        self._target = prepare(model, mesh, up=up, templates=templates, settings=settings, colour=colour)

    @property
    def model(self) -> CapsIE:
        return self._target.network.model

    @property
    def mesh(self) -> TriangleMesh:
        return self._target.shape.mesh

    @property
    def settings(self) -> SearchSettings:
        return self._target.settings

    def estimate(
        self,
        image: ImageSource,
        *,
        box: Any = None,
        mask: ImageSource | None = None,
        intrinsics: Any = None,
        distance: Any = None,
    ) -> Pose:
        """The object's pose in one picture. With neither `box` nor `mask`, the whole picture is searched for it.

        Args:
            image: A path, a PIL image, an array or a tensor. The other arguments refer to it upright and at full size.
            box: Left, top, right and bottom of what is visible of the object, in pixels.
            mask: An image or an array that marks the object, in place of a box.
            intrinsics: OpenCV's 3x3 camera matrix, (fx, fy, cx, cy), or the path of a calibration file of OpenCV or
                ROS. Without it the EXIF focal length is used, or else a guess, and the distance is approximate.
            distance: The nearest and the furthest that the object's centre can be, in the mesh's units. A pose outside
                that range is given only if no other is found, and has a confidence of 0.
        """
        photograph, box, camera = checked_shot(image, intrinsics=intrinsics, box=box, mask=mask)
        target = self._target
        photograph.distances = checked_distance(distance, target.shape.radius)
        if box is None:
            finding = find_in_frame(target, FrameTokens(target.network, photograph, target.settings.frame_tokens))
        else:
            finding = find_in_box(target, photograph, photograph.place(box))
        alternatives = tuple(Pose.of_shape(target.shape, camera, *other) for other in finding.alternatives)
        return Pose.of_shape(target.shape, camera, finding.camera_from_shape, finding.confidence, alternatives)

    def overlay(self, image: ImageSource, found: Pose) -> Image.Image:
        """The picture with the outline, orange if the confidence is low, and x, y and z in red, green and blue."""
        return draw_overlay(one_picture(image), self._target.shape, found)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> Path:
        """Write the templates together with the model and the mesh."""
        return save_target(self._target, folder, overwrite=overwrite)

    @classmethod
    def load(
        cls, folder: str | Path, *, device: str | torch.device = "cpu", settings: SearchSettings | None = None
    ) -> "PoseEstimator":
        """The saved estimator, with its model on `device`. `settings` replace the saved ones."""
        estimator = cls.__new__(cls)
        estimator._target = load_target(folder, device, _checked_settings(settings))
        return estimator


def prepare(
    model: CapsIE,
    mesh: str | os.PathLike[str] | TriangleMesh,
    *,
    up: Any = None,
    templates: int = TEMPLATES,
    settings: SearchSettings | None = None,
    colour: Any = None,
) -> Target:
    network = Network(checked_model(model))
    direction = checked_up(up)
    settings = _checked_settings(settings) or SearchSettings()
    if not isinstance(templates, Integral) or not 1 <= templates <= MOST_TEMPLATES:
        raise CapsIEError(f"templates is {templates!r}. Give a whole number from 1 to {MOST_TEMPLATES:,}.")
    if not isinstance(mesh, str | os.PathLike | TriangleMesh):
        raise CapsIEError(f"mesh is of type {type(mesh).__name__}. Give a path, or TriangleMesh(vertices, faces).")
    loaded = mesh if isinstance(mesh, TriangleMesh) else load_mesh(mesh)
    if colour is not None:
        loaded = TriangleMesh(loaded.vertices, loaded.faces, checked_colour(colour), unit=loaded.unit)
    shape = Shape(loaded)
    shape_up = None if direction is None else shape.axes @ direction
    return Target(network, shape, make_templates(network, shape, int(templates)), settings, shape_up)


def _checked_settings(settings: Any) -> SearchSettings | None:
    if settings is not None and not isinstance(settings, SearchSettings):
        raise CapsIEError(f"settings is of type {type(settings).__name__}. Give capsie_hub.SearchSettings(...).")
    return settings
