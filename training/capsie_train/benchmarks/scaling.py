"""Whether time and memory grow no faster than the input."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from capsie_hub import CapsIE, CapsIEError, Encoding, Gallery, ModelConfig
from capsie_hub.layers.routing import SelfRouting
from capsie_train.benchmarks.measure import Cost, cost
from capsie_train.benchmarks.speed import Work, routing_work


def benchmark_scaling(*, batch: int = 64, entries: int = 100_000, files: int = 10_000) -> dict[str, list[Cost]]:
    """Measure routing, a gallery and a folder of files on the CPU, at the given sizes and at ten times those.

    Args:
        batch: Images routed, forward and backward, by 32 capsules at 256 px.
        entries: The size of a gallery that is filled and searched for 100 queries.
        files: JPEG files to embed. The encoder is tiny, so that it hides nothing of the reader's cost.
    """
    if min(batch, entries, files) < 1:
        raise CapsIEError("batch, entries and files must be at least 1.")
    small = CapsIE(ModelConfig(encoder="test_resnet", capsules=16)).eval()
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        cases: dict[str, tuple[int, Callable[[int], Work]]] = {
            "routing": (batch, partial(routing_work, SelfRouting(64 * 32, 32))),
            "gallery": (entries, partial(_gallery_work, small)),
            "folder": (files, partial(_folder_work, small, Path(scratch))),
        }
        print(f"{'':<10}{'size':>10}{'seconds':>10}{'peak GB':>10}")
        for name, (size, prepare) in cases.items():
            prepare(min(size, 64))()  # warms up
            results[name] = [cost(prepare(count), torch.device("cpu")) for count in (size, 10 * size)]
            for count, (seconds, gigabytes) in zip((size, 10 * size), results[name], strict=True):
                print(f"{name:<10}{count:>10,}{seconds:>10.2f}{gigabytes:>10.2f}", flush=True)
    return results


def _gallery_work(model: CapsIE, entries: int) -> Work:
    def random_encoding(count: int) -> Encoding:
        return Encoding._make(torch.randn(count, *empty.shape[1:]) for empty in model.encode([]))

    stored = random_encoding(entries)
    queries = random_encoding(100)
    return lambda: Gallery(model, stored).search(queries)


def _folder_work(model: CapsIE, scratch: Path, files: int) -> Work:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    blocks = np.random.default_rng(0).integers(0, 256, (8, 8, 3), dtype=np.uint8)
    Image.fromarray(blocks).resize((128, 128)).save(folder / "0.jpg")
    content = (folder / "0.jpg").read_bytes()
    for index in range(1, files):
        (folder / f"{index}.jpg").write_bytes(content)
    return partial(model.embed, folder)
