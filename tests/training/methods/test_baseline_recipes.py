"""Each baseline recipe, shrunk, trains, exports and loads."""

from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist

from capsie_hub import CapsIE, CapsIEError, Gallery
from capsie_train.data.views.latents import rotations_from_latents
from capsie_train.data.views.view_set import Views, ViewSet
from capsie_train.distributed import World
from capsie_train.methods import create_method
from capsie_train.methods.batches import StepBatches
from capsie_train.recipes import RECIPES
from capsie_train.recipes.baselines import BASELINES
from capsie_train.run.export import models_in
from capsie_train.run.trainer import Trainer
from helpers.tiny import random_images, tiny_config
from helpers.tiny_runs import start

CPU = torch.device("cpu")
NAMES = [name for name in BASELINES if not name.startswith(("sr-caps-32", "sr-caps-64"))]  # shrunk, these are alike
WITHOUT_POSES, WITH_ACTIVATIONS = (
    ("vicreg", "simclr", "supervised"),
    ("equicaps", "sr-caps", "ablation-capsie", "paper"),
)


class NoiseViews(ViewSet):
    names, classes, labels, fingerprint = "abcd", "xy", np.array([0, 1, 1, 0]), "noise"

    def read(self, index, views=None):
        raise NotImplementedError

    def sample(self, index, count, rng, *, same_rotation=False):
        latents = rng.uniform(-1, 1, (count, 10)).astype(np.float32)
        if same_rotation:
            latents[:, :3] = latents[0, :3]
        return Views(random_images(count, seed=rng.integers(1 << 30)), rotations_from_latents(latents), latents)


def shrunk(name):
    recipe = RECIPES[name]
    model = replace(recipe.model, encoder="test_resnet", image_size=32, capsules=3, projector_width=8)
    return replace(recipe, model=model, objects_per_step=4, steps=2, weight_decay=0.0, precision="full")


def parts_of(keys):
    return {tuple(key.split(".")[: 1 if key.startswith("encoder") else 2]) for key in keys}


@pytest.mark.parametrize("name", NAMES)
def test_trains_exports_and_loads(name, tmp_path):
    recipe = shrunk(name)
    trainer = Trainer(create_method(recipe, 2), World(CPU), recipe.steps)
    trained = trainer.method.models[0]
    before = {key: value.clone() for key, value in trained.named_parameters()}
    for batch in StepBatches(NoiseViews(), recipe, range(4)).load(0, workers=0, device=CPU):
        assert trainer.train_step(batch)["loss"].isfinite()
        if recipe.views_per_object == 2:
            assert torch.equal(*batch.rotations.unbind(1)) == name.endswith("same-rotation")
    moved = [key for key, value in trained.named_parameters() if not torch.equal(value, before[key])]
    assert parts_of(moved) == parts_of(before)

    model, images = CapsIE.from_pretrained(models_in(trainer.state())[0].save_pretrained(tmp_path)), random_images(2)
    encoding = model.encode(images)
    torch.testing.assert_close(encoding, trained.encode(images))
    torch.testing.assert_close(model.embed(images), encoding.embedding)
    assert Gallery(model, encoding).search(encoding, k=2).indices.shape == (2, 2)
    for output, has in (
        ("activations", name.startswith(WITH_ACTIVATIONS)),
        ("poses", not name.startswith(WITHOUT_POSES)),
    ):
        if has:
            torch.testing.assert_close(getattr(model, output)(images), getattr(encoding, output))
        else:
            assert getattr(encoding, output) is None
            with pytest.raises(CapsIEError, match=f"no {output}"):
                getattr(model, output)(images)

    turn = torch.tensor([0.1, 0.2, 0.3, 0.9])
    if name.startswith((*WITHOUT_POSES, "sr-caps")) or name.endswith("hue"):
        for call in (lambda: model.predict(encoding.poses, turn), lambda: model.relative_rotation(images, images)):
            with pytest.raises(CapsIEError, match="cannot work with rotations"):
                call()
    else:
        assert model.predict(encoding.poses, turn).shape == encoding.poses.shape
        torch.testing.assert_close(*(model.predictor(encoding.poses, q.expand(2, 4)) for q in (turn, -turn)))


def test_sies_halves_are_apart():
    projector = CapsIE(tiny_config(projector="split", predictor="hypernetwork", projector_width=8)).projector.eval()
    features = torch.rand(2, 96, 1, 1, generator=torch.Generator().manual_seed(0)).requires_grad_()
    invariant, equivariant = (
        torch.autograd.grad(out.sum(), features, retain_graph=True)[0] for out in projector(features)
    )
    assert invariant[:, :48].any() and not invariant[:, 48:].any()
    assert equivariant[:, 48:].any() and not equivariant[:, :48].any()


def test_the_papers_budgets():
    def budget(name):
        return RECIPES[name].epochs, RECIPES[name].objects_per_step, RECIPES[name].views_per_object

    assert {budget(name) for name in BASELINES if name.startswith("ablation")} == {(500, 512, 2)}
    for family in ("supervised", "sr-caps-64"):
        budgets = [budget(f"{family}-{task}") for task in ("class", "rotation", "colour")]
        assert budgets == [(300, 64, 1), (300, 256, 2), (50, 256, 2)]
    assert budget("sie") == budget("vicreg") == (2000, 1024, 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"projector": "mlp"}, "with the projector 'mlp'"),
        ({"projector": "split", "predictor": "none"}, "with the projector 'split'"),
        ({"predictor": "matrix"}, "object frame"),
        ({"transformation": "hue"}, "needs 'hypernetwork'"),
        ({"projector_width": 10**6}, "projector_width"),
    ],
)
def test_configs_that_make_no_model(settings, message):
    with pytest.raises(CapsIEError, match=message):
        tiny_config(**settings)


def one_step(name, world):
    """The loss, gradients and batch norm statistics, in float64 so that only a real difference shows."""
    recipe = replace(shrunk(name), objects_per_step=5)
    trainer = Trainer(create_method(recipe, 2).double(), world, recipe.steps)
    batch = StepBatches(NoiseViews(), recipe, world.share(5))[0]
    loss = trainer.train_step(batch._replace(rotations=batch.rotations.double(), latents=batch.latents.double()))[
        "loss"
    ]
    gradients = {key: value.grad for key, value in trainer.method.named_parameters() if value.grad is not None}
    return {"loss": loss, **gradients, **dict(trainer.method.named_buffers())}


SHARED = ["equimod", "simclr-augself", "equicaps-4x4", "ablation-sie-hue", "supervised-class"]


def run_rank(rank, folder):
    meeting = (folder / "meeting").as_uri()
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2, timeout=timedelta(minutes=2))
    results = {name: one_step(name, World(CPU, rank, 2)) for name in SHARED}
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_equal_one(tmp_path):
    other = start(run_rank, 1, tmp_path)
    run_rank(0, tmp_path)
    other.join()
    expected = {name: one_step(name, World(CPU)) for name in SHARED}
    for rank in (0, 1):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected, atol=1e-6, rtol=1e-6)
