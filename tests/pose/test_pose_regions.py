"""The regions among which a search without a box chooses."""

import numpy as np
import pytest

from capsie_hub import PoseEstimator
from capsie_hub.pose.cameras.geometry import Photograph
from capsie_hub.pose.search.locating import FrameTokens, locate
from capsie_hub.pose.search.regions import Regions, means_by_label, superpixels
from capsie_hub.pose.target.colours import opponent_colours
from helpers.pose_samples import INTRINSICS, SHORT_SEARCH, bracket, photograph, placed, tiny_model


def test_a_patch_is_a_region_whose_borders_leave_the_grid():
    pixels = np.full((60, 90, 3), (40, 160, 60), np.uint8)
    pixels[14:41, 20:58] = (200, 40, 40)
    colours = opponent_colours(pixels)
    labels = superpixels(colours)
    regions = Regions(labels, [means_by_label(colours, labels)])
    patch = np.flatnonzero((regions.boxes == (20, 14, 58, 41)).all(1))[-1]  # earlier ones lack some of its pieces
    frame = regions.shares.argmax()
    red = means_by_label(pixels, labels)[:, 0]
    assert regions.means(red)[[patch, frame]] == pytest.approx([200, pixels[..., 0].mean()], abs=8)
    assert regions.maxima(red)[frame] == 200
    assert regions.means_around(red)[patch] < 48
    assert regions.fills[patch] > 0.9
    assert regions.sides_on_border[[patch, frame]].tolist() == [0, 4]


@pytest.mark.parametrize("distance", [200, 420, 1000])
def test_only_places_of_a_size_that_the_distances_allow_are_located(distance):
    target = PoseEstimator(tiny_model(), bracket(), templates=2, settings=SHORT_SEARCH)._target
    picture = Photograph(photograph(placed(1))[0], INTRINSICS)
    radii = distance / target.shape.radius
    picture.distances = (0.95 * radii, 1.05 * radii)
    located = locate(target, FrameTokens(target.network, picture, 300))
    spans = [
        place.window.tan_half_fov * place.sides.max() * radii for place, _ in located
    ]  # in radii, at that distance
    assert 0.5 < min(spans) <= max(spans) < 3.6
