"""The tiny recipes that keep the papers' objectives, and the narrowed rotations that they train on."""

import json
from dataclasses import replace

import numpy as np
import pytest

from capsie_hub import CapsIE, CapsIEError
from capsie_train.cli import main
from capsie_train.compare.plans import SIZES, plan_runs
from capsie_train.data.sources import open_views
from capsie_train.data.views.latents import latents_from_rotations
from capsie_train.recipes import RECIPES
from capsie_train.render import builtin
from capsie_train.run import pretrain
from helpers.tiny_runs import write_views


@pytest.fixture(autouse=True)
def only_hammers(monkeypatch):
    """Building all the classes takes seconds."""
    monkeypatch.setattr(builtin, "CLASSES", ("hammer",))


@pytest.mark.parametrize(("name", "whole"), [("paper-tiny", "paper-32"), ("sie-tiny", "sie")])
def test_only_sizes_differ_from_the_papers_recipe(name, whole):
    changed = {line.split()[0] for line in RECIPES[name].differences(RECIPES[whole].to_dict())}
    sizes = {f"model.{size}" for size in ("encoder", "image_size", "capsules", "primary_kernel", "projector_width")}
    assert changed <= sizes | {"classes", "rotation_range", "objects_per_step", "steps", "precision"}


def test_a_run_trains_and_scores_within_the_range(tmp_path, monkeypatch):
    opened = []
    monkeypatch.setattr(pretrain, "open_views", lambda *a, **k: opened.append(open_views(*a, **k)) or opened[-1])
    main(["pretrain", "paper-tiny", "--out", str(tmp_path), "--steps", "2", "--device", "cpu"])
    assert CapsIE.from_pretrained(tmp_path / "model").config == RECIPES["paper-tiny"].model
    assert "mrr" in json.loads((tmp_path / "scores.json").read_text())["model"]
    train, val = opened
    assert (len(train), len(val)) == (20, 5) and not set(train.names) & set(val.names)
    for views in (train.sample(0, 50, np.random.default_rng(0)), val.read(0)):
        widest = np.degrees(np.abs(latents_from_rotations(views.rotations))).max(0)
        assert (widest > 25).all() and (widest < 30.001).all()


def test_the_range_changes_only_the_angles_and_the_fingerprint():
    whole, same, third = (
        open_views(["builtin"], "val", image_size=16, **more)
        for more in ({}, {"rotation_range": 90.0}, {"rotation_range": 30})
    )
    assert whole.fingerprint == same.fingerprint != third.fingerprint
    wide, narrow = whole.read(0, [0, 1]), third.read(0, [0, 1])
    np.testing.assert_allclose(narrow.latents * [3, 3, 3, 1, 1, 1, 1], wide.latents, rtol=1e-6)
    assert not np.array_equal(narrow.images, wide.images)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rotation_range": 0}, "above 0"),
        ({"rotation_range": 91}, "at most 90"),
        ({"rotation_range": float("nan")}, "at most 90"),
        ({"rotation_range": 30, "scene": "mixed"}, "Only the 3diebench scene"),
    ],
)
def test_ranges_that_cannot_be_drawn(settings, message):
    with pytest.raises(CapsIEError, match=message):
        open_views(["builtin"], "train", image_size=16, **settings)


def test_stored_images_cannot_be_narrowed(tmp_path):
    with pytest.raises(CapsIEError, match="holds stored images"):
        open_views([write_views(tmp_path)], "train", image_size=16, rotation_range=30)


def test_a_comparison_gives_every_recipe_the_whole_data():
    expected = replace(RECIPES["sie-tiny"], classes=(), rotation_range=90.0)
    flags = dict.fromkeys((*SIZES, "steps", "images_per_step", "encoder_weights"))
    flags |= {"seed": 0, "frozen": [], "settings": []}
    assert plan_runs({"sie-tiny": ()}, flags, vary=(), seeds=[0], keep_start=False)["sie-tiny"].recipe == expected
