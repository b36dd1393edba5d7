"""The rivals' scores, the sets that the evaluation makes, and the score of uncertainty."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

from capsie_hub.rotations import angle_between
from capsie_train.evaluation.features.extraction import Features
from capsie_train.evaluation.metrics import area_under_curve
from capsie_train.evaluation.rivals import RIVALS, score_rivals, score_vectors
from capsie_train.evaluation.sets.derived import PrintedContainers, UpsideDown
from capsie_train.evaluation.tasks.rotations import reliability
from helpers.evaluation_sets import NoiseViews
from helpers.tiny import skip_offline


def test_a_rival_is_as_good_as_its_features_say():
    turns = Rotation.from_euler("y", [[0], [30], [60], [90]] * 3, degrees=True).as_quat().astype(np.float32)
    by_view, by_object = np.tile(np.eye(4, dtype=np.float32), (3, 1)), np.eye(3, dtype=np.float32).repeat(4, 0)
    of_view, of_object = (
        score_vectors(Features(NoiseViews([4] * 3), {"embedding": vectors, "rotations": turns}), torch.zeros(3).long())
        for vectors in (by_view, by_object)
    )
    assert of_view["photographs/retrieval"]["mrr"] == 1
    assert of_view["photographs/relative-rotation"]["median_degrees"] < 0.01
    assert of_view["photographs/identity/embedding"]["top1"] == pytest.approx(1 / 3)
    assert of_object["photographs/retrieval"]["h@1"] == pytest.approx(1 / 4)
    assert of_object["photographs/relative-rotation"]["median_degrees"] == pytest.approx(30, abs=0.01)
    assert of_object["photographs/identity/embedding"]["top1"] == 1


def test_every_rival_recognises_a_repeated_picture():
    views = NoiseViews([2] * 3)
    read = views.read
    views.read = lambda index: read(index, [0, 0])
    scores = skip_offline(score_rivals, views, torch.zeros(3).long())
    assert scores == {name: {"photographs/identity/embedding": {"top1": 1}} for name in RIVALS}


def test_upside_down_pictures_come_with_upside_down_rotations():
    upright = NoiseViews([2])
    before, after = upright.read(0), UpsideDown(upright).read(0)
    np.testing.assert_array_equal(after.images, np.rot90(before.images, 2, (1, 2)))
    seen, turned = (Rotation.from_quat(views.rotations).apply([1, 2, 3]) for views in (before, after))
    np.testing.assert_allclose(turned, seen * [-1, -1, 1], atol=1e-5)


def test_a_printed_can_turns_by_thirty_degrees(tmp_path):
    Image.fromarray(NoiseViews([1]).read(0).images[0]).save(tmp_path / "print.png")
    views = PrintedContainers(tmp_path, 32).read(0)
    assert angle_between(*torch.from_numpy(views.rotations)) == pytest.approx(30, abs=0.01)
    assert (
        np.ptp(views.images.astype(int), axis=0).max() > 50
        and views.images[0, 0].tolist() == views.images[1, 0].tolist()
    )


def test_reliability_counts_the_wrong_among_the_answers_called_reliable():
    scores = reliability(torch.tensor([5.0, 50, 40, 90, 170]), torch.tensor([10.0, 29, 20, 30, 90]))
    assert scores["reliable"].value == pytest.approx(3 / 5)
    assert scores["wrong_among_reliable"] == pytest.approx((1 / 3, 3 / 5))


def test_the_area_under_the_curve():
    scores, positive = torch.tensor([1.0, 2, 2, 3, 0]), torch.tensor([False, False, True, True, True])
    assert area_under_curve(scores, positive) == pytest.approx((1.5 + 2 + 0) / 6)
