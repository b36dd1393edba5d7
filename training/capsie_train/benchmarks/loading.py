"""How fast pairs load from a pack, beside opening and normalising each JPEG and .npy file."""

import statistics
import tempfile
import time
from abc import abstractmethod
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import Compose, Normalize, ToTensor
from tqdm import tqdm

from capsie_hub.config import PAPER_MODEL
from capsie_hub.errors import CapsIEError
from capsie_train.data.pack.command import pack
from capsie_train.data.sources import open_views
from capsie_train.data.views.view_set import ViewSet

MEAN, STD = PAPER_MODEL.mean, PAPER_MODEL.std
VIEWS = 8
WARM_UP_BATCHES = 2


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
    if min(objects, batch_size, batches, repeats) < 1 or workers < 0:
        raise CapsIEError("objects, batch_size, batches and repeats must be at least 1, and workers at least 0.")
    with tempfile.TemporaryDirectory() as folder:
        files = Path(folder) / "files"
        packed = Path(folder) / "pack"
        folders = _render(files, objects, size)
        pack(files, out=packed)
        views = open_views([packed], "all", image_size=size)
        pairs = (WARM_UP_BATCHES + batches) * batch_size
        sides: dict[str, tuple[_Pairs, bool]] = {
            "files": (_FilePairs(folders, pairs), False),
            "pack": (_PackPairs(views, pairs), False),
            "pack, normalised on the CPU": (_PackPairs(views, pairs), True),
        }
        passes = [{name: _rate(*side, batch_size, workers) for name, side in sides.items()} for _ in range(repeats)]
        figures = {"KB an image": statistics.mean(path.stat().st_size for path in files.rglob("*.jpg")) / 1000}
    figures |= {f"{name}, pairs/s": statistics.median(rates[name] for rates in passes) for name in sides}
    figures["speed-up"] = figures["pack, pairs/s"] / figures["files, pairs/s"]
    print("\n".join(f"{name:<40}{value:.4g}" for name, value in figures.items()))
    return figures


def _render(root: Path, objects: int, size: int) -> list[Path]:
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
    return folders


class _Pairs(Dataset[tuple[Tensor, ...]]):
    count: int

    def __len__(self) -> int:
        return self.count

    @abstractmethod
    def __getitem__(self, index: int) -> tuple[Tensor, ...]: ...


class _FilePairs(_Pairs):
    """The usual way. It is spared working out the rotation, which the pack delivers."""

    def __init__(self, folders: list[Path], count: int) -> None:
        self.folders = folders
        self.count = count
        self.transform = Compose([ToTensor(), Normalize(MEAN, STD)])

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        folder = self.folders[index % len(self.folders)]
        views = np.random.default_rng(index).permutation(VIEWS)[:2]
        images = [self.transform(Image.open(folder / f"image_{view}.jpg").convert("RGB")) for view in views]
        return *images, *(torch.from_numpy(np.load(folder / f"latent_{view}.npy")) for view in views)


class _PackPairs(_Pairs):
    def __init__(self, views: ViewSet, count: int) -> None:
        self.views = views
        self.count = count

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        pair = self.views.sample(index % len(self.views), 2, np.random.default_rng(index))
        return torch.from_numpy(pair.images), torch.from_numpy(pair.rotations), torch.from_numpy(pair.latents)


def _rate(pairs: _Pairs, normalise: bool, batch_size: int, workers: int) -> float:
    mean, std = (255 * torch.tensor(values).view(3, 1, 1) for values in (MEAN, STD))
    arrivals = []
    for images, *_ in DataLoader(pairs, batch_size, num_workers=workers):
        if normalise:
            images.flatten(0, 1).permute(0, 3, 1, 2).contiguous().float().sub_(mean).div_(std)
        arrivals.append(time.perf_counter())
    return (len(arrivals) - WARM_UP_BATCHES) * batch_size / (arrivals[-1] - arrivals[WARM_UP_BATCHES - 1])
