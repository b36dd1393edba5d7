"""What the recipe dino-224 adds to the geometric head: a pair stage, routed activations, full positions and growing."""

import copy
from dataclasses import replace

import pytest
import timm
import torch
from torch.nn.functional import interpolate, normalize

from capsie_hub import CapsIE, CapsIEError, Gallery
from capsie_hub.layers import pairs
from capsie_hub.layers.linear_systems import solve_positive_definite
from capsie_hub.layers.pairs import PairStage
from capsie_hub.matching.relative import WALK_ROUND
from capsie_hub.rotations import angle_between, inverse, multiply, to_matrix
from capsie_train.methods.pair_losses import _draw_candidates, bound_error
from capsie_train.run.growing import grow_head
from helpers.tiny import random_images, tiny_config, tiny_model

GEOMETRIC = {"encoder": "test_vit", "blocks": (1, 2), "projector": "geometric", "projector_width": 32, "capsules": 6}
IMAGES = random_images(4)


@pytest.fixture(scope="module")
def model():
    model = tiny_model(**GEOMETRIC, full_positions=True, routed_activations=True, pair_layers=1)
    torch.nn.init.normal_(model.projector.pairs.answer, std=0.1)
    return model


def about(axes, degrees):
    halves = torch.deg2rad(degrees).unsqueeze(1) / 2
    return torch.cat([normalize(axes) * halves.sin(), halves.cos()], dim=1)


def two_views_of_a_dome(places, count):
    """Exact parts of both views, the true rotation, and half of it, as capsules would answer."""
    axes = torch.randn(count, 3) * torch.tensor([1, 1, 0])
    degrees = 10 + 40 * torch.rand(count)
    normals = torch.cat([0.6 * places[:, :2], -(1 - 0.36 * places.square().sum(1, keepdim=True)).sqrt()], dim=1)
    directions = normalize(torch.randn(48, 3, generator=torch.Generator().manual_seed(0)))
    views = []
    for turn in (about(axes, 0 * degrees), about(axes, degrees)):
        descriptors = normalize((2 * normals @ to_matrix(turn) @ directions.T).sin(), dim=2)
        seen = torch.cat([torch.ones(len(places), 2), normals / 0.6, normals], dim=1)
        views.append(torch.cat([seen.expand(count, -1, -1), descriptors], dim=2))
    return *views, about(axes, degrees), about(axes, degrees * (0.3 + 0.4 * torch.rand(count)))


def test_the_stage_learns_to_complete_a_turn(model):
    torch.manual_seed(0)
    stage = PairStage(1, model.projector.places, margin=1.6)

    def errors(count):
        a, b, truth, guess = two_views_of_a_dome(stage.places, count)
        return angle_between(stage.both_ways(a, b, guess, torch.ones(count, 2))[0], truth)

    assert errors(64).median() > 10
    optimizer = torch.optim.Adam(stage.parameters(), 2e-3)
    for _ in range(40):
        optimizer.zero_grad()
        errors(12).mean().backward()
        optimizer.step()
    assert errors(64).median() < 5


@torch.no_grad()
def test_rolling_a_view_rolls_the_answer(model):
    torch.manual_seed(0)
    stage = model.projector.pairs
    a, b, _, guess = two_views_of_a_dome(stage.places, 3)
    roll = about(torch.tensor([[0.0, 0, 1]]), torch.tensor([90.0])).expand(3, 4)
    rolled = b.unflatten(1, (4, 4)).rot90(-1, (1, 2)).flatten(1, 2).clone()
    rolled[..., 2:8] = (rolled[..., 2:8].unflatten(2, (2, 3)) @ to_matrix(roll[0]).T).flatten(2)
    plain, bounds, _ = stage.both_ways(a, b, guess, torch.ones(3, 2))
    turned, same, _ = stage.both_ways(a, rolled, multiply(roll, guess), torch.ones(3, 2))
    assert angle_between(turned, multiply(roll, plain)).max() < 0.01 < angle_between(plain, guess).min()
    torch.testing.assert_close(same, bounds, atol=0.01, rtol=0)


def test_relative_rotation_is_corrected_in_every_form_of_the_call(model, tmp_path):
    model = CapsIE.from_pretrained(model.save_pretrained(tmp_path))
    best = model.relative_rotation(IMAGES[0], IMAGES)
    found = model.relative_rotation(IMAGES, IMAGES[0], modes=3)
    assert angle_between(best, inverse(found.rotations[:, 0])).max() < 0.5
    assert best[0, 3] > 0.99999 and ((found.uncertainty > 0) & (found.uncertainty < 180)).all()
    assert model.relative_rotation(IMAGES[:0], IMAGES[0], modes=2).uncertainty.shape == (0,)

    poses = model.poses(IMAGES)
    torch.nn.init.zeros_(model.projector.pairs.answer)
    assert angle_between(model.relative_rotation(IMAGES[0], IMAGES), best)[1:].min() > 0.5
    assert model.poses(IMAGES).equal(poses)


def test_a_stage_that_ranks_can_prefer_a_half_turn_and_doubts_it_beside_a_rival():
    model = tiny_model(**GEOMETRIC, pair_layers=1, ranks_rotations=True)
    a, b = model.extract(IMAGES[:2], crop=False), model.extract(IMAGES[2:], crop=False)
    half_turn = WALK_ROUND[1]

    def answer(rival_logit):
        def both_ways(a, b, rotations, cues):
            logits = torch.where(angle_between(rotations, half_turn) < 1, 2.0, rival_logit)
            return pairs.Corrections(rotations, torch.full_like(logits, 10), logits)

        model.projector.pairs.both_ways = both_ways
        return model.relative_rotation(a, b, modes=2)

    alone, rivalled = answer(-3.0), answer(1.0)
    for found in (alone, rivalled):
        assert angle_between(found.rotations[:, 0], half_turn).max() < 0.1
        assert (found.scores[:, 0] > found.scores[:, 1]).all()
    assert alone.uncertainty.tolist() == [10, 10] and rivalled.uncertainty.min() > 60


def test_orient_corrects_one_candidate_for_each_reference_and_a_search_ranks_them_all():
    model = tiny_model(**GEOMETRIC, pair_layers=1, ranks_rotations=True)
    gallery = Gallery(model, IMAGES[1:], rotations=WALK_ROUND, crop=False)
    rows = []
    model.projector.pairs.register_forward_hook(lambda stage, inputs, answer: rows.append(len(answer.bounds)))
    gallery.orient(IMAGES[0])
    gallery.search(IMAGES[0], k=3)
    assert rows == [3, 3, 15, 15]  # there and back


def test_candidates_are_drawn_near_the_truth_and_weighted_back_to_their_fair_shares():
    torch.manual_seed(0)
    chosen, weights = _draw_candidates(torch.tensor([90.0, 80, 5]).expand(20_000, 3))
    assert (chosen == 2).float().mean() > 0.55
    assert (chosen.bincount(weights) / len(chosen)).tolist() == pytest.approx([0.6, 0.2, 0.2], abs=0.02)


@torch.no_grad()
@pytest.mark.parametrize(("margin", "logit", "degrees"), [(1.6, 1.0, 144.0), (1.6, 9.0, 180.0), (0.7, 1.0, 63.0)])
def test_the_bound_is_scaled_by_the_margin_up_to_half_a_turn(margin, logit, degrees):
    stage = tiny_model(**GEOMETRIC, pair_layers=1, uncertainty_margin=margin).projector.pairs
    stage.answer[-1, 3] = logit  # 1 gives a learned bound of 90 degrees
    a, b, _, guess = two_views_of_a_dome(stage.places, 2)
    assert stage.both_ways(a, b, guess, torch.ones(2, 2))[1].tolist() == pytest.approx([degrees] * 2)


def test_a_bound_is_best_at_the_quantile():
    errors = torch.arange(100.0)
    assert bound_error(errors.unsqueeze(1), errors).mean(1).argmin() in (67, 68)


@torch.no_grad()
def test_activations_are_the_weight_routed_to_each_capsule(model):
    parts = model.projector.parts(model.features(model.normalize(torch.from_numpy(IMAGES))).maps)
    torch.testing.assert_close(model.activations(IMAGES), model.projector.routed_weights(parts).sum(1))
    torch.testing.assert_close(model.activations(IMAGES).sum(1), torch.ones(4))


@torch.no_grad()
@pytest.mark.parametrize("size", [32, 48])
def test_full_positions_are_resampled_once_without_antialiasing(model, size):
    plain = timm.create_model("test_vit", num_classes=0, img_size=size).eval()
    weights = model.encoder.state_dict()
    first, grid = weights["pos_embed"].split([1, 100], dim=1)
    grid = interpolate(grid.mT.unflatten(2, (10, 10)), size // 16, mode="bicubic", antialias=False)
    plain.load_state_dict(weights | {"pos_embed": torch.cat([first, grid.flatten(2).mT], dim=1)})
    batch = model.normalize(torch.from_numpy(random_images(2, size)))
    torch.testing.assert_close(model.encoder(batch), plain(batch))
    assert tiny_config(full_positions=True).encoder_size == 32  # a ResNet has none


def test_a_grown_head_starts_with_the_poses_of_its_source():
    source = tiny_model(**GEOMETRIC)
    grown = CapsIE(replace(source.config, blocks=(1, 2, 3), neck_layers=3, pair_layers=1)).eval()
    grown.encoder = copy.deepcopy(source.encoder)
    grow_head(grown, source)
    torch.testing.assert_close(grown.encode(IMAGES)[1:], source.encode(IMAGES)[1:], atol=1e-3, rtol=0)
    grow_head(CapsIE(replace(source.config, image_size=64)), source)
    grow_head(CapsIE(replace(source.config, capsules=5)), source)
    with pytest.raises(CapsIEError, match="--grows-from None"):
        grow_head(CapsIE(replace(source.config, projector_width=64)), source)


def test_the_stages_solver_agrees_with_torchs():
    torch.manual_seed(0)
    inputs, targets = torch.randn(50, 3, 4), torch.randn(50, 4, 2)
    matrices = inputs.mT @ inputs + 0.01 * torch.eye(4)  # singular but for the ridge
    found, expected = (solve(matrices, targets) for solve in (solve_positive_definite, torch.linalg.solve))
    assert (found - expected).norm() < 1e-3 * expected.norm()
