"""Whether a GPU gives the CPU's outputs, and how fast it would train the paper's models."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from capsie_hub import CapsIE, CapsIEError
from capsie_hub.layers.precision import compute_dtype, resolve_device
from capsie_hub.rotations import angle_between
from capsie_hub.samples import load_samples
from capsie_train.benchmarks.loading import batches_a_second, pack_loader
from capsie_train.benchmarks.measure import cost, peak_bytes
from capsie_train.benchmarks.speed import Work, bare_step_work, step_work
from capsie_train.data.loading import default_workers
from capsie_train.recipes import RECIPES

PAPER_GPU_HOURS = {"paper-16": 3 * 22, "paper-32": 3 * 22, "paper-64": 6 * 25}  # on A100s, as the paper reports
TRAINING_OBJECTS = 41_920  # of 3DIEBench
PACKED_OBJECTS = 32
WARM_UP_STEPS = 2


def benchmark_gpu(
    *,
    models: tuple[str, ...] = ("capsie-32",),
    pairs: int = 342,
    size: int = 256,
    steps: int = 20,
    workers: int | None = None,
    device: str = "cuda",
) -> dict[str, Any]:
    """Compare a GPU's outputs with the CPU's, and time the paper's training on it. This needs no data set.

    Args:
        models: The models whose outputs are compared.
        pairs: The pairs of views in a step, by default a third of the paper's batch. It is halved until it fits.
        size: The side of the images in pixels.
        steps: The number of timed steps of each model.
        workers: Loader processes. By default as many as `pretrain` would start.
        device: Such as cuda, cuda:1 or mps.
    """
    if pairs < 2 or size < 32 or steps < 1 or (workers or 0) < 0:
        raise CapsIEError("Choose at least 2 pairs, a size of at least 32, at least 1 step, and 0 or more workers.")
    target = resolve_device(device)
    name = torch.cuda.get_device_name(target) if target.type == "cuda" else target
    print(f"{name}, with torch {torch.__version__}. The fast precision is {compute_dtype(target, 'fast')}.")

    print("\nDifferences from the CPU, as a share of the output's length, and in degrees for rotations")
    differences = {model: _differences(model, target) for model in models}
    for model, found in differences.items():
        print(f"  {model}: {', '.join(f'{output} {value:.2g}' for output, value in found.items())}", flush=True)

    workers = default_workers(target) if workers is None else workers
    with tempfile.TemporaryDirectory() as folder:
        load = pack_loader(Path(folder), PACKED_OBJECTS, size, pairs)
        loaded = pairs * batches_a_second(load, 3 * max(1, workers), workers, pin=target.type == "cuda")
    print(f"\nWith {workers} workers, a pack in the page cache gives {loaded:,.0f} pairs a second.")

    torch.backends.cudnn.benchmark = True  # as the trainer sets it
    print(f"\n{f'Training at {size} px':<20}{'pairs':>7}{'pairs/s':>10}{'peak GB':>9}  loader")
    training = {"bare ResNet-18": _train("bare ResNet-18", partial(bare_step_work, size), pairs, steps, target, loaded)}
    for name in PAPER_GPU_HOURS:
        recipe = replace(RECIPES[name], model=replace(RECIPES[name].model, image_size=size))
        training[name] = _train(name, partial(step_work, recipe), pairs, steps, target, loaded)

    print("\nThe paper's run on one such device, at the slower of the step and the loader")
    hours = {}
    for name, reported in PAPER_GPU_HOURS.items():
        hours[name] = RECIPES[name].epochs * TRAINING_OBJECTS / min(training[name], loaded) / 3600
        print(f"  {name}: {hours[name]:,.1f} hours at {size} px. The paper reports {reported} A100 hours at 256 px.")
    return {"differences": differences, "loaded": loaded, "training": training, "hours": hours}


def _differences(name: str, device: torch.device) -> dict[str, float]:
    images = next(iter(load_samples().values())).images[:4]
    on_cpu, on_device = (CapsIE.from_pretrained(name, device=place) for place in ("cpu", device))
    expected = on_cpu.encode(images)
    outputs = zip(expected._fields, on_device.encode(images), expected, strict=True)
    compared = [*outputs, ("fast poses", on_device.poses(images, precision="fast"), expected.poses)]
    differences = {output: float((found - true).norm() / true.norm()) for output, found, true in compared}
    rotations = (model.relative_rotation(images[:2], images[2:]) for model in (on_cpu, on_device))
    return differences | {"rotations": float(angle_between(*rotations).max())}


def _train(
    name: str, prepare: Callable[[int, torch.device], Work], pairs: int, steps: int, device: torch.device, loaded: float
) -> float:
    """Prints a row, and returns the pairs a second. The steps are queued without a wait, as in a run."""
    while pairs >= 2:
        try:
            seconds = _step_seconds(prepare(2 * pairs, device), steps, device)
        except torch.OutOfMemoryError:
            pairs //= 2
            continue
        rate = pairs / seconds
        verdict = "keeps up" if loaded >= rate else "is too slow"
        print(f"  {name:<18}{pairs:>7}{rate:>10,.0f}{peak_bytes(device) / 1e9:>9.1f}  {verdict}", flush=True)
        return rate
    raise CapsIEError(f"Two pairs of {name} do not fit on {device}. Free its memory, or lower --size.")


def _step_seconds(step: Work, steps: int, device: torch.device) -> float:
    cost(lambda: [step() for _ in range(WARM_UP_STEPS)], device)
    return cost(lambda: [step() for _ in range(steps)], device).seconds / steps
