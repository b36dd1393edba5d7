"""Each term against its equation in the paper, written out with loops."""

import math
from dataclasses import replace
from itertools import combinations, permutations, product

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from capsie_hub import Encoding
from capsie_hub.rotation_search import even_rotations
from capsie_train.methods import create_method, losses
from capsie_train.methods.batches import Batch
from capsie_train.methods.capsie_contrastive import NEGATIVE_STEPS
from capsie_train.methods.memory import Memory
from capsie_train.recipes import RECIPES


def cross_entropy(targets, probabilities):
    return np.mean([-sum(t * np.log(p)) for t, p in zip(targets, probabilities, strict=True)])


def identity_contrast(codes, scenes, temperature):
    views, rows = codes.shape[1], [code / np.linalg.norm(code) for code in np.concatenate(codes)]
    pairs = [(i, j) for i, j in permutations(range(len(rows)), 2) if scenes[i // views] == scenes[j // views]]
    odds = {(i, j): np.exp(rows[i] @ rows[j] / temperature) for i, j in pairs}
    picks = [odds[i, j] / sum(odds[k] for k in odds if k[0] == i) for i, j in odds if i // views == j // views]
    return -np.mean(np.log(picks))


def entropy_deficit(probabilities):
    return math.log(probabilities.shape[1]) - cross_entropy([probabilities.mean(0)], [probabilities.mean(0)])


def variance(z):
    return np.mean([max(0, 1 - math.sqrt(column.var(ddof=1) + 1e-4)) for column in z.T])


def covariance(z):
    matrix = np.cov(z.T)
    return sum(matrix[i, j] ** 2 for i, j in permutations(range(len(matrix)), 2)) / len(matrix)


def sharpen(probabilities, temperature):
    return probabilities ** (1 / temperature) / (probabilities ** (1 / temperature)).sum(-1, keepdims=True)


def weighted_terms(name, views, progress=0.0, **objective):
    """A named recipe's terms on random outputs of 6 objects, with those outputs and a way to predict."""
    recipe, rng = RECIPES[name], np.random.default_rng(0)
    model = replace(recipe.model, encoder="test_resnet", image_size=32, capsules=3)
    method = create_method(replace(recipe, model=model, objective=replace(recipe.objective, **objective)), 0).double()
    activations, poses = rng.dirichlet([30] * 3, (6, views)), rng.normal(0, 0.2, (6, views, 48)) * np.linspace(0, 8, 48)
    poses[0] *= 0.01
    rotations = Rotation.random(6 * views, 0).as_quat().reshape(6, views, 4)
    outputs = Encoding(torch.tensor(poses), torch.tensor(activations), torch.tensor(poses).view(6, views, 3, 4, 4))
    terms = method.terms(method.models[0], outputs, Batch(None, torch.tensor(rotations), None, None, 0, 6, progress))
    turns = [Rotation.from_quat(rotations[:, view]) for view in range(views)]
    return {name: weight * value.item() for name, (weight, value) in terms.items()}, activations, poses, turns, method


@pytest.mark.parametrize("shape", [(5, 12), (12, 5)])
def test_variance_and_covariance(shape):
    z = np.random.default_rng(0).normal(size=shape) * np.linspace(0, 2, shape[1])
    assert losses.variance_hinge(torch.tensor(z)).item() == pytest.approx(variance(z))
    assert losses.covariance_penalty(torch.tensor(z)).item() == pytest.approx(covariance(z))


def test_entropy_is_maximised_not_minimised():
    assert losses.entropy_deficit(torch.eye(4)).item() == pytest.approx(0, abs=1e-6)
    assert losses.entropy_deficit(torch.eye(4)[[0, 0]]).item() == pytest.approx(math.log(4))


def test_the_papers_objective():
    found, a, z, (first, second), method = weighted_terms("paper-16", views=2)
    hypernetwork = method.models[0].predictor.weight.detach().numpy()
    quaternions = (first.inv() * second).as_quat(canonical=True)
    predicted = np.stack(
        [np.tensordot(q, hypernetwork, 1) @ pose for q, pose in zip(quaternions, z[:, 0], strict=True)]
    )
    assert found == pytest.approx(
        {
            "invariance": 0.1 * (cross_entropy(a[:, 0], a[:, 1]) + cross_entropy(a[:, 1], a[:, 0])) / 2,
            "entropy": entropy_deficit(a[:, 0]) + entropy_deficit(a[:, 1]),
            "equivariance": 5 * np.mean((predicted - z[:, 1]) ** 2),
            "variance": 10 * (variance(z[:, 0]) + variance(z[:, 1])) / 2,
            "prediction_variance": 10 * variance(predicted) / 2,
            "covariance": covariance(z[:, 0]) + covariance(z[:, 1]),
        }
    )
    assert all(value > 0 for value in found.values())


def test_the_fast_objective_with_a_rising_target_temperature():
    weights = {"final_target_sharpening": 0.1, "spread": 2.0, "embedding_identity": 3.0, "other_objects": 0.2}
    found, a, z, turns, method = weighted_terms("fast", views=3, progress=0.2, **weights)
    deviations = np.concatenate([3 * a - 1, np.full((6, 3, 1), 0.01 * 3**0.5)], axis=2)
    candidates = z.reshape(18, 48) / np.linalg.norm(z.reshape(18, 48), axis=1, keepdims=True)
    contrast, agreement = [], []
    for source, target in permutations(range(3), 2):
        predicted = method.models[0].predict(z[:, source].reshape(6, 3, 4, 4), turns[target] * turns[source].inv())
        for index, query in enumerate(predicted.flatten(1).numpy()):
            scores = np.exp(candidates @ query / np.linalg.norm(query) / 0.1)
            scores[np.arange(18) // 3 != index] *= 0.2
            contrast.append(-np.log(scores[3 * index + target] / scores.sum()))
        agreement.append(cross_entropy(sharpen(a[:, target], 0.04), sharpen(a[:, source], 0.1)))
    assert found == pytest.approx(
        {
            "identity": 0.5 * identity_contrast(deviations, [0] * 6, 0.1),
            "spread": 2 * np.mean(np.log(np.sqrt(np.mean((3 * a - 1) ** 2, axis=2) + 1e-4) / 0.15) ** 2),
            "balance": 0,
            "embedding_identity": 3 * identity_contrast(z, [0] * 6, 0.05),
            "invariance": 0.3 * np.mean(agreement),
            "entropy": 2 * np.mean([entropy_deficit(sharpen(a[:, view], 0.1)) for view in range(3)]),
            "equivariance": 2 * np.mean(contrast),
            "variance": 0,
            "covariance": 0.05 * covariance(z.reshape(18, 48)),
        },
        rel=1e-5,
    )


@pytest.mark.parametrize(("progress", "spread", "sharpening"), [(0.4, 2, 0.1), (0.625, 3, 0.06), (0.9, 4, 0.02)])
def test_spread_and_sharpening_move_over_the_third_quarter(progress, spread, sharpening):
    moving = weighted_terms("fast", 2, progress, spread=2.0, balance=1.0, final_spread=4.0, final_sharpening=0.02)
    fixed = weighted_terms("fast", 2, spread=spread, balance=1.0, sharpening=sharpening)
    assert moving[0] == pytest.approx(fixed[0])


def test_identity_and_balance_stay_within_a_scene():
    a, scenes = np.random.default_rng(0).dirichlet(np.ones(4), (5, 3)), np.array([1, 0, 1, 1, 0])
    arguments = torch.from_numpy(a), torch.from_numpy(scenes)
    assert losses.identity_contrast(*arguments, 0.2).item() == pytest.approx(identity_contrast(a, scenes, 0.2))
    expected = np.mean([entropy_deficit(np.concatenate(a[scenes == scene])) for scene in scenes])
    assert losses.scene_entropy_deficit(*arguments).item() == pytest.approx(expected)


def test_the_memory_adds_the_last_steps_other_objects_of_the_same_scene():
    codes, memory = np.random.default_rng(0).normal(size=(4, 3, 2, 5)), Memory(6, 2, 5).double()
    scenes = np.array([[0, 1, 1], [1, 0, 0], [0, 0, 1], [1, 0, 1]])
    objects = np.array([[0, 1, 2], [3, 4, 5], [6, 0, 7], [3, 8, 7]])
    units = codes / np.linalg.norm(codes, axis=-1, keepdims=True)
    for step in range(4):
        now = [torch.from_numpy(values[step]) for values in (codes, scenes, objects)]
        found, picks = losses.identity_contrast(*now[:2], 0.2, memory(*now)), []
        for slot, view in product(range(3), range(2)):
            odds = np.exp(units @ units[step, slot, view] / 0.2)
            is_rival = (scenes == scenes[step, slot]) & (objects != objects[step, slot])
            rivals = (odds * is_rival[..., None])[max(0, step - 2) : step + 1].sum()
            picks.append(odds[step, slot, 1 - view] / (odds[step, slot, 1 - view] + rivals))
        assert found.item() == pytest.approx(-np.mean(np.log(picks)))


def test_several_heads_have_the_mean_of_their_losses():
    model = replace(RECIPES["zoo"].model, encoder="test_resnet", image_size=32, capsules=3)
    recipe = replace(RECIPES["zoo"], model=model, extra_capsules=(2,), routing_noise=0.3, precision="full")
    method = create_method(recipe, 0)
    rotations = torch.tensor(Rotation.random(6, 0).as_quat(), dtype=torch.float32).view(3, 2, 4)
    batch = Batch(torch.randint(256, (3, 2, 32, 32, 3), dtype=torch.uint8), rotations, None, None, 0, 3, 0.0)
    alone = [type(method)([model], recipe, 0)(batch)[0].item() for model in method.models]
    assert method(batch)[0].item() == pytest.approx(np.mean(alone))


def test_the_true_rotation_competes_with_all_others():
    found, _, z, turns, method = weighted_terms("fast", views=3, rotation=1.5)
    seen = [turns[target] * turns[source].inv() for source, target in combinations(range(3), 2)]
    rivals, values = Rotation.concatenate([Rotation.from_quat(even_rotations(NEGATIVE_STEPS)), *seen]), []
    for index, (source, target) in product(range(6), combinations(range(3), 2)):
        true = turns[target][index] * turns[source][index].inv()
        predicted = method.models[0].predict(z[index, source].reshape(3, 4, 4), Rotation.concatenate([true, rivals]))
        cosines = torch.cosine_similarity(predicted.flatten(1), torch.tensor(z[index, target]).view(1, -1))
        values.append(-(cosines / 0.05).log_softmax(0)[0].item())
    assert found["rotation"] == pytest.approx(1.5 * np.mean(values), rel=1e-5)


@pytest.mark.parametrize("capsules", [16, 32, 64])
def test_the_papers_runs(capsules):
    recipe = RECIPES[f"paper-{capsules}"]
    assert (recipe.model.capsules, recipe.model.image_size, recipe.model.frame) == (capsules, 256, "object")
    assert (recipe.objects_per_step, recipe.views_per_object, recipe.encoder_weights) == (1024, 2, None)
    assert recipe.total_steps(41_920) == 2000 * 41_920 // 1024
    assert (recipe.rate_at(0, 100), recipe.rate_at(99, 100), recipe.weight_decay) == (1e-3, 1e-3, 1e-6)
