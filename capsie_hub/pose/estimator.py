"""`PoseEstimator`."""

import itertools
import os
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from capsie_hub.errors import CapsIEError
from capsie_hub.images.read import ImageSource
from capsie_hub.mesh import TriangleMesh, load_mesh
from capsie_hub.model import CapsIE, checked_model
from capsie_hub.pose import inputs
from capsie_hub.pose.alignment.fitting import NEAREST
from capsie_hub.pose.cameras.depth import checked_depth
from capsie_hub.pose.cameras.geometry import Box, Photograph, degrees_between, transform
from capsie_hub.pose.cameras.lens import Camera
from capsie_hub.pose.found import Pose, draw_overlay
from capsie_hub.pose.search.instances import find_all, find_from, find_one
from capsie_hub.pose.search.pipeline import Hypothesis
from capsie_hub.pose.search.proposing import SEPARATION
from capsie_hub.pose.settings import SearchSettings
from capsie_hub.pose.target.network import Network
from capsie_hub.pose.target.prepared import Target
from capsie_hub.pose.target.saving import load_target, save_target
from capsie_hub.pose.target.shape import Shape
from capsie_hub.pose.target.symmetries import checked_symmetries
from capsie_hub.pose.target.templates import TEMPLATES, make_templates
from capsie_hub.pose.tracking.tracker import Tracker

MOST_TEMPLATES = 1000
ENDED = object()


class PoseEstimator:
    """Finds the pose of one rigid object in photographs, from its mesh. Threads can share an estimator.

    Args:
        model: A model with geometric capsules on a vision transformer, such as capsie-dino.
        mesh: A mesh file, or what `capsie_hub.mesh.load_mesh` returns. Its colours help, if they are the object's.
        up: The mesh's axis that points up, such as "z" or "-y", or a direction. Give it only if the object always
            stands that way, and the pictures are upright and taken from its side or from above.
        colour: The object's one colour, in place of the mesh's own: a name, a code such as "#e0a020", or RGB.
        symmetries: The object's entry of BOP's models_info.json, or a list of 4x4 matrices. Of the poses that look
            the same, a result is the one turned least from the previous pose, or else from the camera's axes.
        templates: How many views of the mesh the model looks at beforehand.
        settings: How much work an estimate does.
    """

    _target: Target

    def __init__(
        self,
        model: CapsIE,
        mesh: str | os.PathLike[str] | TriangleMesh,
        *,
        up: Any = None,
        symmetries: Any = None,
        templates: int = TEMPLATES,
        settings: SearchSettings | None = None,
        colour: Any = None,
    ) -> None:
        network = Network(checked_model(model))
        direction = inputs.checked_up(up)
        settings = _checked_settings(settings) or SearchSettings()
        if not isinstance(templates, Integral) or not 1 <= templates <= MOST_TEMPLATES:
            raise CapsIEError(f"templates is {templates!r}. Give a whole number from 1 to {MOST_TEMPLATES:,}.")
        if not isinstance(mesh, str | os.PathLike | TriangleMesh):
            raise CapsIEError(f"mesh is of type {type(mesh).__name__}. Give a path, or TriangleMesh(vertices, faces).")
        loaded = mesh if isinstance(mesh, TriangleMesh) else load_mesh(mesh)
        if colour is not None:
            loaded = TriangleMesh(loaded.vertices, loaded.faces, inputs.checked_colour(colour), unit=loaded.unit)
        shape = Shape(loaded)
        shape_up = None if direction is None else shape.axes @ direction
        self._target = Target(network, shape, make_templates(network, shape, int(templates)), settings, shape_up)
        if symmetries is not None:
            self._target.symmetries = checked_symmetries(symmetries, shape)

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
        depth: Any = None,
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
            depth: The z of each pixel in the mesh's units, as an array or a file. It is 0 or NaN where it is missing.
        """
        photograph, box, camera = self._observation(image, intrinsics, depth, distance, box=box, mask=mask)
        return self._as_pose(find_one(self._target, photograph, box), camera)

    def estimate_all(
        self, image: ImageSource, *, intrinsics: Any = None, depth: Any = None, distance: Any = None
    ) -> list[Pose]:
        """Every confident instance in one picture, best first. The list may be empty."""
        photograph, _, camera = self._observation(image, intrinsics, depth, distance)
        return [self._as_pose(hypothesis, camera) for hypothesis in find_all(self._target, photograph)]

    def refine(self, image: ImageSource, pose: Any, *, intrinsics: Any = None, depth: Any = None) -> Pose:
        """Improves and scores a `Pose` or a 4x4 matrix that is within some 20 degrees of the truth."""
        photograph, _, camera = self._observation(image, intrinsics, depth)
        start = self._start(pose, photograph)
        return self._as_pose(find_from(self._target, photograph, start), camera, start)

    def track(
        self,
        frames: Iterable[ImageSource],
        *,
        pose: Any = None,
        box: Any = None,
        intrinsics: Any = None,
        depth: Iterable[Any] | None = None,
        avoid: Collection[Pose] = (),
    ) -> Iterator[Pose]:
        """One pose for each frame, given before the next frame is read. The confidence is low while the object is lost.

        Args:
            frames: Any iterable of pictures of one size, such as a live camera's.
            pose: A `Pose` or a 4x4 matrix for the first frame. With neither this nor `box`, that frame is searched.
            box: The object's box in the first frame.
            intrinsics: As for `estimate`.
            depth: An iterable with a depth map, or None, for each frame.
            avoid: The latest poses of other tracks of this mesh, whose objects this one leaves alone. It is read again
                for each frame, so keep it up to date.
        """
        if pose is not None and box is not None:
            raise CapsIEError("Both a pose and a box were given. Give one of them.")
        depths = itertools.repeat(None) if depth is None else inputs.checked_sequence(depth, "depth", "depth maps")
        pictures = inputs.checked_sequence(frames, "frames", "pictures")
        shape = self._target.shape

        def poses() -> Iterator[Pose]:  # apart, so that the arguments are checked before the first pose is asked for
            tracker = None
            is_unit_known = False  # once it is, a frame that shows only a far wall is no mistake
            for number, frame in enumerate(pictures):
                if (depth := next(depths, ENDED)) is ENDED:
                    raise CapsIEError(f"depth ended at frame {number}. Give a depth map, or None, for each frame.")
                photograph, start_box, camera = inputs.observe(frame, intrinsics, box=None if tracker else box)
                photograph.depth = checked_depth(depth, camera, shape.radius, is_unit_known=is_unit_known)
                is_unit_known |= photograph.depth is not None
                held = [shape.camera_from_shape(other.matrix) for other in avoid if other.is_confident]
                photograph.taken = [partial(shape.overlaps, other) for other in held]
                if tracker is None:
                    size = camera.size
                    previous = None if pose is None else self._start(pose, photograph)
                    tracker = Tracker(self._target, photograph, previous, start_box)
                elif camera.size != size:
                    raise CapsIEError(f"Frame {number} has the size {camera.size}, and not {size}. Give one video.")
                else:
                    tracker.update(photograph)
                found = self._as_pose(Hypothesis(tracker.camera_from_shape, tracker.confidence), camera, previous)
                previous = shape.camera_from_shape(found.matrix)
                yield found

        return poses()

    def _observation(
        self, image: ImageSource, intrinsics: Any, depth: Any, distance: Any = None, **place: Any
    ) -> tuple[Photograph, Box | None, Camera]:
        photograph, box, camera = inputs.observe(image, intrinsics, **place)
        photograph.distances = inputs.checked_distance(distance, self._target.shape.radius)
        photograph.depth = checked_depth(depth, camera, self._target.shape.radius)
        return photograph, box, camera

    def _start(self, pose: Any, photograph: Photograph) -> np.ndarray:
        shape = self._target.shape
        start = shape.camera_from_shape(inputs.checked_rigid(pose.matrix if isinstance(pose, Pose) else pose, "pose"))
        corners = photograph.project(transform(start, shape.hull))
        shown = np.minimum(corners.max(0), photograph.image.size) - np.maximum(corners.min(0), 0)
        if start[2, 3] < NEAREST or shown.min() <= 0 or shown.max() < inputs.SMALLEST_BOX:
            raise CapsIEError(
                "In this pose the mesh is behind or around the camera, outside the picture, or too far to see. Give "
                "the matrix from the mesh's frame to the camera's (x right, y down, z forward), in the mesh's units."
            )
        return start

    def _as_pose(self, hypothesis: Hypothesis, camera: Camera, previous: np.ndarray | None = None) -> Pose:
        shape, symmetries = self._target.shape, self._target.symmetries
        reference = shape.axes.T if previous is None else previous
        equivalents = hypothesis.camera_from_shape @ symmetries
        pose = equivalents[degrees_between(equivalents, reference).argmin()]
        known = [pose]
        alternatives = []
        for other, confidence, *_ in hypothesis.alternatives:
            if all(degrees_between(other @ symmetries, earlier).min() > SEPARATION / 2 for earlier in known):
                known.append(other)
                alternatives.append(Pose.of_shape(shape, camera, other, confidence))
        return Pose.of_shape(shape, camera, pose, hypothesis.confidence, tuple(alternatives))

    def overlay(self, image: ImageSource, found: Pose) -> Image.Image:
        """The picture with the outline, orange if the confidence is low, and x, y and z in red, green and blue."""
        return draw_overlay(inputs.one_picture(image), self._target.shape, found)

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


def _checked_settings(settings: Any) -> SearchSettings | None:
    if settings is not None and not isinstance(settings, SearchSettings):
        raise CapsIEError(f"settings is of type {type(settings).__name__}. Give capsie_hub.SearchSettings(...).")
    return settings
