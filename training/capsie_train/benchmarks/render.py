"""How many views a second the renderer draws."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from capsie_train.benchmarks.measure import timed
from capsie_train.render.live import MeshViews, Settings
from capsie_train.render.meshes.entry import MeshEntry
from capsie_train.render.meshes.sources import collect
from capsie_train.render.output import write_object
from capsie_train.render.workers import Mapper, parallel_map


def benchmark_render(*, meshes: str = "builtin", size: int = 64, views: int = 16, workers: int = 2) -> None:
    """Views a second over every mesh of a source, in both scenes. Parsing and compiling come first, untimed.

    Args:
        meshes: A mesh file, a folder of them, or "builtin".
        size: Width and height in pixels.
        views: Views of each object.
        workers: Processes to use.
    """
    scenes = [Settings(size=size, scene=scene, views=views, seed=0) for scene in ("3diebench", "random")]
    with parallel_map(workers) as mapper:
        entries = collect([meshes], image_size=size, up="y", mapper=mapper).entries
        print(f"{len(entries)} meshes, {views} views each, {size} px, {workers} workers; views a second:")
        print(f"{'scene':<12}{'in memory':>12}{'to files':>12}")
        for settings in scenes:
            draw = partial(_draw, settings=settings)
            _seconds(mapper, draw, entries[: 32 * workers])  # starts every worker
            with tempfile.TemporaryDirectory() as folder:
                write = partial(write_object, out=Path(folder), settings=settings)
                rates = [len(entries) * views / _seconds(mapper, job, entries) for job in (draw, write)]
            print(f"{settings.scene:<12}{rates[0]:>12.0f}{rates[1]:>12.0f}")


def _draw(entry: MeshEntry, *, settings: Settings) -> None:
    MeshViews([entry], "all", settings).read(0)


def _seconds(mapper: Mapper, job: Callable[[MeshEntry], None], entries: list[MeshEntry]) -> float:
    return timed(lambda: list(mapper(job, entries)))[1]
