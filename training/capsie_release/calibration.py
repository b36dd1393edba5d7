"""Fitting the network behind `relative_rotation(...).uncertainty`, on renders of held-out meshes."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from tqdm import tqdm

from capsie_hub import CapsIE, CapsIEError
from capsie_hub.matching.relative import capsule_rotations, look_at
from capsie_hub.matching.uncertainty import CALIBRATION_FILE, Calibration, Seen, rotation_cues
from capsie_hub.probe.fitting import fit, seeded
from capsie_hub.rotations import angle_between, relative
from capsie_hub.store.files import atomic_path
from capsie_hub.store.storage import write_tensors
from capsie_train.data.views.view_set import EULER_ANGLES, Scene, Views
from capsie_train.methods.pair_losses import GUESS_DEGREES, bound_error
from capsie_train.render import studio_scene
from capsie_train.render.backgrounds import random_background
from capsie_train.render.builtin.shapes import build_shape
from capsie_train.render.cluttered.printing import printed
from capsie_train.render.live import open_meshes
from capsie_train.render.meshes.cache import read_mesh
from capsie_train.render.turntable import turntable_views

VIEWS = 5
FIRST_SEED = 10_000  # of plain shapes, beyond those that training and the evaluation use


def calibrate(models: list[str], /, *, data: list[str], backgrounds: Path, objects: int = 700) -> None:
    """Fit the uncertainty of one kind of projector, and store it in this checkout.

    Args:
        models: The zoo's models of that kind.
        data: The meshes that they trained on. Only the held-out ones are drawn.
        backgrounds: A folder of photographs, for backgrounds and print.
        objects: How many objects to draw, with five views each.
    """
    loaded = [CapsIE.from_pretrained(name) for name in models]
    config = loaded[0].config
    if any((model.config.projector, model.config.predictor) != (config.projector, "wigner") for model in loaded):
        raise CapsIEError("The models must have one kind of projector, and the Wigner predictor. Name fewer.")
    if any(model.config.pair_layers for model in loaded):
        raise CapsIEError("A model with a pair stage learns its uncertainty in training. Leave it out.")
    groups = list(tqdm(_groups(data, backgrounds, config.image_size, objects), "Drawing", objects, disable=None))
    cues, errors = map(torch.cat, zip(*(_examples(model, groups) for model in loaded), strict=True))

    with seeded(0):
        network = Calibration()
        fit(
            network,
            lambda rows: (cues[rows], errors[rows]),
            len(cues),
            epochs=100,
            batch_size=len(cues) // 16 + 1,
            learning_rate=0.02,
            loss=lambda degrees, errors, _: 50 * bound_error(degrees, errors).mean(),
            weight_decay=0.003,
            anneal=True,
        )
    stored = load_file(CALIBRATION_FILE) if CALIBRATION_FILE.exists() else {}
    with atomic_path(CALIBRATION_FILE) as partial:
        write_tensors(partial, stored | network.state_dict(prefix=f"{config.projector}."))
    print(f"Fitted the uncertainty of {config.projector} projectors on {len(cues):,} pairs.")


def _groups(data: Sequence[str], backgrounds: Path, size: int, count: int) -> Iterator[Views]:
    """Near and far views in each scene, turntables, plain cans and bottles, and pictures of nothing."""
    scenes: tuple[Scene, ...] = ("cluttered", "random")
    sources = [
        [open_meshes(source, "val", image_size=size, scene=scene, backgrounds=backgrounds) for scene in scenes]
        for source in data
    ]
    for number in range(count):
        rng = np.random.default_rng(number)
        cluttered, alone = sources[number % len(sources)]
        index = int(rng.integers(len(alone)))
        shown = np.arange(VIEWS) % rng.choice([VIEWS - 1, VIEWS])  # at times, one picture twice
        turns = rng.uniform(0, rng.choice([20, 90, 200]), VIEWS)[shown]
        kind = rng.random()
        if kind < 0.15:
            yield cluttered.sample(index, VIEWS, rng)
        elif kind < 0.3:
            yield alone.sample(index, VIEWS, rng)
        elif kind < 0.48:
            yield alone.read(index, rng.permutation(alone.settings.views)[:VIEWS].tolist())
        elif kind < 0.72:
            latents = np.stack([studio_scene.random_latent(rng) for _ in range(VIEWS)])[shown]
            angles = latents[:, EULER_ANGLES]
            latents[:, EULER_ANGLES] = angles[0] + rng.choice([0.15, 0.3, 1]) * (angles - angles[0])
            yield studio_scene.views(read_mesh(alone.entries[index], size), latents, size)
        elif kind < 0.89:
            mesh = read_mesh(alone.entries[index], size)
            assert cluttered.clutter is not None
            mesh = printed(mesh, cluttered.clutter.photographs, rng) if rng.random() < 0.4 else mesh
            yield turntable_views(mesh, turns, size, rng)
        else:
            shape = build_shape("can" if rng.random() < 0.8 else "bottle", FIRST_SEED + number)
            views = turntable_views(shape, rng.uniform(0, 360, VIEWS), size, rng)
            if kind > 0.96:  # the rotations stay, and nothing shows them
                views.images[:3] = 255 * random_background(rng, size).clip(0, 1)
                views.images[3:] = rng.integers(256, size=3)
            yield views


def _examples(model: CapsIE, groups: Sequence[Views]) -> tuple[Tensor, Tensor]:
    """The cues and the error of every pair of an object's views, and of one view with the next object's."""
    seen = look_at(model, (torch.from_numpy(views.images) for views in groups))
    rotations = torch.from_numpy(np.concatenate([views.rotations for views in groups]))
    starts = VIEWS * torch.arange(len(groups))
    within = (torch.triu_indices(VIEWS, VIEWS, 1).unsqueeze(1) + starts.unsqueeze(1)).flatten(1)
    first, second = torch.cat([within, torch.stack([starts, starts.roll(1)])], dim=1)
    a, b = (Seen(seen.poses[rows], seen.activations[rows], seen.contrast[rows]) for rows in (first, second))
    best = capsule_rotations(model, a.poses, b.poses)
    errors = angle_between(best.rotations[:, 0], relative(rotations[first], rotations[second], "camera"))
    errors[-len(groups) :] = GUESS_DEGREES
    return rotation_cues(a, b, best), errors
