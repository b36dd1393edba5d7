"""These skip without the device."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from capsie_hub import CapsIE
from capsie_train.cli import main
from capsie_train.data.sources import open_views
from capsie_train.distributed import World
from capsie_train.methods import create_method
from capsie_train.methods.batches import StepBatches
from capsie_train.recipes import RECIPES
from capsie_train.run.trainer import Trainer
from helpers.tiny import random_images, tiny_model
from helpers.tiny_runs import arguments, write_views

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS")


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=cuda), pytest.param("mps", marks=mps)])
@pytest.mark.parametrize("precision", ["full", "fast"])
def test_inference_matches_the_cpu(device, precision, tmp_path):
    model, images = tiny_model(), random_images(4)
    moved = CapsIE.from_pretrained(model.save_pretrained(tmp_path), device=device)
    found = moved.predict(moved.poses(images, precision=precision), [1, 2, 3, 4])
    expected = model.predict(model.poses(images), [1, 2, 3, 4])
    assert torch.cosine_similarity(found.flatten(), expected.flatten(), dim=0) > 0.95
    assert moved.relative_rotation(images, images)[:, 3].min() > 0.999


@cuda
@pytest.mark.parametrize("name", ["paper-16", "fast"])
def test_a_step_never_waits_for_the_device(name, tmp_path):
    model = replace(RECIPES[name].model, encoder="test_resnet", image_size=32)
    recipe, world = replace(RECIPES[name], model=model, objects_per_step=6), World(torch.device("cuda"))
    trainer = Trainer(create_method(recipe, 0), world, 10)
    batch = StepBatches(open_views([write_views(tmp_path)], "all", image_size=32), recipe, range(6))[0].to(world.device)
    trainer.train_step(batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        metrics = trainer.train_step(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert metrics["loss"].isfinite()


@cuda
def test_pretraining_on_all_gpus_gives_a_model_for_cpus(tmp_path):
    flags = ["--device", "cuda", "--precision", "fast", "--objects-per-step", 16, "--workers", 1, "--compile"]
    command = arguments(write_views(tmp_path / "data"), tmp_path / "run", 3, *flags)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=gpu"]
    subprocess.run([*torchrun, "training/pretrain.py", *command[1:]], check=True)
    main(["export", str(tmp_path / "run"), str(tmp_path / "exported")])
    assert CapsIE.from_pretrained(tmp_path / "exported").poses(random_images(2)).isfinite().all()
