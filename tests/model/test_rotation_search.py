import pytest
import torch
from torch.nn.functional import cosine_similarity, normalize

from capsie_hub import CapsIEError
from capsie_hub.layers.predictors import HypernetworkPredictor, WignerPredictor
from capsie_hub.rotation_search import MODE_SEPARATION, search_rotations
from capsie_hub.rotations import angle_between, canonical, multiply, to_matrix

HALF_TURN = torch.tensor([0.0, 1, 0, 0])


def turn_columns(poses, quaternions):
    """A predictor that the search has no shortcut for."""
    return torch.cat([to_matrix(quaternions)[:, None] @ poses[:, :, :3], poses[:, :, 3:]], dim=2).tanh()


@pytest.fixture(params=["wigner", "hypernetwork", "other"])
def predictor(request):
    torch.manual_seed(0)
    return {"wigner": WignerPredictor(), "hypernetwork": HypernetworkPredictor(64), "other": turn_columns}[
        request.param
    ]


def random_rotations(count):
    return canonical(normalize(torch.randn(count, 4)))


def cosines(predictor, a, b, rotations):
    return cosine_similarity(predictor(a, rotations).flatten(1), b.flatten(1))


def test_recovers_an_applied_rotation(predictor):
    poses, truth = torch.randn(24, 4, 4, 4), random_rotations(24)
    truth[:8, 3] = torch.tensor([0, 0, 0, 0, 1e-5, 1e-4, 1e-3, 1e-2])  # half turns, where q changes sign
    truth[8] = torch.tensor([0, 0, 0, 1])
    truth = normalize(truth)
    with torch.inference_mode():
        found = search_rotations(predictor, poses, predictor(poses, truth))
    assert angle_between(found.rotations[:, 0], truth).max() < 0.1
    assert found.scores.min() > 0.9999
    assert (found.rotations[..., 3] >= 0).all()


def test_no_sampled_rotation_beats_the_answer_for_unrelated_poses(predictor):
    a, b = torch.randn(2, 12, 4, 4, 4)
    found = search_rotations(predictor, a, b)
    torch.testing.assert_close(found.scores[:, 0], cosines(predictor, a, b, found.rotations[:, 0]), atol=1e-4, rtol=0)
    sampled = cosines(predictor, a.repeat(2000, 1, 1, 1), b.repeat(2000, 1, 1, 1), random_rotations(24000))
    assert (found.scores[:, 0] >= sampled.view(2000, 12).amax(0) - 1e-4).all()


def test_a_symmetric_object_has_two_equal_modes():
    torch.manual_seed(0)
    predictor, poses, truth = WignerPredictor(), torch.randn(10, 8, 4, 4), random_rotations(10)
    poses = poses + predictor(poses, HALF_TURN.expand(10, 4))
    found = search_rotations(predictor, poses, predictor(poses, truth), modes=4)
    for answer in (truth, multiply(truth, HALF_TURN)):
        assert angle_between(found.rotations[:, :2], answer[:, None]).amin(1).max() < 0.1
    assert found.scores[:, :2].min() > 0.9999 and found.scores[:, 2:].max() < 0.9
    assert (found.scores.diff() <= 0).all()
    apart = angle_between(found.rotations[:, :, None], found.rotations[:, None]) + 180 * torch.eye(4)
    assert apart.min() >= MODE_SEPARATION


def test_a_nearly_round_object_is_still_resolved_across_chunks():
    torch.manual_seed(0)
    predictor, poses, truth = WignerPredictor(), torch.randn(600, 8, 4, 4), random_rotations(600)
    eighths = torch.arange(8) * torch.pi / 8
    about_z = torch.stack([0 * eighths, 0 * eighths, eighths.sin(), eighths.cos()], dim=1)
    poses = 0.05 * poses + sum(predictor(poses, turn.expand(600, 4)) for turn in about_z) / 8
    poses = predictor(poses, random_rotations(600))
    found = search_rotations(predictor, poses, predictor(poses, truth))
    assert angle_between(found.rotations[:, 0], truth).max() < 1


def test_modes_beyond_the_peaks_score_minus_infinity():
    torch.manual_seed(0)
    found = search_rotations(HypernetworkPredictor(16), *torch.randn(2, 3, 1, 4, 4), modes=2)
    assert found.scores[:, 0].isfinite().all() and (found.scores[:, 1] == -torch.inf).all()
    assert torch.equal(found.rotations[:, 0], found.rotations[:, 1])


def test_empty_blank_and_double_precision_poses(predictor):
    blank = torch.zeros(2, 4, 4, 4, dtype=torch.float64)
    predictor = predictor.double() if isinstance(predictor, torch.nn.Module) else predictor
    assert search_rotations(predictor, blank[:0], blank[:0], modes=3).rotations.shape == (0, 3, 4)
    found = search_rotations(predictor, blank, blank)
    torch.testing.assert_close(found.rotations.norm(dim=2), torch.ones(2, 1))
    assert found.scores.tolist() == [[0], [0]]


@pytest.mark.parametrize(
    ("other", "modes", "message"),
    [
        (torch.ones(2, 1, 4, 4), 0, "modes"),
        (torch.ones(3, 1, 4, 4), 1, "shapes"),
        (torch.ones(2, 1, 4, 4) / 0, 1, "NaN"),
    ],
)
def test_refusals(other, modes, message):
    with pytest.raises(CapsIEError, match=message):
        search_rotations(WignerPredictor(), torch.ones(2, 1, 4, 4), other, modes=modes)


def test_the_search_ignores_a_lower_precision_of_products():
    torch.manual_seed(0)
    predictor, (a, b) = WignerPredictor(), torch.randn(2, 32, 64, 4, 4)
    expected = search_rotations(predictor, a, b)
    torch.set_float32_matmul_precision("medium")
    try:
        found = search_rotations(predictor, a, b)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert found.scores.dtype == torch.float32 and found.scores.allclose(expected.scores, atol=1e-5)
    assert angle_between(found.rotations, expected.rotations).max() < 0.2
