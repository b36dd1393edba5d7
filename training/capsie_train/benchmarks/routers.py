"""What each routing algorithm costs in a training step."""

from dataclasses import replace

from capsie_hub import CapsIEError
from capsie_hub.layers.precision import Precision, resolve_device
from capsie_hub.layers.routing import ROUTERS
from capsie_train.benchmarks.measure import Cost
from capsie_train.benchmarks.speed import compare, paper_recipe, step_work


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
