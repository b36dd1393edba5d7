"""A tiny data set and command line for tests that train, and processes to train in."""

import multiprocessing
import os
from dataclasses import replace

import numpy as np
from PIL import Image

from capsie_train.methods import create_method
from capsie_train.recipes import RECIPES
from capsie_train.recipes.baselines import BASELINES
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
PRELOADED = ["torch.distributed.run", "timm", "tyro", "scipy.spatial.transform", "matplotlib.figure"]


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


def start(function, *args):
    """A real process, forked from a server that has imported torch once for all the tests."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    process = context.Process(target=function, args=args, daemon=True)
    process.start()
    return process


def torchrun(log, environment, *arguments):
    """For `start`. Its ranks are forked too, since a new interpreter takes seconds to import torch."""
    from torch.distributed.run import main

    multiprocessing.current_process().daemon = False  # or it could have no children
    os.environ.update(environment)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 1)
    main(["--start-method=fork", "--run-path", *map(str, arguments)])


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
