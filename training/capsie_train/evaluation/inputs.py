"""Opening the sets of views that an evaluation uses."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import torch
from torch import Tensor

from capsie_hub import CapsIE, CapsIEError
from capsie_hub.images.fit import DETAIL
from capsie_train.data.readers import find_reader
from capsie_train.data.sources import open_views
from capsie_train.data.views.view_set import Split, Up, ViewSet
from capsie_train.evaluation.made_sets import Cropped, PrintedContainers, UpsideDown
from capsie_train.evaluation.presets import Preset, choose


@dataclass
class Inputs:
    sets: dict[str, ViewSet] = field(default_factory=dict)
    sizes: dict[str, dict[str, int]] = field(default_factory=dict)
    lacking: dict[str, str] = field(default_factory=dict)  # needs that the data cannot meet, each with the reason
    gallery_views: Tensor = field(default_factory=lambda: torch.zeros(0))

    def add(self, name: str, whole: ViewSet, objects: int | None = None, views_each: int | None = None) -> None:
        self.sets[name] = used = choose(whole, objects, views_each)
        self.sizes[name] = {
            "objects": len(used),
            "of_objects": len(whole),
            "views": int(used.view_counts.sum()),
            "of_views": int(whole.view_counts.sum()),
        }


def first_table(data: Sequence[str | Path]) -> str | Path | None:
    return next(
        (source for source in data if (found := find_reader(Path(source).expanduser())) and found[0].table), None
    )


def open_inputs(
    model: CapsIE,
    preset: Preset,
    data: Sequence[str | Path],
    up: Up,
    photographs: str | Path | None,
    photograph_split: Split,
    gallery_view: str | None,
    print_photographs: str | Path | None,
    crop: bool,
) -> Inputs:
    config = model.config

    def opened(sources: Sequence[str | Path], split: Split, up: Up = "y", detail: int = 1) -> ViewSet:
        return open_views(sources, split, image_size=detail * config.image_size, resize=config.resize, up=up)

    inputs = Inputs()
    if data:
        inputs.add("val", opened(data, "val", up), preset.val_objects)
        if not (inputs.sets["val"].labels >= 0).any():
            inputs.lacking["labels"] = "the data has no labels"
        try:
            inputs.add("train", opened(data, "train", up), preset.train_objects, preset.train_views)
        except CapsIEError as error:  # the sources have just opened, so all of their objects are held out
            inputs.lacking["train"] = str(error)
    elif up != "y":
        raise CapsIEError("--up applies to mesh files. Name some in --data, or leave it out.")
    else:
        inputs.lacking |= dict.fromkeys(("train", "val"), "no --data was given")
    if photographs is not None:
        pictures = opened([photographs], photograph_split, detail=DETAIL if crop else 1)
        inputs.add("photographs", Cropped(pictures, model) if crop else pictures)
        inputs.add("upside-down", UpsideDown(inputs.sets["photographs"]))
        inputs.gallery_views = _gallery_views(Path(photographs).expanduser(), inputs.sets["photographs"], gallery_view)
    elif gallery_view is not None:
        raise CapsIEError("--gallery-view applies to photographs. Name a folder with a views.csv in --photographs.")
    else:
        inputs.lacking |= dict.fromkeys(("photographs", "upside-down"), "no --photographs were given")
    if print_photographs is None:
        inputs.lacking["printed"] = "no --print-photographs were given"
    else:
        inputs.add("printed", PrintedContainers(Path(print_photographs), config.image_size))
    return inputs


def _gallery_views(source: Path, views: ViewSet, name: str | None) -> Tensor:
    """For each object, the number of the view whose file has that name, with or without its suffix."""
    if name is None:
        return torch.zeros(len(views), dtype=torch.int64)
    reader, path = find_reader(source) or (None, source)
    if reader is None or reader.table is None:
        raise CapsIEError(f"--gallery-view names a file in a views.csv, and {source} has none. Leave it out.")
    table = reader.table(path)
    files_of = dict(zip(table.catalogue.names, table.files, strict=True))
    numbers = []
    for owner in views.names:
        files = [PurePosixPath(file) for file in files_of[owner]]
        # Where one folder holds every object's files, their names start with the object's.
        matches = [n for n, file in enumerate(files) if name in (file.name, file.stem, _after(owner, file.stem))]
        if not matches:
            raise CapsIEError(f"{owner} in {path} has no view {name!r}. Give a --gallery-view like {files[0].stem}.")
        numbers.append(matches[0])
    return torch.tensor(numbers)


def _after(prefix: str, text: str) -> str:
    return text.removeprefix(prefix).lstrip("-_ ")
