"""A tiny data set and command line for tests that train, and processes to train in."""

import multiprocessing
import os
import socket
import sys
from dataclasses import replace
from multiprocessing.forkserver import ensure_running
from unittest import mock

import numpy as np
from PIL import Image

from capsie_hub import CapsIE
from capsie_train.methods import create_method
from capsie_train.recipes import RECIPES
from capsie_train.recipes.baselines import BASELINES
from capsie_train.run.logs import RunLog
from capsie_train.run.pretrain import RunOptions, pretrain
from capsie_train.run.trainer import Trainer
from helpers.command_lines import overridden
from helpers.tiny import random_images

FLAGS = """--model.encoder test_resnet --model.image-size 32 --model.capsules 4 --objects-per-step 5
    --views-per-object 3 --precision full --device cpu --evaluate-objects 0""".split()  # noqa: SIM905
FIRST_STAGE = replace(
    RECIPES["quick"],
    model=replace(RECIPES["quick"].model, encoder="test_resnet", image_size=32, capsules=3),
    objects_per_step=4,
    views_per_object=2,
    steps=3,
    precision="full",
)
WIDTH, CAPSULES = 8, 3  # of `small_method`


def write_views(folder, seed=0):
    """12 objects with 4 views each, in 3DIEBench's layout."""
    rng = np.random.default_rng(seed)
    for index in range(12):
        place = folder / f"class{index % 2}" / f"object{seed}-{index}"
        place.mkdir(parents=True)
        for view, image in enumerate(random_images(4, seed=100 * seed + index)):
            Image.fromarray(image).save(place / f"image_{view}.jpg")
            np.save(place / f"latent_{view}.npy", rng.uniform(0, 1, 7))
    return folder


def arguments(data, out, steps, *more):
    return overridden(["pretrain", *FLAGS, "--data", data, "--out", out, "--steps", steps], more)


def forkserver():
    """The context for real processes, forked from a server that has imported the trainer once for all the tests."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["helpers.preloaded"])
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):  # older servers ignore the parent's path
        ensure_running()
    return context


def start(function, *args):
    process = forkserver().Process(target=function, args=args, daemon=True)
    process.start()
    return process


def torchrun(log, environment, *arguments):
    """For `start`. Its ranks are forked too, since a new interpreter takes seconds to import torch."""
    from torch.distributed.run import main

    multiprocessing.current_process().daemon = False  # or it could have no children
    os.environ.update(environment)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 1)
    main(["--start-method=fork", "--run-path", *map(str, arguments)])


def write_meshes(folder):
    folder.mkdir()
    for height, name in enumerate(["ant", "bee", "cat", "dog", "eel"], 1):
        corners = f"v 0 0 0\nv 3 0 0\nv 0 {height} 0\nv 0 0 2\n"
        (folder / f"{name}.obj").write_text(corners + "f 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n")
    return folder


def train(data, out, recipe, **options):
    pretrain(recipe, RunOptions(out=out, data=(str(data),), device="cpu", evaluate_objects=0, **options))
    return CapsIE.from_pretrained(out).state_dict()


def as_rank(environment, recipe, folder, out):
    os.environ.update(environment)
    RunLog.draw_curves = lambda log: None
    pretrain(recipe, RunOptions(out=out, data=(str(folder),), device="cpu", evaluate_objects=0))


def train_on_two_ranks(recipe, folder, out, cache):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    shared["CAPSIE_CACHE"] = str(cache.parent)
    ranks = [start(as_rank, shared | {"RANK": str(rank)}, recipe, folder, out) for rank in range(2)]
    for rank in ranks:
        rank.join(200)
    assert [rank.exitcode for rank in ranks] == [0, 0]
    return {file: file.stat().st_mtime_ns for file in cache.rglob("*.features")}


def after_step(monkeypatch, step, action):
    train_step = Trainer.train_step

    def hooked(trainer, batch):
        metrics = train_step(trainer, batch)
        if trainer.step == step:
            action(trainer)
        return metrics

    monkeypatch.setattr(Trainer, "train_step", hooked)


def small_method(name, classes=3, **changes):
    recipe = BASELINES[name]
    model = replace(recipe.model, encoder="test_resnet", image_size=32, capsules=CAPSULES, projector_width=WIDTH)
    return create_method(replace(recipe, model=model, **changes), classes)
