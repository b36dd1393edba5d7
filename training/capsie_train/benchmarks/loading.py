"""How fast pairs load from a pack, beside opening and normalising each JPEG and .npy file."""

import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate
from torchvision.transforms import Compose, Normalize, ToTensor
from tqdm import tqdm

from capsie_hub.config import PAPER_MODEL
from capsie_hub.errors import CapsIEError
from capsie_train.benchmarks.measure import printed
from capsie_train.data.loading import read_ahead
from capsie_train.data.pack.command import pack
from capsie_train.data.sources import open_views
from capsie_train.methods.batches import Batch, StepBatches
from capsie_train.recipes import RECIPES

VIEWS = 8


def benchmark_loading(
    *, size: int = 256, objects: int = 64, batch_size: int = 64, batches: int = 20, repeats: int = 5, workers: int = 0
) -> dict[str, float]:
    """Render built-in objects, then load random pairs from the files and from their pack, in turns. The cache is warm.

    Args:
        size: The side of the images in pixels.
        objects: The number of objects to render, with eight views each.
        batch_size: Pairs in a batch.
        batches: Timed batches in a pass.
        repeats: The number of timed passes, of which the median is reported.
        workers: The number of loader processes, both for the files and for the pack.
    """
    if min(objects, batches, repeats) < 1 or batch_size < 2 or workers < 0:
        raise CapsIEError("objects, batches and repeats must be at least 1, batch_size 2, and workers 0.")
    with tempfile.TemporaryDirectory() as folder:
        from_pack = pack_loader(Path(folder), objects, size, batch_size)
        from_files = partial(_from_files, sorted(Path(folder).glob("files/objects/*")), batch_size)
        sides: dict[str, Callable[[int], object]] = {"files": from_files, "pack": from_pack}
        rates = [{name: batches_a_second(sides[name], batches, workers) for name in sides} for _ in range(repeats)]
    figures = {f"{name}, pairs/s": batch_size * statistics.median(one[name] for one in rates) for name in sides}
    return printed(figures | {"speed-up": figures["pack, pairs/s"] / figures["files, pairs/s"]})


def pack_loader(folder: Path, objects: int, size: int, pairs: int) -> Callable[[int], Batch]:
    """Renders built-in objects into the subfolder files and packs them. Gives the trainer's batch of each step."""
    _render(folder / "files", objects, size)
    pack(folder / "files", out=folder / "pack")
    views = open_views([folder / "pack"], "all", image_size=size)
    return StepBatches(views, replace(RECIPES["paper-32"], objects_per_step=pairs), range(pairs)).__getitem__


def batches_a_second(load: Callable[[int], object], batches: int, workers: int, *, pin: bool = False) -> float:
    warm_up = 2 * max(1, workers)
    arrivals = [time.perf_counter() for _ in read_ahead(load, range(warm_up + batches), workers=workers, pin=pin)]
    return batches / (arrivals[-1] - arrivals[warm_up - 1])


def _render(root: Path, objects: int, size: int) -> None:
    source = open_views(["builtin"], "all", image_size=size)
    folders = [root / "objects" / str(number) for number in range(objects)]
    for number, folder in enumerate(tqdm(folders, desc="Rendering", leave=False, disable=None)):
        views = source.sample(number * len(source) // objects, VIEWS, np.random.default_rng(number))
        assert views.latents is not None
        folder.mkdir(parents=True)
        for view in range(VIEWS):
            Image.fromarray(views.images[view]).save(folder / f"image_{view}.jpg", quality=90)
            np.save(folder / f"latent_{view}.npy", views.latents[view])
    np.save(root / "train_images.npy", [f"/objects/{folder.name}/" for folder in folders])


def _from_files(folders: list[Path], pairs: int, step: int) -> list[Tensor]:
    """The usual way. It is spared working out the rotation, which the pack delivers."""
    transform = Compose([ToTensor(), Normalize(PAPER_MODEL.mean, PAPER_MODEL.std)])
    samples = []
    for index in range(step * pairs, (step + 1) * pairs):
        folder = folders[index % len(folders)]
        views = np.random.default_rng(index).permutation(VIEWS)[:2]
        images = [transform(Image.open(folder / f"image_{view}.jpg").convert("RGB")) for view in views]
        samples.append([*images, *(np.load(folder / f"latent_{view}.npy") for view in views)])
    return default_collate(samples)
