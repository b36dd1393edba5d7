"""What the tests do on the simulated GPU. Each function takes the device's record, and runs in the device's process."""

import os
import signal
from contextlib import suppress
from dataclasses import replace
from unittest import mock

import pytest
import torch

from capsie_hub import CapsIE, Gallery, Probe
from capsie_hub.layers.architecture import Architecture
from capsie_hub.layers.predictors import WignerPredictor
from capsie_hub.layers.routing import BUILT_IN, create_router, routing_penalty
from capsie_hub.pose.target.network import Network
from capsie_hub.rotation_search import search_rotations
from capsie_hub.rotations import angle_between
from capsie_hub.samples import load_samples
from capsie_train.benchmarks import gpu, speed
from capsie_train.evaluation.options import PRESETS, Preset
from capsie_train.evaluation.protocol import evaluate_model
from capsie_train.recipes import RECIPES
from capsie_train.run import pretrain
from capsie_train.run.logs import RunLog
from capsie_train.run.options import RunOptions
from capsie_train.run.state import read_state
from capsie_train.run.trainer import Trainer
from helpers.mesh_samples import wedge
from helpers.simulated_gpu import GPU, simulated_gpu
from helpers.tiny import random_images, tiny_model
from helpers.tiny_runs import after_step, write_views

GEOMETRIC = {"encoder": "test_vit", "blocks": (1, 2), "projector": "geometric", "projector_width": 32, "pair_layers": 1}


def simulate(scenario, arguments, rules):
    with simulated_gpu(**rules) as seen:
        return scenario(seen, *arguments)


def assert_close(found, expected, tolerance=2e-3):
    assert type(found) is torch.Tensor and found.dtype == torch.float32
    assert (found - expected).norm() <= tolerance * expected.norm()


def model_calls(seen, name, folder):
    model = CapsIE.from_pretrained(name)
    images = load_samples()["chair"].images[:2]
    expected = model.encode(images)
    turn = model.relative_rotation(images[0], images[1])
    model.to("cuda")
    assert model.device == GPU
    for found, wanted in zip(model.encode(images), expected, strict=True):
        assert_close(found, wanted)
    assert_close(model.poses(images[0], precision="fast"), expected.poses[:1], 0.2)
    found = model.relative_rotation(images[0], images[1], modes=2)
    assert angle_between(found.rotations[:, 0], turn) < 1 and found.uncertainty.is_cpu
    assert model.predict(expected.poses, turn).is_cpu and model.capsule_maps(images[0]).is_cpu
    assert not model.projector.finds_object or model.masks(images[0]).is_cpu
    model.save_pretrained(folder, dtype="int8")


def planted_mistake(seen):
    """The statistics are made without a device, as a hasty edit would make them."""
    with mock.patch.object(
        Architecture,
        "normalize",
        lambda model, pixels: pixels.to(model.device).permute(0, 3, 1, 2) - torch.ones(3, 1, 1),
    ):
        model = CapsIE(speed.paper_recipe(2, 32).model).eval()
        model.embed(random_images(1))
        model.to("cuda").embed(random_images(1))


def planted_waits(seen):
    values = torch.arange(1000.0).to("cuda", non_blocking=True)
    values[values > 1].sum().item()
    return sorted(operator for _, operator in seen.waits)


def search_in_tf32(seen):
    """The degrees by which TF32 moves the search's rotations."""
    torch.manual_seed(0)
    predictor = WignerPredictor()
    a = torch.randn(8, 16, 4, 4)
    b = predictor(a, torch.nn.functional.normalize(torch.randn(8, 4))) + torch.randn_like(a)
    expected = search_rotations(predictor, a, b).rotations
    torch.set_float32_matmul_precision("high")
    try:
        assert not (a.cuda() @ b.cuda()).cpu().allclose(a @ b, atol=1e-5)
        found = search_rotations(predictor.cuda(), a.cuda(), b.cuda()).rotations.cpu()
    finally:
        torch.set_float32_matmul_precision("highest")
    return float(angle_between(found, expected).max())


def gallery(seen, folder):
    model = tiny_model(**GEOMETRIC, ranks_rotations=True).to("cuda")
    images = random_images(3)
    Gallery(model, images, rotations=[0, 0, 0, 1]).save(folder)
    loaded = Gallery.load(folder, device="cuda")
    hits = loaded.search(images[:2], k=1)
    assert hits.indices.flatten().tolist() == [0, 1] and hits.orientations.is_cpu
    assert loaded.search(images[0], rotation=[0, 0.2, 0, 1], groups=[0, 0, 1]).scores.is_cpu


def pose_network(seen, full_positions):
    """The estimator's only calls of its model, which also take pictures of other sizes than the model's."""
    model = tiny_model(**GEOMETRIC, full_positions=full_positions)
    own, larger = random_images(1), random_images(1, 48)[0]
    expected = Network(model).features(own).descriptors, Network(model).locating_tokens(larger)
    network = Network(model.to("cuda"))
    for found, wanted in zip(
        (network.features(own).descriptors, network.locating_tokens(larger)), expected, strict=True
    ):
        assert_close(found, wanted, 0.2)


def waits_of_each_router(seen):
    """In a forward and a backward pass."""
    waits = {}
    for name in BUILT_IN:
        router = create_router(name, 6, 3, 16).cuda()
        inputs = torch.rand(2, 6).cuda(), torch.randn(2, 6, 16).cuda()
        seen.waits.clear()
        terms = [*router(*inputs), routing_penalty(router)]
        sum(term.square().sum() for term in terms if term is not None).backward()
        waits[name] = list(seen.waits)
        assert all(weight.grad.device == GPU for weight in router.parameters())
        assert router.eval().routed_weights(*inputs, 2).device == GPU
    return waits


def evaluation(seen, folder):
    model = tiny_model(**GEOMETRIC).to("cuda")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CAPSIE_CACHE", str(folder / "cache"))
        patch.setitem(
            PRESETS, "quick", Preset(classification_epochs=1, rotation_epochs=1, colour_epochs=1, mlp_width=8)
        )
        return set(evaluate_model(model, write_views(folder / "views"), frozen_encoder=True)["scores"])


def probe(seen, folder):
    model = tiny_model().to("cuda")
    images = list(random_images(10))
    classes = 5 * ["a"] + 5 * ["b"]
    numbers = [float(number) for number in range(10)]
    cases = [(classes, {"head": "capsule"}), (numbers, {"head": "mlp", "period": 360}), (classes, {"finetune": True})]
    for number, (labels, options) in enumerate(cases):
        Probe.fit(model, images, labels, epochs=1, progress=False, **options).save_pretrained(folder / str(number))
        Probe.from_pretrained(folder / str(number), device="cuda").score(images, labels)


def shrunk(name, folder):
    """The recipe, with tiny networks and batches. Any teacher is saved in the folder."""
    recipe = RECIPES[name]
    encoder = "test_vit" if "vit" in recipe.model.encoder else "test_resnet"
    blocks = (1, 2) if encoder == "test_vit" and recipe.model.blocks else recipe.model.blocks
    model = replace(recipe.model, encoder=encoder, blocks=blocks, image_size=32, capsules=3, projector_width=32)
    model = replace(model, neck_layers=1, pair_layers=min(1, model.pair_layers))
    changes = {"encoder_weights": None, "follows": None, "grows_from": None, "extra_capsules": (), "steps": 3}
    changes |= {"objects_per_step": 3, "views_per_object": min(3, recipe.views_per_object), "pool": recipe.pool and 6}
    changes |= {"pool_uses": 1}
    if recipe.teacher:
        changes |= {"teacher": str(tiny_model(**GEOMETRIC).save_pretrained(folder / "teacher")), "extra_capsules": (2,)}
    return replace(recipe, model=model, **changes)


def training(seen, name, folder):
    """One step, a stop, and two more on an empty cache. Gives their waits, and the sizes of the encoders' batches."""
    for mesh in ("a/door.obj", "b/wedge.obj"):
        wedge(folder / "data" / mesh)
    recipe = shrunk(name, folder)
    options = RunOptions(out=folder / "run", data=(str(folder / "data"),), hold_out=False, device="cuda", workers=0)
    run_loop, features = pretrain.run_loop, CapsIE.encoder_features
    waits, passes = [], []

    def counted_loop(*arguments, **settings):
        seen.waits.clear()
        passes.clear()
        return run_loop(*arguments, **settings)

    def counted_features(model, batch, **settings):
        passes.append(len(batch))
        return features(model, batch, **settings)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RunLog, "draw_curves", lambda log: None)
        patch.setattr(pretrain, "run_loop", counted_loop)
        patch.setattr(CapsIE, "encoder_features", counted_features)
        after_step(patch, 1, lambda trainer: os.kill(os.getpid(), signal.SIGUSR1))
        after_step(patch, 3, lambda trainer: waits.extend(seen.waits))
        patch.setenv("CAPSIE_CACHE", str(folder / "first cache"))
        with suppress(SystemExit):
            pretrain.pretrain(recipe, replace(options, evaluate_objects=0))
        first = read_state(folder / "run")
        patch.setenv("CAPSIE_CACHE", str(folder / "second cache"))
        pretrain.pretrain(recipe, replace(options, evaluate_objects=0))
    second = read_state(folder / "run")
    assert (first["step"], second["step"], second["skipped_steps"]) == (1, 3, 0)
    assert any(not weights.equal(first["method"][key]) for key, weights in second["method"].items())
    assert len(list(folder.glob("second cache/**/*.features"))) == (recipe.pool or 0)
    return waits, passes


def waits_of_each_method(seen, folder):
    """For the methods on plain batches, the waits of one step."""
    waits = {}
    names = {one.method: name for name, one in RECIPES.items() if not (one.freezes_encoder or one.teacher)}
    for method, name in names.items():
        recipe = shrunk("zoo-long" if method == "capsie-contrastive" else name, folder)
        trainer = Trainer(speed.create_method(replace(recipe, views_per_object=2), 2), speed.World(GPU), steps=1)
        batch = speed.random_pairs(3, 32)
        batch = batch._replace(latents=torch.rand(3, 2, 10), labels=torch.tensor([0, 1, 0]), objects=torch.arange(3))
        seen.waits.clear()
        trainer.train_step(batch.to(GPU))
        waits[method] = list(seen.waits)
    return waits


def benchmark(seen, folder):
    model = str(tiny_model().save_pretrained(folder))
    papers = {name: shrunk(name, folder) for name in gpu.PAPER_GPU_HOURS}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu, "RECIPES", papers)
        patch.setattr(gpu, "PACKED_OBJECTS", 2)
        patch.setattr(gpu, "WARM_UP_STEPS", 0)
        patch.setattr(speed, "ENCODER", "test_resnet")
        patch.setattr("gc.collect", lambda: 0)
        return gpu.benchmark_gpu(models=(model,), pairs=2, size=32, steps=1, workers=0)
