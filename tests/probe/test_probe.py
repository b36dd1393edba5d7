import enum
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from capsie_hub import CapsIEError, Probe
from capsie_hub.layers.routing import SelfRouting
from capsie_hub.probe import training
from capsie_hub.probe.heads import ClassCapsules
from capsie_hub.probe.validation import held_examples
from helpers.paths import FIXTURES
from helpers.tiny import random_images, tiny_model

FIXTURE = FIXTURES / "probe-v1.zip"


def tinted(count, seed=0):
    """Noise in which one channel is bright: image i has the class i % 3."""
    images = np.random.default_rng(seed).integers(0, 60, (count, 32, 32, 3), dtype=np.uint8)
    images[np.arange(count), :, :, np.arange(count) % 3] += 180
    return images


def greys(levels):
    return np.broadcast_to(np.asarray(levels, np.float32)[:, None, None, None], (len(levels), 32, 32, 3))


IMAGES, UNSEEN, NAMES = tinted(30), tinted(9, seed=1), ["red", "green", "blue"]


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture(scope="module")
def probe(model):
    return Probe.fit(model, IMAGES, NAMES * 10)


def quick_fit(model, images, labels, **options):
    return Probe.fit(model, images, labels, **{"epochs": 30, "validation": 0, **options})


def test_defaults_classify_unseen_images(probe):
    assert probe.predict(UNSEEN) == NAMES * 3
    assert probe.classes == NAMES
    assert probe.validation == {"accuracy": 1, "chance": pytest.approx(1 / 3), "examples": 6}
    assert probe.probabilities(UNSEEN).argmax(1).tolist() == [0, 1, 2] * 3
    assert probe.probabilities(UNSEEN).sum(1).tolist() == pytest.approx([1] * 9)
    assert probe.score(UNSEEN[:3], ["red", "blue", "never seen"])["accuracy"] == pytest.approx(1 / 3)
    assert probe.predict([]) == []


@pytest.mark.parametrize(
    ("features", "head"), [("activations", "linear"), ("poses", "linear"), ("primary", "mlp"), (None, "capsule")]
)
def test_each_feature_and_head_learns_and_survives_saving(model, features, head, tmp_path):
    probe = quick_fit(model, iter(IMAGES), NAMES * 10, features=features, head=head, epochs=15 if head == "mlp" else 60)
    assert probe.predict(UNSEEN) == NAMES * 3
    loaded = Probe.from_pretrained(probe.save_pretrained(tmp_path))
    assert torch.equal(loaded.probabilities(UNSEEN), probe.probabilities(UNSEEN))


def test_the_capsule_head_is_self_routing():
    torch.manual_seed(0)
    head, full, capsules = ClassCapsules(6, 16, 3), SelfRouting(6, 3), torch.rand(2, 1, 6, 17)
    with torch.no_grad():
        full.route_weight.copy_(head.routing.route_weight.normal_())
    assert torch.allclose(head(capsules).exp(), full(capsules[:, 0, :, 0], capsules[:, 0, :, 1:])[0])


def test_the_margin_and_spread_losses_match_their_formulas():
    logs, classes = torch.tensor([[0.6, 0.35, 0.05], [0.02, 0.03, 0.95]]).log(), torch.tensor([0, 2])
    assert training.margin_loss(logs, classes, 0).item() == pytest.approx((0.3**2 + 0.5 * 0.25**2) / 2)
    spreads = [training.spread_loss(logs, classes, progress).item() for progress in (0, 0.5, 1)]
    assert spreads == pytest.approx([0, 0.3**2 / 2, (0.65**2 + 0.35**2) / 2])


@pytest.mark.parametrize("name", ["margin", "spread"])
def test_the_capsule_head_learns_by_either_loss_in_both_stages(model, name, monkeypatch):
    loss, seen = training.CAPSULE_LOSSES[name], []
    monkeypatch.setitem(training.CAPSULE_LOSSES, name, lambda *given: seen.append(given[2]) or loss(*given))
    monkeypatch.setattr(training, "HEAD_STEPS", 60)
    probe = quick_fit(model, IMAGES, NAMES * 10, head="capsule", loss=name, finetune=True, epochs=3)
    assert probe.predict(UNSEEN) == NAMES * 3
    assert seen == pytest.approx([*np.linspace(0, 1, 60), 0, 0.5, 1])
    with pytest.raises(CapsIEError, match="head='capsule'"):
        Probe.fit(model, IMAGES, NAMES * 10, loss=name)
    with pytest.raises(CapsIEError, match="Choose from: margin, spread"):
        Probe.fit(model, IMAGES, NAMES * 10, head="capsule", loss=name.upper())


def test_validation_is_not_learned_from(model):
    noise = np.random.default_rng(0).integers(0, 256, (60, 32, 32, 3), dtype=np.uint8)
    labels = list(range(6)) * 10
    probe = quick_fit(model, noise, labels, validation=0.5, epochs=100)
    assert probe.validation["accuracy"] < 0.45
    assert probe.score(noise, labels)["accuracy"] > 0.8  # the final head has seen them all


def test_a_class_with_one_example_is_never_held_out():
    held = held_examples([torch.tensor([0, 1, 1, 2, 2, 2, 2])], 7, 0.9, None)
    assert [held[:1].sum(), held[1:3].sum(), held[3:].sum()] == [0, 1, 3]


def test_regression_keeps_the_labels_shape_and_scale(model, tmp_path):
    levels = np.linspace(0.2, 0.8, 30)
    probe = quick_fit(model, greys(levels), 5000 + 1000 * levels, validation=0.2, epochs=100)
    assert probe.validation["r2"] > 0.95
    assert probe.predict(greys([0.3, 0.7])).tolist() == pytest.approx([5300, 5700], abs=30)
    rows = quick_fit(model, greys(levels), [(level, 7) for level in levels], epochs=100)
    predicted = Probe.from_pretrained(rows.save_pretrained(tmp_path)).predict(greys([0.5]))
    assert predicted.dtype == torch.float32
    assert predicted.numpy() == pytest.approx(np.array([[0.5, 7]]), abs=0.03)
    assert rows.predict([]).shape == (0, 2)
    with pytest.raises(CapsIEError, match="predicts numbers"):
        rows.probabilities(UNSEEN)


def test_rotations_are_regressed_as_quaternions(model):
    turns = Rotation.from_quat([[0, 0.6, 0, -0.8], [0, 0, 0, 1], [0.6, 0, 0, 0.8]] * 2)
    predicted = quick_fit(model, IMAGES[:6], turns, epochs=100).predict(IMAGES[0])
    assert predicted[0].tolist() == pytest.approx([0, -0.6, 0, 0.8], abs=0.05)


def test_two_views(model, probe):
    first, second = np.random.default_rng(0).uniform(0.2, 0.8, (2, 40))
    pairs = quick_fit(model, greys(first), second - first, second=greys(second), epochs=100)
    assert pairs.predict(greys([0.3, 0.7]), second=greys([0.7, 0.3])).tolist() == pytest.approx([0.4, -0.4], abs=0.08)
    with pytest.raises(CapsIEError, match="pairs of views"):
        pairs.predict(UNSEEN)
    with pytest.raises(CapsIEError, match="single views"):
        probe.predict(UNSEEN, second=UNSEEN)


@pytest.mark.parametrize(
    "labels",
    [[None, b"\xff", ("a", (1, 2))], [True, 7, "7"], [frozenset({1, "x"}), Path("cats/tabby"), 10**30], [0.5, 1.5, 2]],
)
def test_labels_come_back_as_given(model, labels, tmp_path):
    probe = quick_fit(model, IMAGES[:6], labels * 2, task="classification" if 0.5 in labels else None)
    for found in (
        probe.predict(IMAGES[:3]),
        Probe.from_pretrained(probe.save_pretrained(tmp_path)).predict(IMAGES[:3]),
    ):
        assert [(type(label), label) for label in found] == [(type(label), label) for label in labels]


@pytest.mark.parametrize("container", [torch.tensor, np.array, lambda labels: list(torch.tensor(labels))])
def test_labels_in_arrays_are_plain_classes(model, container):
    assert quick_fit(model, IMAGES[:6], container([5, 3, 9] * 2), epochs=1).classes == [5, 3, 9]


def test_labels_that_need_pickle_work_but_are_refused_at_save(model, tmp_path):
    colour = enum.IntEnum("Colour", NAMES)
    probe = quick_fit(model, IMAGES[:6], list(colour) * 2)
    assert probe.predict(IMAGES[1])[0] is colour.green
    with pytest.raises(CapsIEError, match=r"Colour.*without pickle"):
        probe.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    probe.classes = [label.name for label in probe.classes]
    assert Probe.from_pretrained(probe.save_pretrained(tmp_path)).predict(IMAGES[1]) == ["green"]


@pytest.mark.parametrize("finetune", [False, True])
def test_fitting_repeats_and_leaves_the_model_and_the_random_stream_alone(finetune):
    model = tiny_model().train().requires_grad_(False)
    weights, stream = {name: value.clone() for name, value in model.state_dict().items()}, torch.get_rng_state()
    first = quick_fit(model, IMAGES[:9], NAMES * 3, finetune=finetune, epochs=2)
    with torch.inference_mode():
        second = quick_fit(model, IMAGES[:9], NAMES * 3, finetune=finetune, epochs=2)
    assert torch.equal(first.probabilities(UNSEEN), second.probabilities(UNSEEN))
    assert all(torch.equal(value, weights[name]) for name, value in model.state_dict().items())
    assert model.training and torch.equal(torch.get_rng_state(), stream)
    assert torch.equal(first.model.embed(UNSEEN), model.embed(UNSEEN)) != finetune


def test_finetuning_lowers_the_error_and_is_saved(model, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (20, 32, 32, 3), dtype=np.uint8)
    labels, options = np.random.default_rng(1).normal(size=20), {"features": "activations", "validation": 0.1}
    frozen = Probe.fit(model, noise, labels, **options)
    tuned = Probe.fit(model, iter(noise), labels, finetune=True, epochs=25, learning_rate=3e-4, **options)
    assert tuned.score(noise, labels)["r2"] > frozen.score(noise, labels)["r2"] + 0.2
    assert tuned.validation["examples"] == 2
    assert torch.equal(Probe.from_pretrained(tuned.save_pretrained(tmp_path)).predict(noise), tuned.predict(noise))


@pytest.mark.parametrize("options", [{"head": "capsule"}, {"features": "primary"}, {"features": "poses"}])
def test_finetuning_on_every_example(model, options):
    images, labels = random_images(4), list("aabb")
    tuned = Probe.fit(model, images, labels, finetune=True, epochs=1, validation=0, **options)
    assert tuned.validation == {} and tuned.predict(images) == labels


def test_features_are_extracted_once(model):
    seen = []
    with model.encoder.conv1.register_forward_hook(lambda module, inputs, output: seen.append(len(output))):
        quick_fit(model, IMAGES, NAMES * 10, validation=0.2, epochs=3)
    assert sum(seen) == len(IMAGES)


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (NAMES * 3, {}, "6 images and 9 labels"),
        (NAMES * 2, {"second": UNSEEN}, "6 images and second 9"),
        ([], {}, "at least two"),
        ("aabbcc", {}, "one label for each image"),
        (["red"] * 6, {}, "two classes"),
        ([{}] * 6, {}, "unhashable"),
        ([0.5] * 5 + [np.nan], {}, "NaN"),
        (["a"] * 5 + [np.nan], {}, "missing"),
        ([[1], [1, 2]] * 3, {}, "equally many numbers"),
        (NAMES * 2, {"features": "pose"}, "Choose from"),
        (NAMES * 2, {"features": "poses", "head": "capsule"}, "primary capsules"),
        (NAMES * 2, {"epochs": 0}, "epochs is 0"),
        (NAMES * 2, {"seed": 2**70}, "seed is"),
        (NAMES * 2, {"validation": 1}, "validation is 1"),
        ([0.5, 2] * 3, {"learning_rate": 1e30, "epochs": 9}, "diverged"),
    ],
)
def test_bad_input(model, labels, options, message):
    with pytest.raises(CapsIEError, match=message):
        Probe.fit(model, IMAGES[:6], labels, **options)


def test_a_baseline_has_only_some_features():
    baseline = tiny_model(projector="mlp", projector_width=8, predictor="none")
    assert quick_fit(baseline, IMAGES, NAMES * 10).predict(UNSEEN) == NAMES * 3
    for options in ({"features": "activations"}, {"features": "poses"}, {"head": "capsule"}):
        with pytest.raises(CapsIEError, match="This model has no"):
            quick_fit(baseline, IMAGES, NAMES * 10, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: config.update(format_version=99), "Upgrade"),
        (lambda config: config["probe"]["classes"].pop(), "wrong shape"),
        (lambda config: config["probe"].update(classes=[[1]] * 3), "damaged"),
        (lambda config: config["probe"].pop("shape"), "damaged"),
        (lambda config: config["probe"].update(features="poses"), "does not fit"),
    ],
)
def test_a_damaged_or_newer_probe_is_refused(probe, tmp_path, change, message):
    path = probe.save_pretrained(tmp_path) / "config.json"
    with pytest.raises(FileExistsError):
        probe.save_pretrained(tmp_path)
    config = json.loads(path.read_text())
    change(config)
    path.write_text(json.dumps(config))
    with pytest.raises(CapsIEError, match=message):
        Probe.from_pretrained(tmp_path)


def test_a_probe_saved_by_the_first_release_still_predicts(tmp_path):
    shutil.unpack_archive(FIXTURE, tmp_path)
    probe = Probe.from_pretrained(tmp_path)
    assert probe.predict(UNSEEN[:3]) == ["red", ("green", 1), b"blue"]
    assert probe.probabilities(UNSEEN[:4]).amax(1).tolist() == pytest.approx([1, 0.9946, 0.9909, 0.762], abs=2e-3)
