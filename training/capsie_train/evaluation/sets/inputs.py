"""Opening the sets of views that an evaluation uses."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np
import torch
from torch import Tensor

from capsie_hub import CapsIE, CapsIEError
from capsie_hub.images.fit import DETAIL, Resize
from capsie_train.data.readers import listed_photographs
from capsie_train.data.readers.photographs import Table
from capsie_train.data.sources import open_views, subset
from capsie_train.data.views.view_set import ViewSet
from capsie_train.evaluation.options import PRESETS, Options, choose
from capsie_train.evaluation.sets.derived import Cropped, PrintedContainers, UpsideDown
from capsie_train.evaluation.sets.trained_objects import read_trained_objects

MOST_RIVAL_VIEWS = 10_000  # their patch tokens take 2 GB


@dataclass
class Inputs:
    sets: dict[str, ViewSet] = field(default_factory=dict)
    sizes: dict[str, dict[str, int]] = field(default_factory=dict)
    lacking: dict[str, str] = field(default_factory=dict)  # needs that the data cannot meet, each with the reason
    gallery_views: Tensor = field(default_factory=lambda: torch.zeros(0))
    roles: tuple[Tensor, Tensor] | None = None
    left_out: int = 0  # photographed objects that the model trained on

    def add(self, name: str, whole: ViewSet, objects: int | None = None, views_each: int | None = None) -> None:
        self.sets[name] = used = choose(whole, objects, views_each)
        self.sizes[name] = {
            "objects": len(used),
            "of_objects": len(whole),
            "views": int(used.view_counts.sum()),
            "of_views": int(whole.view_counts.sum()),
        }


def open_inputs(model: CapsIE, options: Options) -> Inputs:
    config = model.config
    preset = PRESETS[options.preset]
    inputs = Inputs()
    if options.data:
        opened = partial(open_views, options.data, image_size=config.image_size, resize=config.resize, up=options.up)
        inputs.add("val", opened("val"), preset.val_objects)
        if not (inputs.sets["val"].labels >= 0).any():
            inputs.lacking["labels"] = "the data has no labels"
        try:
            inputs.add("train", opened("train"), preset.train_objects, preset.train_views)
        except CapsIEError as error:  # the sources have just opened, so all of their objects are held out
            inputs.lacking["train"] = str(error)
    elif options.up != "y":
        raise CapsIEError("--up applies to mesh files. Name some in --data, or leave it out.")
    else:
        inputs.lacking |= dict.fromkeys(("train", "val"), "no --data was given")
    if options.photographs:
        size = config.image_size * (DETAIL if options.crop else 1)
        pictures, inputs.left_out = open_photographs(model, options, size, config.resize)
        if options.rivals and (len(pictures) < 2 or pictures.view_counts.sum() > MOST_RIVAL_VIEWS):
            raise CapsIEError(f"--rivals needs two objects or more, and at most {MOST_RIVAL_VIEWS:,} photographs.")
        inputs.add("photographs", Cropped(pictures, model) if options.crop else pictures)
        inputs.add("upside-down", UpsideDown(inputs.sets["photographs"]))
        path = Path(options.photographs)
        table = listed_photographs(path)
        inputs.gallery_views = _gallery_views(table, path, pictures, options.gallery_view)
        inputs.roles = _roles(table, path, pictures, options.references)
    else:
        inputs.lacking |= dict.fromkeys(("photographs", "upside-down"), "no --photographs were given")
    if inputs.roles is None:
        inputs.lacking["roles"] = "no views.csv has a column of roles"
    if options.print_photographs is None:
        inputs.lacking["printed"] = "no --print-photographs were given"
    else:
        inputs.add("printed", PrintedContainers(Path(options.print_photographs), config.image_size))
    return inputs


def open_photographs(model: CapsIE, options: Options, size: int, resize: Resize = "pad") -> tuple[ViewSet, int]:
    """Also how many objects are left out, because the model trained on them."""
    views = open_views([str(options.photographs)], options.photograph_split or "all", image_size=size, resize=resize)
    trained = set() if options.photograph_split else read_trained_objects(model.name)
    unseen = [index for index, name in enumerate(views.names) if name not in trained]
    if not unseen:
        raise CapsIEError(
            f"The model trained on every object of {options.photographs}. Give other photographs, "
            "or pass --photograph-split all to score these anyway."
        )
    return subset(views, unseen) if len(unseen) < len(views) else views, len(views) - len(unseen)


def _roles(table: Table | None, path: Path, views: ViewSet, references: int | None) -> tuple[Tensor, Tensor] | None:
    """For each view: whether it is among its object's first references, and whether it is a query."""
    roles_of = dict(zip(table.catalogue.names, table.roles, strict=True)) if table and table.roles else {}
    roles = [np.array(roles_of.get(name, []), dtype=str) for name in views.names]
    if not any("reference" in own for own in roles):
        if references is not None:
            raise CapsIEError(f"--references needs a column role with 'reference' and 'query', and {path} has none.")
        return None
    is_reference = [(own == "reference") & ((own == "reference").cumsum() <= (references or np.inf)) for own in roles]
    return torch.from_numpy(np.concatenate(is_reference)), torch.from_numpy(np.concatenate(roles) == "query")


def _gallery_views(table: Table | None, path: Path, views: ViewSet, name: str | None) -> Tensor:
    """For each object, the number of the view whose file has that name, with or without its suffix."""
    if name is None:
        return torch.zeros(len(views), dtype=torch.int64)
    if table is None:
        raise CapsIEError(f"--gallery-view names a file in a views.csv, and {path} has none. Leave it out.")
    files_of = dict(zip(table.catalogue.names, table.files, strict=True))
    numbers = []
    for owner in views.names:
        files = [PurePosixPath(file) for file in files_of[owner]]
        # Where one folder holds every object's files, their names start with the object's.
        stems = [file.stem.removeprefix(owner).lstrip("-_ ") for file in files]
        matches = [n for n, file in enumerate(files) if name in (file.name, file.stem, stems[n])]
        if not matches:
            raise CapsIEError(f"{owner} in {path} has no view {name!r}. Give a --gallery-view like {files[0].stem}.")
        numbers.append(matches[0])
    return torch.tensor(numbers)
