"""From one frame's pose to the next one's, without the network.

As in ICG+ (Stoiber et al., 2023), one fit joins sparse lines across the outline, whose colour statistics carry over
between frames, with the object's texture in a keyframe, the measured depth and a prior on the step.
"""

from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from capsie_hub.pose.alignment.fitting import Matches
from capsie_hub.pose.alignment.outline import Edges, colour_histograms
from capsie_hub.pose.alignment.surface import fit_rendering
from capsie_hub.pose.cameras.geometry import Photograph, Window, degrees_between, rigid, transform
from capsie_hub.pose.target.shape import DRAWN_SIZE, Rendering, Shape
from capsie_hub.pose.tracking.patches import UNKNOWN, patch_matches, reproject

MARGIN = 1.5
SIZE = DRAWN_SIZE // 2  # of the pictures whose patches are matched
# How much each pass reduces the pictures, and its stride across the outline. They end once the pose has converged.
PASSES = ((2, 0.036), (1, 0.018), (1, 0.012), (1, 0.012))
SLOW = (0.005, 0.025)  # steps of an object that counts as still, and as moving, in half widths of the window
PRIOR = (3, 30)  # the precision of the expected pose when it moves, and when it is still. A sharp edge has 2
# Shading does not turn with the object, and is not that of the render, so such patches count less than the outline.
TURNING_SHARE = 0.3
DRAWN_SHARE = 0.3
TOLERANCES = np.array([4, 2, 1.5])  # in strides
MOMENTUM = 0.6  # the share of the last step that is expected again
LEARNING_RATE = 0.2  # of the colours
KEYFRAME_CHANGE = (12, 0.15)  # the degrees, or the share of the distance, after which another keyframe is taken
NEARBY = 0.12  # in half widths of the window
SHARP = 0.5  # the least precision of an edge that counts as found, since every line has some best place
HELD = 0.15  # the least evidence that the object is still there


class Keyframe(NamedTuple):
    render: Rendering
    picture: np.ndarray  # (DRAWN_SIZE, DRAWN_SIZE, 3), through the rendering's window

    def expected(self, render: Rendering) -> np.ndarray:
        """This picture, warped to the rendering's pose. It is negative where it did not show the object."""
        own, other = (rigid(one.window.turn) @ one.camera_from_shape for one in (self.render, render))
        to_rays = rigid(np.linalg.inv(render.window.intrinsics(len(render.depth))))
        warp = rigid(self.render.window.intrinsics(DRAWN_SIZE)) @ own @ np.linalg.inv(other) @ to_rays
        expected = np.full(render.colours.shape, UNKNOWN)
        reproject(self.picture, self.render.depth, warp, render.depth, expected)
        return expected


class LocalTracker:
    def __init__(self, shape: Shape, photograph: Photograph, camera_from_shape: np.ndarray) -> None:
        self._shape = shape
        self.camera_from_shape = self._earlier = camera_from_shape
        window = shape.window(camera_from_shape, MARGIN)
        self.keyframe = Keyframe(shape.draw(camera_from_shape, window), photograph.crop(window, DRAWN_SIZE))
        self.matches_keyframe = self.is_still = True
        self.inliers = 1.0  # their shares of the outline and of both kinds of patches, added up. A good fit has 1 to 2
        self._histograms = colour_histograms(self.keyframe.picture, self.keyframe.render.mask)

    def follow(self, photograph: Photograph) -> bool:
        """Whether it held on. If not, it keeps its pose and learns nothing."""
        last, earlier = self.camera_from_shape, self._earlier
        turn = Rotation.from_matrix(last[:3, :3] @ earlier[:3, :3].T) ** MOMENTUM
        pose = rigid(turn.as_matrix() @ last[:3, :3], last[:3, 3] + MOMENTUM * (last - earlier)[:3, 3])
        window = self._shape.window(pose, MARGIN)
        edges = Edges(photograph, window, self._histograms)
        seen = np.asarray(Image.fromarray(edges.picture).reduce(DRAWN_SIZE // SIZE), np.float32)
        ends = self._shape.hull[:: 1 + len(self._shape.hull) // 12]
        expected, stopped = (window.project(transform(one, ends)) for one in (pose, last))
        stillness = np.interp(np.abs(expected - stopped).max(), SLOW, (1, 0))
        precision = np.interp(stillness, (0, 1), PRIOR) / len(ends)
        prior = Matches(ends, expected, np.tile(precision * np.eye(2), (len(ends), 1, 1)))
        for number, (reduction, stride) in enumerate(PASSES):
            render = self._shape.draw(pose, window, SIZE)
            remembered = patch_matches(render, self.keyframe.expected(render), seen, reduction)
            # The mesh's own colours and creases do not drift, as one keyframe after another would.
            drawn = patch_matches(render, np.where(render.mask[..., None], render.colours, UNKNOWN), seen, reduction)
            outline = edges.matches(render, stride)
            absolute = _joined(outline, drawn.scaled(DRAWN_SHARE))
            # Only on a still object do lost patches mean that something is in front: a turn changes the light too.
            absolute = absolute.scaled(_visibility(absolute, remembered) ** (3 * stillness))
            joined = _joined(absolute, remembered.scaled(np.interp(stillness, (0, 1), (TURNING_SHARE, 1))), prior)
            pose = fit_rendering(photograph, render, stride * TOLERANCES, joined)
            before, after = (window.project(transform(one, ends)) for one in (render.camera_from_shape, pose))
            if number and np.abs(after - before).max() < stride:
                break

        self._earlier = last
        histograms = colour_histograms(edges.picture[::2, ::2], render.mask)
        contrast = (histograms[0] - histograms[1]) @ (self._histograms[0] / self._histograms.sum(0))
        sharp = outline.scaled(outline.weights > SHARP)
        shares = [_inlier_share(matches, pose, window) for matches in (remembered, drawn, sharp)]
        self.inliers = sum(shares)
        self.is_still = np.abs(after - stopped).max() < SLOW[1]
        self.matches_keyframe = shares[0] >= HELD
        if not self.matches_keyframe and contrast < 2 * HELD:
            return False
        self.camera_from_shape = pose
        self._histograms += LEARNING_RATE * (histograms - self._histograms)
        key = self.keyframe.render
        degrees = degrees_between(window.turn @ pose[:3, :3], key.window.turn @ key.camera_from_shape[:3, :3])
        if degrees > KEYFRAME_CHANGE[0] or abs(pose[2, 3] / key.camera_from_shape[2, 3] - 1) > KEYFRAME_CHANGE[1]:
            self.keyframe = Keyframe(self._shape.draw(pose, window), edges.picture)
        return True


def _joined(*terms: Matches) -> Matches:
    return Matches._make(map(np.concatenate, zip(*terms, strict=True)))


def _visibility(matches: Matches, remembered: Matches) -> np.ndarray:
    """For each match: the share of the keyframe's patches around it that were found, over that share of them all."""
    is_found = remembered.weights > 0
    usual = (is_found.sum() + 1) / (len(is_found) + 1)
    nearness = np.exp(-cdist(matches.places, remembered.places, "sqeuclidean") / (2 * NEARBY**2))
    share = (nearness @ is_found + 0.3 * usual) / (nearness.sum(1) + 0.3)
    return np.asarray(np.minimum(share / usual, 1))


def _inlier_share(matches: Matches, camera_from_shape: np.ndarray, window: Window) -> float:
    """Of the matches, those that the pose meets within a pixel. A handful count for little."""
    misses = np.linalg.norm(matches.places - window.project(transform(camera_from_shape, matches.points)), axis=1)
    return float(((misses < 2 / SIZE) & (matches.weights > 0)).sum() / (len(misses) + 5))
