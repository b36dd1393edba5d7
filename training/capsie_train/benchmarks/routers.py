"""What each routing algorithm costs in a training step."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from capsie_hub import CapsIEError
from capsie_hub.layers.precision import Precision, compute_dtype, resolve_device
from capsie_hub.layers.routing import ROUTERS
from capsie_train.benchmarks.measure import side_by_side
from capsie_train.benchmarks.speed import paper_recipe, random_pairs
from capsie_train.distributed import World
from capsie_train.methods import create_method
from capsie_train.run.trainer import Trainer

HELD_BYTES = 16  # between steps, for each parameter: itself, its gradient and Adam's two moments


class RouterCost(NamedTuple):
    parameters: int  # of the router alone
    seconds: float
    gigabytes: float


def benchmark_routers(
    *,
    routers: tuple[str, ...] = tuple(ROUTERS),
    images: int = 64,
    size: int = 256,
    capsules: int = 32,
    precision: Precision = "fast",
    repeats: int = 2,
    device: str = "auto",
) -> dict[str, RouterCost]:
    """Measure a training step of the paper's recipe with each router. Memory includes the weights and Adam's state.

    Args:
        routers: The routing algorithms to measure. Times are also given as a multiple of the first one's.
        images: Images in a batch.
        size: The side of the images in pixels.
        capsules: The number of primary capsules at each position, and of output capsules.
        precision: The encoder's precision. Routing is always in fp32.
        repeats: Timed steps of each, of which the median counts.
        device: Where to run.
    """
    if not routers or images < 4 or images % 2 or repeats < 1:
        raise CapsIEError("Choose at least one router, an even number of images from 4, and at least 1 repeat.")
    target = resolve_device(device)
    paper = paper_recipe(capsules, size)
    trainers = {}
    for name in routers:
        config = replace(paper.model, routing=name)
        method = create_method(replace(paper, model=config, precision=precision), 0)
        trainers[name] = Trainer(method, World(target), steps=1)
    batch = random_pairs(images // 2, size).to(target)

    dtype = str(compute_dtype(target, precision)).removeprefix("torch.")
    setting = f"{images} images at {size} px, {capsules} capsules"
    print(f"{setting}, on {target} in {dtype}, {torch.get_num_threads()} threads.", flush=True)
    costs = side_by_side({name: partial(one.train_step, batch) for name, one in trainers.items()}, target, repeats)
    print(f"\n{'':<20}{'parameters':>12}{'seconds':>9}{'x time':>9}{'peak GB':>9}")
    results = {}
    for name, (seconds, gigabytes) in costs.items():
        model = trainers[name].method.models[0]
        parameters = _count(model.projector.routing)
        peak = gigabytes + HELD_BYTES * _count(model) / 1e9
        results[name] = RouterCost(parameters, seconds, peak)
        print(f"{name:<20}{parameters:>12,}{seconds:>9.2f}{seconds / costs[routers[0]].seconds:>9.2f}{peak:>9.2f}")
    return results


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
