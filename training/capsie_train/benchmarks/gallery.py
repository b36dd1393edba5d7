"""A large gallery's memory, and its search time beside a bare matrix product and top-k."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import normalize

from capsie_hub import CapsIE, CapsIEError, Encoding, Gallery
from capsie_train.benchmarks.measure import peak_gigabytes

BARE_QUERIES_AT_ONCE = 250  # against a million entries, their scores alone take 1 GB


def benchmark_gallery(
    *, model: str = "capsie-16", entries: int = 1_000_000, queries: int = 1000, k: int = 5, scratch: Path | None = None
) -> dict[str, float]:
    """Fill, save, load and search a gallery of random encodings. The encoder's time is left out on both sides.

    Args:
        model: A zoo name, a folder or a Hub id. It sets the size of an entry.
        entries: The size of the gallery.
        queries: The number of queries in one search.
        k: Hits for each query.
        scratch: A folder with room for the saved gallery; the temporary folder if left out.
    """
    if min(queries, k) < 1 or entries < k:
        raise CapsIEError("queries and k must be at least 1, and entries at least k.")
    loaded = CapsIE.from_pretrained(model)
    gallery = Gallery(loaded)
    for encoding in _random_encodings(loaded, entries, batch_size=64, seed=0):
        gallery.add(encoding)
    figures = {"peak GB after adding": peak_gigabytes()}
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        gallery.save(folder)
        figures["peak GB after saving"] = peak_gigabytes()
        del gallery
        gallery = Gallery.load(folder)
    figures["peak GB after loading"] = peak_gigabytes()

    asked = next(_random_encodings(loaded, queries, batch_size=queries, seed=1))
    start = time.perf_counter()
    hits = gallery.search(asked, k=k)
    figures["search seconds"] = time.perf_counter() - start
    if loaded.predictor is not None:
        start = time.perf_counter()
        gallery.search(asked, rotation=(0, 1, 0, 3), k=k)
        figures["turned search seconds"] = time.perf_counter() - start
    figures["peak GB after searching"] = peak_gigabytes()
    del gallery

    figures["bare seconds"], bare_scores = _bare_search(loaded, entries, normalize(asked.embedding), k)
    figures["search / bare"] = figures["search seconds"] / figures["bare seconds"]
    figures["largest score difference"] = float((hits.scores - bare_scores).abs().max())
    print("\n".join(f"{name:<28}{value:.3g}" for name, value in figures.items()))
    return figures


def _bare_search(model: CapsIE, entries: int, targets: Tensor, k: int) -> tuple[float, Tensor]:
    matrix = torch.empty(entries, model.embedding_size)
    for rows, encoding in zip(matrix.split(64), _random_encodings(model, entries, batch_size=64, seed=0), strict=True):
        rows.copy_(normalize(encoding.embedding))
    start = time.perf_counter()
    scores = [(some @ matrix.T).topk(k).values for some in targets.split(BARE_QUERIES_AT_ONCE)]
    return time.perf_counter() - start, torch.cat(scores)


def _random_encodings(model: CapsIE, count: int, *, batch_size: int, seed: int) -> Iterator[Encoding]:
    generator = torch.Generator().manual_seed(seed)
    empty = model.encode([])
    for start in range(0, count, batch_size):
        rows = min(batch_size, count - start)
        yield Encoding._make(
            None if like is None else torch.randn(rows, *like.shape[1:], generator=generator) for like in empty
        )
