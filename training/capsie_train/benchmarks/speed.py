"""The capsule head's cost: against the plain formulation, against a bare backbone, and with each router."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import timm
import torch
from torch.nn.functional import normalize

from capsie_hub import CapsIE, CapsIEError
from capsie_hub.layers.encoders.backbones import create_encoder
from capsie_hub.layers.precision import Precision, autocast, compute_dtype, resolve_device
from capsie_hub.layers.routing import ROUTERS, SelfRouting
from capsie_train.benchmarks.measure import Cost, side_by_side
from capsie_train.benchmarks.plain import PlainHypernetwork, PlainRouting
from capsie_train.distributed import World
from capsie_train.methods import create_method
from capsie_train.methods.batches import Batch
from capsie_train.recipe import Recipe
from capsie_train.recipes import RECIPES
from capsie_train.run.trainer import Trainer

Work = Callable[[], object]
Part = Literal["routing", "step", "poses"]
ENCODER = "resnet18"  # timm's, on both sides of each comparison; the paper's own variant does more arithmetic
ENCODER_STRIDE = 32


def benchmark_speed(
    *,
    parts: tuple[Part, ...] = ("routing", "step", "poses"),
    models: tuple[str, ...] = (),
    images: int = 64,
    size: int = 256,
    repeats: int = 3,
    device: str = "auto",
) -> dict[str, dict[str, Cost]]:
    """Time routing, a training step and poses(), each beside its baseline. The plain step needs 13 GB by default.

    Args:
        parts: What to measure.
        models: The models whose poses() are timed. By default the paper's at --size, and capsie-64.
        images: The number of images in a batch.
        size: The side of the images in pixels. A trained model keeps its own size.
        repeats: The number of timed runs, of which the median is reported.
        device: Such as cpu, cuda or auto.
    """
    if images < 4 or size < ENCODER_STRIDE or repeats < 1:
        raise CapsIEError(f"Choose at least 4 images, a size of at least {ENCODER_STRIDE}, and at least 1 repeat.")
    if models and "poses" not in parts:
        raise CapsIEError("--models applies only to the part poses. Add that to --parts, or leave --models out.")
    target = resolve_device(device)
    fast = str(compute_dtype(target, "fast")).removeprefix("torch.")
    print(f"{images} images on {target}, {torch.get_num_threads()} threads; the fast precision here is {fast}.")
    results = {}
    if "routing" in parts:
        layer = SelfRouting((size // ENCODER_STRIDE) ** 2 * 32, 32).to(target)
        works = {"plain": routing_work(PlainRouting(layer), images), "ours": routing_work(layer, images)}
        results["routing"] = compare(f"Routing forward and backward, {size} px", works, target, repeats)
    if "step" in parts:
        works = {"bare ResNet-18, channels last": bare_step_work(size, images, target)}
        works |= {f"{count} capsules": step_work(paper_recipe(count, size), images, target) for count in (32, 64)}
        in_fp32 = replace(paper_recipe(32, size), precision="full")
        works["32 capsules, plain, fp32"] = step_work(in_fp32, images, target, plain=True)
        results["step"] = compare(f"Training step, {size} px", works, target, repeats)
    if "poses" in parts:
        chosen = [CapsIE.from_pretrained(name) for name in models]
        for model in chosen or [CapsIE(paper_recipe(32, size).model), CapsIE.from_pretrained("capsie-64")]:
            title = f"Inference, {model.config.image_size} px, {model.config.capsules} capsules"
            results[title] = compare(title, _inference_works(model.eval().to(target), images), target, repeats)
    return results


def benchmark_routers(
    *,
    routers: tuple[str, ...] = tuple(ROUTERS),
    images: int = 64,
    size: int = 256,
    capsules: int = 32,
    precision: Precision = "fast",
    repeats: int = 2,
    device: str = "auto",
) -> dict[str, Cost]:
    """Measure a training step of the paper's recipe with each router. Memory leaves out the weights and Adam's state.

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
    paper = replace(paper_recipe(capsules, size), precision=precision)
    recipes = {name: replace(paper, model=replace(paper.model, routing=name)) for name in routers}
    works = {name: step_work(recipe, images, target) for name, recipe in recipes.items()}
    return compare(f"Training step, {size} px, {capsules} capsules, {target}", works, target, repeats)


def compare(title: str, works: Mapping[str, Work], device: torch.device, repeats: int) -> dict[str, Cost]:
    """Prints a table of the costs, with the times also as multiples of the first."""
    costs = side_by_side(works, device, repeats)
    first = next(iter(costs.values()))
    print(f"\n{title:<46}{'seconds':>9}{'peak GB':>9}{'x time':>9}")
    for name, (seconds, gigabytes) in costs.items():
        print(f"  {name:<44}{seconds:>9.3f}{gigabytes:>9.2f}{seconds / first.seconds:>9.2f}", flush=True)
    return costs


def paper_recipe(capsules: int, size: int) -> Recipe:
    paper = RECIPES["paper-32"]
    return replace(paper, model=replace(paper.model, encoder=ENCODER, capsules=capsules, image_size=size))


def routing_work(layer: SelfRouting | PlainRouting, images: int) -> Work:
    inputs, _, values = layer.route_weight.shape
    activations = torch.rand(images, inputs, device=layer.route_weight.device, requires_grad=True)
    poses = torch.randn(images, inputs, values, device=activations.device, requires_grad=True)

    def work() -> None:
        routed, routed_poses = layer(activations, poses)
        loss = routed.square().sum() + routed_poses.square().sum()
        torch.autograd.grad(loss, [activations, poses, *layer.parameters()])

    return work


def step_work(recipe: Recipe, images: int, device: torch.device, *, plain: bool = False) -> Work:
    method = create_method(recipe, 0)
    if plain:
        model = method.models[0]
        model.projector.routing = PlainRouting(model.projector.routing)  # type: ignore[assignment,arg-type]
        model.predictor = PlainHypernetwork(model.predictor)  # type: ignore[arg-type]
    batch = random_pairs(images // 2, recipe.model.image_size).to(device)
    return partial(Trainer(method, World(device), steps=1).train_step, batch)


def random_pairs(pairs: int, size: int) -> Batch:
    pixels = torch.randint(256, (pairs, 2, size, size, 3), dtype=torch.uint8)
    rotations = normalize(torch.randn(pairs, 2, 4), dim=2)
    return Batch(pixels, rotations, torch.zeros(pairs, 2, 0), torch.zeros(pairs), 0, pairs, 0.0)


def bare_step_work(size: int, images: int, device: torch.device) -> Work:
    encoder = timm.create_model(ENCODER, num_classes=0).to(device).to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(encoder.parameters(), fused=True)
    batch = torch.randn(images, size, size, 3, device=device).permute(0, 3, 1, 2)

    def work() -> None:
        optimizer.zero_grad()
        with autocast(device, compute_dtype(device, "fast")):
            embedding = encoder(batch)
        embedding.float().square().mean().backward()
        optimizer.step()

    return work


def _inference_works(model: CapsIE, images: int) -> dict[str, Work]:
    """The baseline is timm's own network, without the blocks after the last that the head reads."""
    config = model.config
    backbone: Any = create_encoder(config.encoder, config.encoder_size)
    backbone.eval().to(model.device, memory_format=torch.contiguous_format)
    if config.blocks:
        backbone.blocks = backbone.blocks[: max(config.blocks)]
    pixels = torch.randint(256, (images, config.image_size, config.image_size, 3), dtype=torch.uint8)
    return {
        "bare timm backbone, fp32": partial(torch.no_grad()(backbone), model.normalize(pixels).contiguous()),
        "poses()": partial(model.poses, pixels),
        "poses(precision='fast')": partial(model.poses, pixels, precision="fast"),
    }
