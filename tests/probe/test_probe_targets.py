"""Angles, named columns, groups and encodings."""

import math

import numpy as np
import pytest
import torch

from capsie_hub import CapsIEError, Encoding, Probe
from capsie_hub.probe.targets import Angles
from capsie_hub.probe.validation import held_examples
from helpers.tiny import random_images, tiny_model

DEGREES = np.arange(0, 360, 10)
QUICK = {"epochs": 40, "learning_rate": 0.1, "progress": False}  # few steps, so they must be long


@pytest.fixture(scope="module")
def model():
    return tiny_model()


def encoded(model, *columns):
    """An encoding whose embedding holds these values, and zeros."""
    embedding = torch.zeros(len(columns[0]), model.embedding_size)
    embedding[:, : len(columns)] = torch.tensor(np.stack(columns, axis=1))
    return Encoding(embedding, None, None)


def turned(model, degrees, *more):
    return encoded(model, np.cos(np.radians(degrees)), np.sin(np.radians(degrees)), *more)


@pytest.mark.parametrize(
    ("labels", "expected"), [(DEGREES, [355, 5, 185]), ((DEGREES + 180) % 360 - 180, [-5, 5, -175])]
)
def test_an_angle_wraps_round_and_keeps_the_labels_range(model, labels, expected, tmp_path):
    probe = Probe.fit(model, turned(model, DEGREES), labels, period=360, **QUICK)
    plain = Probe.fit(model, turned(model, DEGREES), labels, task="regression", **QUICK)
    assert probe.validation["mean_absolute_error"] < 8 < plain.validation["mean_absolute_error"]
    loaded = Probe.from_pretrained(probe.save_pretrained(tmp_path / "angles"))
    assert loaded.predict(turned(model, [355, 5, 185])).tolist() == pytest.approx(expected, abs=3)
    assert loaded.score(turned(model, [355]), [5 + 720])["mean_absolute_error"] == pytest.approx(10, abs=3)
    assert loaded.predict([]).shape == (0,)


def test_the_scores_of_angles_follow_their_formulas():
    hours = Angles.of([23, 1, 22, 2], 24)
    true = hours.encode([23, 1, 22, 2])
    assert hours.score(hours.encode([0] * 4), true) == pytest.approx({"r2": 0, "mean_absolute_error": 1.5}, abs=1e-5)
    assert hours.score(true, true) == pytest.approx({"r2": 1, "mean_absolute_error": 0}, abs=1e-5)
    assert math.isnan(hours.score(true[:2], hours.encode([3, 27]))["r2"])
    rows = Angles.of([[0, 90], [360, 270]], 360)
    assert rows.decode(rows.encode([[-1e-9, 450]])).tolist() == [[0, pytest.approx(90)]]


def test_columns_of_each_kind_are_learned_scored_and_saved_together(model, tmp_path):
    odd = DEGREES // 10 % 2
    labels = {"kind": [("cup", "jug")[n] for n in odd], "turn.y": DEGREES, "size": 900.0 + 200 * odd}
    probe = Probe.fit(model, turned(model, DEGREES, odd), labels, period={"turn.y": 360}, **QUICK)
    assert probe.validation["kind/accuracy"] == 1 and probe.validation["turn.y/r2"] > 0.95
    loaded = Probe.from_pretrained(probe.save_pretrained(tmp_path))
    predicted = loaded.predict(turned(model, [355, 95], [1, 0]))
    assert list(predicted) == list(labels) and predicted["kind"] == ["jug", "cup"]
    assert predicted["turn.y"].tolist() == pytest.approx([355, 95], abs=3)
    assert predicted["size"].tolist() == pytest.approx([1100, 900], abs=15)
    scores = loaded.score(turned(model, [0], [0]), {"size": [1000], "kind": ["new"], "turn.y": [0]})
    assert scores["kind/accuracy"] == 0 and scores["size/mean_absolute_error"] == pytest.approx(100, abs=15)
    with pytest.raises(CapsIEError, match=r"the columns kind, turn\.y, size"):
        loaded.score(turned(model, [0]), {"kind": ["cup"]})


def test_the_columns_of_a_data_frame_can_be_fine_tuned(model, monkeypatch):
    class Frame:
        columns = ("kind", "turn")

        def __getitem__(self, name):
            return np.array(list("aabb") if name == "kind" else [0, 90, 180, 270])

    monkeypatch.setattr("capsie_hub.probe.training.HEAD_STEPS", 40)
    labels = Frame()
    tuned = Probe.fit(model, random_images(4), labels, period={"turn": 360}, finetune=True, epochs=1, validation=0)
    assert tuned.predict(random_images(4))["kind"] == list("aabb")


def test_groups_keep_a_probe_from_scoring_by_its_memory_of_objects(model):
    objects = np.arange(120) // 4
    encoding, labels = encoded(model, *np.eye(30)[objects].T), objects % 3
    options = QUICK | {"epochs": 5}
    assert Probe.fit(model, encoding, labels, **options).validation["accuracy"] > 0.9
    honest = Probe.fit(model, encoding, labels, groups=objects, **options).validation
    assert honest["accuracy"] < 0.7 and honest["examples"] == 24


@pytest.mark.parametrize("seed", range(5))
def test_groups_are_held_out_whole_and_leave_every_class_something_to_learn(seed):
    torch.manual_seed(seed)
    groups = torch.cat([torch.randint(12, (80,)), torch.full((200,), 12), torch.tensor([13])])
    columns = [groups % 3, (groups == 13).long()]
    held = held_examples(columns, len(groups), 0.1, groups.tolist())
    assert not set(groups[held].tolist()) & set(groups[~held].tolist())
    assert all(set(column[~held].tolist()) == set(column.tolist()) for column in columns)
    assert set(columns[0][held].tolist()) == {0, 1, 2} and 15 <= held.sum() <= 45
    assert not held_examples(columns, len(groups), 0, groups).any()


@pytest.mark.parametrize("features", ["embedding", "activations", "poses"])
def test_an_encoding_gives_the_same_probe_as_its_images(model, features):
    first, second, labels = random_images(6), random_images(6, seed=1), list("aaabbb")
    options = {"features": features, "epochs": 3, "progress": False}
    expected = Probe.fit(model, first, labels, second=second, **options).probabilities(first, second=second)
    probe = Probe.fit(model, model.encode(first), labels, second=model.encode(second), **options)
    torch.testing.assert_close(probe.probabilities(model.encode(first), second=second), expected)


def test_a_probe_refuses_a_model_that_has_changed():
    model = tiny_model()
    probe = Probe.fit(model, random_images(4), list("abab"), epochs=1, validation=0, progress=False)
    model.train()(model.normalize(torch.from_numpy(random_images(4))))  # moves only the batch norm statistics
    with pytest.raises(CapsIEError, match="weights have changed"):
        probe.predict(random_images(1))


def test_mistakes_are_named(model):
    images, labels = random_images(4), list("aabb")
    encoding = model.encode(images)
    for given, wanted, options, message in [
        (images, [1, 2, 3, 4], {"period": 0}, "period is 0"),
        (images, [1, 2, 3, 4], {"period": 9, "task": "classification"}, "Leave out period or task"),
        (images, {"a": labels}, {"period": {"b": 9}}, "'b', which is no column"),
        (images, {"a": labels}, {"period": 9}, "In the column 'a'.*numbers"),
        (images, {"viewAngle": [1, 2, 3, 4]}, {}, "may be angles"),
        (images, type("Series", (list,), {"name": "yaw"})([1.5, 2, 3, 4]), {}, "may be angles"),
        (images, np.arange(0, 360, 22.5), {}, "may be angles"),
        (images, np.arange(0, 360, 30), {}, "may be angles"),
        (images, {"a": labels, "b": [1]}, {}, "lengths"),
        (images, {"a": labels}, {"head": "capsule"}, "head='mlp'"),
        (images, labels, {"groups": [1, 2]}, "4 labels and 2 groups"),
        (images, labels, {"groups": [1, 2, 3, math.nan]}, "none missing"),
        (images, labels, {"groups": labels}, "No group can be held out"),
        (encoding, labels, {"finetune": True}, "needs the images"),
        (encoding, labels, {"head": "capsule"}, "does not hold the primary"),
        (encoding, labels, {"crop": True}, "made with crop=False"),
        (encoding, labels * 2, {}, "4 images and 8 labels"),
        (tiny_model(seed=1).encode(images), labels, {}, "other weights"),
        (Encoding(encoding.embedding[:, :5], None, None), labels, {}, r"shape \(4, 5\)"),
        (Encoding(encoding.embedding * math.nan, None, None), labels, {}, "NaN"),
    ]:
        with pytest.raises(CapsIEError, match=message):
            Probe.fit(model, given, wanted, **options)
