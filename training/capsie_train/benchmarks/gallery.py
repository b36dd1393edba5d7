"""What a gallery costs: a search beside a bare matrix product and top-k, and `orient` beside its `extract`."""

import tempfile
from collections.abc import Iterator
from functools import partial

import torch
from torch.nn.functional import normalize

from capsie_hub import CapsIE, CapsIEError, Encoding, Gallery
from capsie_hub.samples import load_samples
from capsie_train.benchmarks.measure import peak_bytes, printed, side_by_side, timed

HITS = 5
BARE_QUERIES_AT_ONCE = 250  # against a million entries, their scores alone take 1 GB


def benchmark_gallery(*, model: str = "capsie-16", entries: int = 1_000_000, queries: int = 1000) -> dict[str, float]:
    """Fill, save, load and search a gallery of random encodings. The encoder's time is left out on both sides.

    Args:
        model: A zoo name, a folder or a Hub id. It sets the size of an entry.
        entries: The size of the gallery.
        queries: The number of queries in one search.
    """
    if queries < 1 or entries < HITS:
        raise CapsIEError(f"Choose at least 1 query and {HITS} entries.")
    loaded = CapsIE.from_pretrained(model)
    gallery = Gallery(loaded)
    for encoding in _random_encodings(loaded, entries):
        gallery.add(encoding)
    with tempfile.TemporaryDirectory() as folder:
        gallery.save(folder)
        del gallery
        gallery = Gallery.load(folder)
    asked = next(_random_encodings(loaded, queries, batch_size=queries, seed=1))
    hits, seconds = timed(partial(gallery.search, asked, k=HITS))
    figures = {"peak GB": peak_bytes() / 1e9, "search seconds": seconds}
    del gallery

    matrix = torch.cat([normalize(encoding.embedding) for encoding in _random_encodings(loaded, entries)])
    batches = normalize(asked.embedding).split(BARE_QUERIES_AT_ONCE)
    scores, figures["bare seconds"] = timed(lambda: [(batch @ matrix.T).topk(HITS).values for batch in batches])
    return printed(figures | {"largest score difference": float((hits.scores - torch.cat(scores)).abs().max())})


def benchmark_orient(
    *, model: str = "capsie-dino-224", references: int = 100, repeats: int = 9, device: str = "cpu"
) -> dict[str, float]:
    """Time one query at a time, with default settings. The references repeat the views of a sample object.

    Args:
        model: A zoo name, a folder or a Hub id.
        references: The size of the gallery.
        repeats: Timed rounds, of which the median is reported.
        device: Such as cpu, cuda or auto.
    """
    if min(references, repeats) < 1:
        raise CapsIEError("references and repeats must be at least 1.")
    loaded = CapsIE.from_pretrained(model, device=device)
    images, rotations = load_samples()["chair"]
    rows = torch.arange(references) % (len(images) - 1)
    gallery = Gallery(loaded, loaded.extract(images[:-1])[rows], rotations=rotations[rows.numpy()])
    works = {"extract": lambda: loaded.extract(images[-1]), "orient": lambda: gallery.orient(images[-1])}
    figures = {f"{name} seconds": cost.seconds for name, cost in side_by_side(works, loaded.device, repeats).items()}
    return printed(figures | {"orient / extract": figures["orient seconds"] / figures["extract seconds"]})


def _random_encodings(model: CapsIE, count: int, *, batch_size: int = 64, seed: int = 0) -> Iterator[Encoding]:
    generator = torch.Generator().manual_seed(seed)
    empty = model.encode([])
    for start in range(0, count, batch_size):
        rows = min(batch_size, count - start)
        yield Encoding._make(
            None if like is None else torch.randn(rows, *like.shape[1:], generator=generator) for like in empty
        )
