"""Training on a frozen encoder: its features are computed once, and the cache never changes the result."""

import errno
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from capsie_hub import CapsIE, CapsIEError
from capsie_train.data.sources import open_views
from capsie_train.methods import create_method
from capsie_train.methods.batches import StepBatches
from capsie_train.recipes import RECIPES
from capsie_train.run import feature_cache
from capsie_train.run.int8 import runs_int8, with_int8_encoder
from capsie_train.run.muon import orthogonalised
from capsie_train.run.trainer import Trainer
from helpers.tiny_runs import train, train_on_two_ranks, write_meshes, write_views

DINO = RECIPES["dino"]
TINY = replace(
    DINO,
    model=replace(DINO.model, encoder="test_vit", blocks=(1, 2), image_size=32, projector_width=32, capsules=4),
    encoder_weights=None,
    objects_per_step=4,
    views_per_object=3,
    renders_per_object=2,
    steps=6,
)
THREE_EXACT_STEPS = replace(TINY, steps=3, precision="full")  # bf16 rounds differently for each size of batch
POOLED = replace(
    TINY,
    model=replace(TINY.model, full_positions=True, routed_activations=True, pair_layers=1),
    scene="handheld",
    renders_per_object=None,
    pool=8,
    pool_uses=2,
)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CAPSIE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/training-features"


@pytest.fixture(params=["meshes", "images"])
def data(request, tmp_path):
    """With the number of views that training can see."""
    if request.param == "images":
        folder = write_views(tmp_path / "data")
        return folder, 4 * len(open_views([folder], "train", image_size=32))
    folder = write_meshes(tmp_path / "data")
    return folder, 2 * 3 * len(open_views([folder], "train", image_size=32))


@pytest.mark.slow
def test_each_view_is_encoded_once_and_the_cache_changes_nothing(data, tmp_path, cache, monkeypatch):
    folder, views = data
    encoded = []
    encode = feature_cache.CachedBatches._encode
    monkeypatch.setattr(feature_cache.CachedBatches, "_encode", lambda *a: encoded.append(len(a[1])) or encode(*a))
    first = train(folder, tmp_path / "first", TINY)
    assert sum(encoded) == views

    damaged, *others = sorted(cache.rglob("*.features"))
    whole = damaged.read_bytes()
    damaged.write_bytes(whole[:-100] + bytes(100))
    encoded.clear()
    again = train(folder, tmp_path / "again", TINY)
    assert len(encoded) == 1 and damaged.read_bytes() == whole
    torch.testing.assert_close(again, first, rtol=0, atol=0)

    for file in (damaged, *others):
        file.unlink()
    bounded = train(folder, tmp_path / "bounded", TINY, cache_gigabytes=2.5e-9 * len(whole))
    assert 0 < sum(file.stat().st_size for file in cache.rglob("*.features")) <= 2.5 * len(whole)
    torch.testing.assert_close(bounded, first, rtol=0, atol=1e-4)

    untrained = create_method(TINY, 0).models[0].state_dict()
    changed = {name.split(".")[0] for name in first if not first[name].equal(untrained[name])}
    assert changed == {"projector"}


def test_a_full_cache_disk_slows_the_run_and_changes_nothing(tmp_path, cache, monkeypatch, caplog):
    def full(path, content):
        raise OSError(errno.ENOSPC, "No space left on device")

    folder = write_views(tmp_path / "data")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", full)
        uncached = train(folder, tmp_path / "full", THREE_EXACT_STEPS)
    assert caplog.text.count("goes on more slowly") == 1 and not list(cache.rglob("*.features"))
    torch.testing.assert_close(uncached, train(folder, tmp_path / "roomy", THREE_EXACT_STEPS), rtol=0, atol=0)


def test_a_pool_is_bounded_and_fresh_renders_keep_replacing_it(tmp_path):
    views = open_views([write_meshes(tmp_path / "data")], "all", image_size=32)
    recipe = replace(POOLED, pool=20, pool_uses=3)
    ranks = [StepBatches(views, recipe, slots) for slots in (range(1), range(1, 4))]
    uses = [Counter(), Counter()]
    left = set()
    for step in range(300):
        for batches, counts in zip(ranks, uses, strict=True):
            left |= {slot[:2] for slot in batches.leaving(step)}
            planned = [slot[:2] for slot in batches.plan(step)]
            assert not left.intersection(planned)
            counts.update(planned)
        assert len({*uses[0], *uses[1]} - left) <= 20
    assert not uses[0].keys() & uses[1].keys()
    assert len(uses[0]) + len(uses[1]) == pytest.approx(300 * 4 / 3, abs=4)


@pytest.mark.parametrize("recipe", [TINY, POOLED], ids=["stored", "pooled"])
@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_weights(recipe, tmp_path, cache, monkeypatch):
    folder = (write_meshes if recipe.pool else write_views)(tmp_path / "data")
    step = Trainer.train_step

    def fail_at_the_fourth(trainer, batch):
        if trainer.step == 3:
            raise KeyboardInterrupt
        return step(trainer, batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "train_step", fail_at_the_fourth)
        train(folder, tmp_path / "cut", recipe, save_minutes=0)
    resumed, whole = (train(folder, tmp_path / name, recipe) for name in ("cut", "whole"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    if recipe.pool:
        assert len(list(cache.rglob("*.features"))) == recipe.pool and whole["projector.pairs.answer"].all()


@pytest.mark.slow
def test_two_ranks_keep_one_pool(tmp_path, cache):
    assert len(train_on_two_ranks(POOLED, write_meshes(tmp_path / "data"), tmp_path / "two", cache)) == POOLED.pool


@pytest.mark.slow
def test_two_ranks_fill_one_cache_and_learn_what_one_does(tmp_path, cache):
    folder = write_views(tmp_path / "data")
    files = train_on_two_ranks(THREE_EXACT_STEPS, folder, tmp_path / "two", cache)
    one = train(folder, tmp_path / "one", THREE_EXACT_STEPS)
    assert files and files == {file: file.stat().st_mtime_ns for file in cache.rglob("*.features")}
    name = "projector.reduce.weight"
    torch.testing.assert_close(
        CapsIE.from_pretrained(tmp_path / "two").state_dict()[name], one[name], atol=1e-4, rtol=0
    )


def test_a_pair_stage_learns_to_rank_and_leaves_the_capsules_as_they_were(tmp_path):
    before = CapsIE(POOLED.model)
    ranking = replace(POOLED.model, ranks_rotations=True)
    grows_from = str(before.save_pretrained(tmp_path / "before"))
    recipe = replace(POOLED, method="pair-stage", model=ranking, grows_from=grows_from, steps=2)
    after = train(write_meshes(tmp_path / "data"), tmp_path / "run", recipe)
    head = {name: values for name, values in before.state_dict().items() if name.startswith("projector.")}
    assert {name.split(".")[1] for name in head if not head[name].equal(after[name])} == {"pairs"}
    assert after["projector.pairs.rank"].any() and after["projector.pairs.prior"].any()


def test_parts_of_a_transformer_freeze_by_name(tmp_path):
    recipe = replace(TINY, frozen=("pos_embed", "blocks.0"), int8_encoder=False, steps=2)
    before = create_method(recipe, 0).models[0].state_dict()
    after = train(write_views(tmp_path / "data"), tmp_path / "run", recipe)
    moved = {name for name in after if not after[name].equal(before[name])}
    assert {"encoder.cls_token", "encoder.blocks.1.mlp.fc1.weight"} <= moved
    assert not any(name.startswith(("encoder.pos_embed", "encoder.blocks.0.")) for name in moved)
    with pytest.raises(CapsIEError, match="pos_embed"):
        create_method(replace(recipe, frozen=("blocks.60",)), 0)


@pytest.mark.skipif(not runs_int8(torch.device("cpu")), reason="needs an x86 CPU")
@torch.no_grad()
def test_int8_features_are_close_to_the_exact_ones():
    model = create_method(TINY, 0).models[0].eval()
    for parameter in model.encoder.blocks.parameters():
        parameter.normal_(std=0.2)
    batch = torch.randn(3, 3, 32, 32)
    exact, rounded = (one.features(batch).maps for one in (model, with_int8_encoder(model)))
    assert 1e-4 < (rounded - exact).norm() / exact.norm() < 0.05


def test_muon_levels_the_singular_values():
    torch.manual_seed(0)
    matrix = torch.randn(40, 8) * torch.logspace(-1, 0, 8)
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    values = (left.T @ orthogonalised(matrix) @ right.T).diagonal()
    assert values.min() > 0.6 and values.max() < 1.25
