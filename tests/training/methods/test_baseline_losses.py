"""Each baseline's loss against its formula, written out in NumPy on made-up outputs."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from scipy.special import log_softmax, softmax

from capsie_hub import CapsIEError, Encoding
from capsie_train.data.views.latents import rotations_from_latents
from capsie_train.methods.batches import Batch
from helpers.tiny_runs import CAPSULES, WIDTH, small_method

N = 6
LABELS = np.array([0, 2, -1, 1, 1, 0])
LATENTS = np.random.default_rng(0).uniform(-1.5, 1.5, (N, 2, 10))
FIRST, SECOND = (Rotation.from_euler("xyz", LATENTS[:, view, :3]) for view in (0, 1))
TURN = (FIRST.inv() * SECOND).as_quat(canonical=True)
HUES = (LATENTS[:, 1] - LATENTS[:, 0])[:, [3, 6]]
BATCH = Batch(
    images=torch.zeros(N, 2, 32, 32, 3, dtype=torch.uint8),
    rotations=torch.from_numpy(rotations_from_latents(LATENTS.reshape(-1, 10))).view(N, 2, 4).double(),
    latents=torch.from_numpy(LATENTS),
    labels=torch.from_numpy(LABELS),
    start=0,
    total=N,
    progress=0.0,
)


class Case:
    """A recipe's loss on made-up outputs of shape (objects, views, ...)."""

    def __init__(self, name):
        self.method = small_method(name).double().requires_grad_(False)
        self.model, rng = self.method.models[0], np.random.default_rng(1)
        self.embedding = rng.normal(size=(N, 2, self.model.embedding_size))
        self.poses = rng.normal(size=(N, 2, *self.model.projector.pose_shape)) / 2
        self.invariant = rng.normal(size=(N, 2, WIDTH)) / 2
        if self.model.config.projector == "capsule":
            self.invariant = softmax(rng.normal(size=(N, 2, CAPSULES)), -1)

    def loss(self):
        outputs = Encoding(*map(torch.from_numpy, (self.embedding, self.invariant, self.poses)))
        if self.model.config.projector == "none":
            outputs = Encoding(outputs.embedding, None, None)
        terms = self.method.terms(self.model, outputs, BATCH).values()
        return pytest.approx(sum(weight * value.item() for weight, value in terms), rel=1e-5)

    def readout(self, features):
        return self.method.readout(torch.from_numpy(features.reshape(len(features), -1))).numpy()

    def predicted(self, change=TURN):
        predictor, poses = self.model.predictor or self.model.hue_predictor, self.poses[:, 0].reshape(N, -1)
        if self.model.config.predictor == "mlp":
            return predictor.layers(torch.from_numpy(np.hstack([change, poses]))).numpy()
        return np.einsum("nk,koi,ni->no", change, predictor.weight.numpy(), poses)


def mse(a, b):
    return np.mean((a - b.reshape(a.shape)) ** 2)


def hinge(z):
    return np.maximum(0, 1 - np.sqrt(z.var(0, ddof=1) + 1e-4)).mean()


def spread(*parts):
    """10 V + 1 C"""
    views = np.concatenate([part.reshape(N, 2, -1) for part in parts], 2).swapaxes(0, 1)
    covariances = [np.cov(z.T) for z in views]
    off_diagonal = sum(((c - np.diag(np.diag(c))) ** 2).sum() / len(c) for c in covariances)
    return 10 * np.mean([hinge(z) for z in views]) + off_diagonal


def info_nce(a, b):
    rows = [row / np.linalg.norm(row) for row in (*a, *b)]
    total = 0
    for i, row in enumerate(rows):
        everyone_else = sum(np.exp(row @ other / 0.1) for j, other in enumerate(rows) if j != i)
        total -= np.log(np.exp(row @ rows[(i + N) % (2 * N)] / 0.1) / everyone_else)
    return total / len(rows)


def activation_loss(activations):
    a, b = activations.swapaxes(0, 1)
    cross_entropy = -(a * np.log(b) + b * np.log(a)).sum(1).mean() / 2
    return 0.1 * cross_entropy + sum(np.log(CAPSULES) + (p.mean(0) * np.log(p.mean(0))).sum() for p in (a, b))


def test_vicreg():
    case = Case("vicreg")
    assert case.loss() == 10 * mse(*case.invariant.swapaxes(0, 1)) + spread(case.invariant)


def test_simclr():
    case = Case("simclr")
    assert case.loss() == info_nce(*case.invariant.swapaxes(0, 1))


def test_augself():
    case = Case("simclr-augself")
    assert case.loss() == info_nce(*case.invariant.swapaxes(0, 1)) + mse(case.readout(case.embedding), TURN)


@pytest.mark.parametrize("name", ["equimod", "equimod-hypernetwork"])
def test_equimod(name):
    case = Case(name)
    assert case.loss() == info_nce(*case.invariant.swapaxes(0, 1)) + info_nce(case.predicted(), case.poses[:, 1])


def test_only_equivariance():
    case = Case("only-equivariance")
    predicted = case.predicted()
    assert hinge(predicted) > 0.01
    assert case.loss() == 10 * mse(predicted, case.poses[:, 1]) + spread(case.poses) + 5 * hinge(predicted)


@pytest.mark.parametrize(("name", "change"), [("sie", TURN), ("ablation-sie-hue", HUES)])
def test_sie(name, change):
    case = Case(name)
    predicted = case.predicted(change)
    errors = 10 * mse(*case.invariant.swapaxes(0, 1)) + 4.5 * mse(predicted, case.poses[:, 1])
    assert case.loss() == errors + spread(case.invariant, case.poses) + 5 * hinge(predicted)


def test_capsie_on_hue():
    case = Case("ablation-capsie-hue")
    predicted = case.predicted(HUES)
    equivariance = 5 * mse(predicted, case.poses[:, 1]) + 5 * hinge(predicted)
    assert case.loss() == activation_loss(case.invariant) + equivariance + spread(case.poses)


@pytest.mark.parametrize(("name", "side"), [("equicaps", 3), ("equicaps-4x4", 4)])
def test_equicaps(name, side):
    case = Case(name)
    placements = np.tile(np.eye(4), (2, N, 1, 1))
    placements[..., :3, :3] = FIRST.as_matrix(), SECOND.as_matrix()
    placements[..., :3, 3] = LATENTS[..., 7:].swapaxes(0, 1)
    change = (np.linalg.inv(placements[0]) @ placements[1])[:, None, :side, :side]

    def unit(poses):
        return poses / np.linalg.norm(poses, axis=(-2, -1), keepdims=True)

    error = mse(unit(case.poses[:, 0] @ change), unit(case.poses[:, 1]))
    assert case.loss() == activation_loss(case.invariant) + 5 * error + spread(case.invariant, unit(case.poses))


@pytest.mark.parametrize(("task", "target"), [("rotation", TURN), ("colour", HUES)])
@pytest.mark.parametrize(("family", "features"), [("supervised", "embedding"), ("sr-caps-16", "poses")])
def test_supervised_regression(family, features, task, target):
    case = Case(f"{family}-{task}")
    assert case.loss() == mse(case.readout(getattr(case, features)), target)


def labelled_mean(log_probabilities):
    return -np.mean([views[:, label] for views, label in zip(log_probabilities, LABELS, strict=True) if label >= 0])


def test_supervised_classes():
    case = Case("supervised-class")
    logits = case.readout(case.embedding.reshape(2 * N, -1)).reshape(N, 2, -1)
    assert case.loss() == labelled_mean(log_softmax(logits, -1))


def test_supervised_class_capsules():
    case = Case("sr-caps-16-class")
    routes = case.method.readout.route_weight.normal_().numpy()
    couplings = softmax(np.einsum("ijc,nvic->nvij", routes, case.poses.reshape(N, 2, CAPSULES, -1)), -1)
    assert case.loss() == labelled_mean(np.log(np.einsum("nvi,nvij->nvj", case.invariant, couplings)))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("ablation-sie-hue", {"latents": torch.zeros(N, 2, 0)}, "hues"),
        ("supervised-colour", {"latents": torch.zeros(N, 2, 0)}, "hues"),
        ("equicaps-4x4", {"latents": torch.zeros(N, 2, 7)}, "--translation"),
        ("simclr", {"images": torch.zeros(N, 3, 32, 32, 3)}, "views_per_object"),
    ],
)
def test_data_that_lacks_what_a_method_needs(name, changes, message):
    with pytest.raises(CapsIEError, match=message):
        small_method(name)(BATCH._replace(rotations=BATCH.rotations.float(), **changes))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("supervised-class", {"classes": 0}, "labelled data"),
        ("sie", {"method": "vicreg"}, "cannot train"),
        ("equicaps", {"method": "capsie"}, "cannot train"),
        ("ablation-capsie-hue", {"method": "capsie-contrastive"}, "cannot learn from hue"),
        ("sr-caps-16-class", {"extra_capsules": (2,)}, "extra_capsules"),
        ("sie", {"extra_capsules": (2,)}, "extra_capsules"),
    ],
)
def test_settings_that_do_not_go_together(name, changes, message):
    with pytest.raises(CapsIEError, match=message):
        small_method(name, **changes)
