"""The tiles of a few views, side by side."""

from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image

from capsie_hub.commands.bulk import printable
from capsie_hub.commands.inspect.charts import draw_bars, draw_path, pose_path
from capsie_hub.commands.inspect.tiles import SIZE, draw_capsule, draw_surfaces
from capsie_hub.images.batches import image_batches
from capsie_hub.images.sheet import Cell, contact_sheet
from capsie_hub.matching.running import model_batches
from capsie_hub.model import CapsIE

SHOWN_VIEWS = 6  # the others are only points on the path of the poses
BATCH = 16


def draw_sheet(model: CapsIE, files: list[Path], capsules: int, *, crop: bool) -> tuple[Image.Image, dict[int, float]]:
    """The sheet, and the capsules whose maps it shows, with their shares of the routed weight."""
    shown = sorted({row * len(files) // SHOWN_VIEWS for row in range(SHOWN_VIEWS)})
    inputs = torch.cat([batch.pixels for batch in model_batches(model, files, batch_size=BATCH, crop=crop)])
    maps = model.capsule_maps(inputs[shown])
    views = model.extract(inputs, batch_size=BATCH, crop=False)
    sharper = image_batches([files[view] for view in shown], SIZE, model.config.resize)
    pictures = inputs[shown] if crop else torch.cat([batch.pixels for batch in sharper])

    shares = maps.sum((2, 3)).mean(0)  # not the activations, which need not depend on what the maps show
    busiest = shares.argsort(descending=True, stable=True)[:capsules].tolist()
    surfaces = draw_surfaces(views[shown], pictures)
    path, variance = pose_path(model.comparable(views.poses).flatten(1))
    rows: list[Sequence[Cell]] = []
    for row, view in enumerate(shown):
        picture: Cell = pictures[row].numpy(), f"{printable(files[view].name)}\n{printable(str(model.name))}"
        overview = [picture, *surfaces[row], draw_bars(views.activations[view], float(views.activations.max()))]
        routed = [draw_capsule(number, maps[row, number], pictures[row]) for number in busiest]
        rows += [overview, routed] if len(files) == 1 else [[*overview, draw_path(path, variance, view), *routed]]
    return contact_sheet(rows, size=SIZE), {number: float(shares[number]) for number in busiest}
