"""Each metric on cases with a known answer: perfect, constant and random features, and ties."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from capsie_hub.probe.targets import r2, top1
from capsie_train.evaluation.metrics import (
    Unsupported,
    capsule_usage,
    median_degrees,
    nearest_payoff,
    r2_paper,
    rank_scores,
)
from capsie_train.evaluation.options import Preset
from capsie_train.evaluation.tasks import invariance, retrieval
from capsie_train.evaluation.tasks.invariance import collapse_warnings, identity
from capsie_train.evaluation.tasks.probes import Probes, object_frame_rotations
from capsie_train.evaluation.tasks.retrieval import from_first_view, moderate_turns, retrieval_error, view_retrieval
from capsie_train.evaluation.tasks.rotations import relative_rotations
from helpers.evaluation_sets import NoiseViews, exact_features, with_arrays
from helpers.tiny import tiny_model


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture(scope="module")
def perfect(model):
    return exact_features(model, NoiseViews([50] * 20))


def constant(features):
    return with_arrays(features, lambda values: np.tile(values[:1], (len(values), 1)))


def random(features):
    return with_arrays(features, lambda values: np.random.default_rng(0).normal(size=values.shape))


def test_ranks_without_ties():
    scores = rank_scores(torch.tensor([[0.9, 0.8, 0.7, 0.6, 0.5, 0.4]] * 3), torch.tensor([0, 4, 5]))
    assert scores["mrr"].tolist() == pytest.approx([1, 1 / 5, 1 / 6])
    assert (scores["h@1"].tolist(), scores["h@5"].tolist()) == ([1, 0, 0], [1, 1, 0])


def test_tied_ranks_are_the_mean_over_every_order():
    row = [0.9, 0.8, 0.7, 0.5, 0.5, 0.5, 0.1]
    ranks = np.array([4 + order.index(3) for order in itertools.permutations([3, 4, 5])])
    scores = rank_scores(torch.tensor([row]) + 1e-7 * torch.arange(7), torch.tensor([3]))
    assert [value.item() for value in scores.values()] == pytest.approx([(1 / ranks).mean(), 0, (ranks <= 5).mean()])


def test_view_retrieval(model, perfect):
    def scores(features):
        return view_retrieval(model, features, from_first_view(features))

    assert [score.value for score in scores(perfect).values()] == [1, 1, 1]
    assert [score.chance for score in scores(perfect).values()] == pytest.approx([0.09, 0.02, 0.1], abs=1e-4)
    for blind, tolerance in [(with_arrays(perfect, np.zeros_like), 1e-6), (random(perfect), 0.03)]:
        assert all(score.value == pytest.approx(score.chance, abs=tolerance) for score in scores(blind).values())
    assert all(score.value == pytest.approx(score.chance) for score in scores(constant(perfect)).values())


def test_retrieval_uses_the_models_frame():
    model = tiny_model(predictor="matrix", frame="object", pose_size=3)
    features = exact_features(model, NoiseViews([20] * 3))
    lengths = np.random.default_rng(0).uniform(0.1, 10, (60, 4)).repeat(9, 1)  # which EquiCaps leaves free
    features.arrays["poses"] *= lengths
    assert view_retrieval(model, features, from_first_view(features))["mrr"].value == 1


def test_prediction_retrieval_error(model, perfect, monkeypatch):
    monkeypatch.setattr(retrieval, "GALLERY_BLOCK", 300)
    monkeypatch.setattr(retrieval, "CPU_QUERY_BLOCK", 400)
    value, chance = retrieval_error(model, perfect, [perfect])["pre"]
    assert value == pytest.approx(0, abs=1e-5)
    assert chance == pytest.approx(0.63, abs=0.015)  # 3DIEBench's rotations
    same, noise = constant(perfect), random(perfect)
    assert retrieval_error(model, same, [same])["pre"].value == pytest.approx(chance, abs=1e-5)
    # After a small turn a prediction still finds its own source, whose rotation is then nearly right.
    assert chance - 0.08 < retrieval_error(model, noise, [noise])["pre"].value < chance


def test_a_neighbour_may_come_from_any_gallery(model, perfect):
    assert retrieval_error(model, perfect, [random(perfect), perfect])["pre"].value < 1e-5
    assert retrieval_error(model, perfect, [random(perfect)])["pre"].value > 0.5


@pytest.mark.parametrize("block", [1, 3, 100])
def test_nearest_neighbours_agree_with_brute_force_across_blocks_and_ties(block):
    rng = np.random.default_rng(0)
    vectors, tags = rng.normal(size=(6, 5))[rng.integers(6, size=20)], rng.random(20)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    cosines = vectors @ vectors.T - 9 * np.eye(20)
    expected = [tags[row > row.max() - 1e-9].mean() for row in cosines]
    vectors, tags = torch.tensor(vectors).float(), torch.tensor(tags).float()
    gallery = zip(vectors.split(block), tags.split(block), strict=True)
    found = nearest_payoff(vectors, gallery, lambda tags: tags.expand(20, -1), own_places=torch.arange(20))
    assert found.tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("measure", "chance"),
    [(identity, 9 / 199), (partial(identity, gallery_views=torch.full((20,), 7)), 1 / 20)],
)
def test_identity(perfect, measure, chance, monkeypatch):
    monkeypatch.setattr(invariance, "BLOCK", 64)
    assert measure(perfect, "embedding")["top1"] == pytest.approx((1, chance))
    assert measure(constant(perfect), "embedding")["top1"].value == pytest.approx(chance)
    assert measure(random(perfect), "embedding")["top1"].value == pytest.approx(chance, abs=0.04)


def test_an_object_with_one_view_is_only_a_distractor(model):
    features = exact_features(model, NoiseViews([1, 3, 1, 2]))
    assert identity(features, "embedding")["top1"] == pytest.approx((1, (3 * 2 / 6 + 2 * 1 / 6) / 5))
    assert identity(constant(features), "embedding")["top1"].value == pytest.approx((3 * 2 / 6 + 2 * 1 / 6) / 5)
    with pytest.raises(Unsupported, match="two objects"):
        identity(exact_features(model, NoiseViews([5])), "embedding")


def test_moderate_turns_and_their_errors(model):
    views = NoiseViews([5, 5])
    turntable = Rotation.from_euler("y", [[0], [10], [20], [60], [175]], degrees=True).as_quat()
    views.rotations = [turntable.astype(np.float32)] * 2
    features = exact_features(model, views)
    pairs = moderate_turns(features)
    expected = [[0, 2], [0, 3], [1, 3], [2, 0], [2, 3], [3, 0], [3, 1], [3, 2]]
    assert pairs.tolist() == expected + (np.array(expected) + 5).tolist()
    scores, (angles, errors) = relative_rotations(model, features, pairs)
    assert scores["depth_ratio"].value == pytest.approx(1, abs=0.02)
    assert angles[:3].tolist() == pytest.approx([20, 60, 50], abs=0.01)
    assert errors.max() < 1
    assert relative_rotations(model, random(features), pairs)[0]["median_degrees"].value > 60


def test_both_r2_formulas_on_the_papers_targets(model):
    features = exact_features(model, NoiseViews([2] * 4000))
    targets = object_frame_rotations(features, torch.arange(8000).view(-1, 2))
    first, second = (Rotation.from_euler("xyz", features.arrays["latents"][side::2, :3]) for side in (0, 1))
    assert targets.numpy() == pytest.approx((first.inv() * second).as_quat(), abs=1e-5)
    assert (targets[:, 3] < 0).float().mean() == pytest.approx(0.044, abs=0.01)
    mean = targets.mean(0).expand_as(targets)
    assert (r2_paper(targets, targets), r2(targets, targets)) == (1, 1)
    assert r2_paper(mean, targets) == pytest.approx(0.23, abs=0.02)
    assert r2(mean, targets) == pytest.approx(0, abs=1e-6)
    assert r2(targets.roll(1, 0), targets) == pytest.approx(-1, abs=0.1)


def test_angular_error_ignores_sign_and_length_and_punishes_zero():
    targets = Rotation.random(9, 0)
    off = torch.tensor((Rotation.from_euler("x", 30, degrees=True) * targets).as_quat())
    targets = torch.tensor(targets.as_quat())
    assert median_degrees(-3 * off, targets) == pytest.approx(30)
    assert median_degrees(0 * off, targets) == 180


def test_tied_logits_share_the_credit():
    logits = torch.tensor([[2.0, 1, 0], [2, 1, 0], [1, 1, 0], [0, 0, 0], [0, 0, 1]])
    assert top1(logits, torch.tensor([0, 1, 0, 0, -1])).tolist() == pytest.approx([1, 0, 1 / 2, 1 / 3, 0])


def test_capsule_usage():
    assert capsule_usage(torch.eye(8)) == pytest.approx({"in_use": 8, "effective": 8})
    assert capsule_usage(torch.eye(8)[[0, 1] * 4]) == pytest.approx({"in_use": 2, "effective": 2})
    assert capsule_usage(torch.full((20, 8), 1 / 8)) == {"in_use": 1, "effective": 1}


def test_collapse_warnings(perfect):
    assert collapse_warnings(perfect) == []
    activations, poses = collapse_warnings(constant(perfect))
    assert "activations have collapsed" in activations and "same for every image" in poses
    (warning,) = collapse_warnings(with_arrays(perfect, lambda values: values[::50].repeat(50, 0)))
    assert "when an object turns" in warning


def test_collapse_is_not_judged_by_the_first_class_alone(model, monkeypatch):
    features = exact_features(model, NoiseViews([4] * 12))
    features.arrays["activations"][:] = np.eye(4)[np.arange(48) // 12]  # classes in order, each with its capsule
    monkeypatch.setattr(invariance, "COLLAPSE_ROWS", 12)
    assert collapse_warnings(features) == []


def test_probes_learn_from_perfect_features_and_get_chance_from_blind_ones(model):
    preset = Preset(classification_epochs=20, rotation_epochs=150, colour_epochs=60, mlp_width=64, learning_rate=0.02)
    sets = [exact_features(model, NoiseViews([count] * 60, seed=count)) for count in (20, 10)]
    for features in sets:
        latents, labels = features.arrays["latents"], features.views.labels[features.owners]
        features.arrays["embedding"] = np.hstack([latents, np.eye(3)[labels]], dtype=np.float32)

    def scores(change):
        probes = Probes(*map(change, sets), preset, model.device)
        return probes.classification("embedding")["top1"], probes.rotation("embedding"), probes.colour("embedding")

    classes, rotation, colour = scores(lambda features: features)
    assert classes == pytest.approx((1, 1 / 3))
    assert rotation["r2"].value > 0.8 and colour["r2"].value > 0.95
    assert rotation["median_degrees"].value < 30 < 90 < rotation["median_degrees"].chance
    for blind in (constant, random):
        classes, rotation, colour = scores(blind)
        assert classes.value == pytest.approx(1 / 3, abs=0.07)
        assert rotation["r2"].value < 0.02 and colour["r2"].value < 0.02


@pytest.mark.parametrize("rounding", [1e-8, 3e-3])
def test_columns_that_vary_only_by_rounding_do_not_count(rounding):
    half_turns = torch.linspace(-1.5, 1.5, 40)
    noise = rounding * torch.randn(40, generator=torch.Generator().manual_seed(0))
    turntable = torch.stack([noise, half_turns.sin(), -noise, half_turns.cos()], 1)
    expected = (1 - 0.1**2 / turntable[:, [1, 3]].var(0, correction=0)).mean().item()
    assert r2(turntable + 0.1, turntable) == pytest.approx(expected, abs=1e-5)
    assert np.isnan(r2(turntable, torch.tensor([0, 0.6, 0, 0.8]) + 1e-7 * turntable))
