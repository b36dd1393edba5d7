"""Pictures of an evaluation: retrieved views, what excites each capsule, and error against angle."""

from collections.abc import Callable
from pathlib import Path

import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from capsie_hub import CapsIE
from capsie_hub.images.sheet import Cell, contact_sheet
from capsie_hub.rotations import angle_between
from capsie_hub.store.files import atomic_path
from capsie_train.evaluation.features.extraction import Features
from capsie_train.evaluation.tasks.retrieval import view_similarities
from capsie_train.evaluation.tasks.table import Evaluation

PICTURES = RETRIEVAL, CAPSULES, ERRORS = ("retrieval.png", "capsules.png", "error_by_angle.png")
OBJECTS = 8
RETRIEVED = 3
EXCITERS = 5
CAPSULES_ACROSS = 2
BIN_DEGREES = 10
BIN_PAIRS = 5  # a bin with fewer pairs is left out


def draw_pictures(evaluation: Evaluation, unseen: Features, folder: Path) -> list[str]:
    """Those that the model supports. Returns their file names."""
    writers: dict[str, Callable[[Path], object]] = {}
    if evaluation.model.predictor is not None and unseen.counts.max() > 1:
        writers[RETRIEVAL] = retrieved_views(evaluation.model, unseen).save
    if "activations" in unseen.arrays:
        writers[CAPSULES] = capsule_exciters(unseen).save
    if evaluation.errors:
        writers[ERRORS] = error_by_angle(evaluation.errors).savefig
    for name, write in writers.items():
        with atomic_path(folder / name) as partial:
            write(partial)
    return list(writers)


def retrieved_views(model: CapsIE, features: Features) -> Image.Image:
    """Objects and targets are drawn at random, so failures show as often as they happen."""
    generator = torch.Generator().manual_seed(0)
    sheet = []
    usable = (features.counts > 1).nonzero()[:, 0]
    for index in usable[torch.randperm(len(usable), generator=generator)[:OBJECTS]].tolist():
        rows = features.rows_of(index)
        target = int(torch.randint(1, len(rows), (), generator=generator))
        order = view_similarities(model, features, rows[[0, target]].unsqueeze(0))[0].argsort(descending=True)
        rotations = features.take("rotations", rows)
        off = angle_between(rotations, rotations[target])
        captions = [(0, features.views.names[index]), (target, f"turned by {off[0]:.0f} deg")]
        captions += [(v, "the target" if v == target else f"{off[v]:.0f} deg off") for v in order[:RETRIEVED].tolist()]
        sheet.append([(features.image(int(rows[view])), caption) for view, caption in captions])
    headings = ["source", "target", *(f"retrieved {n + 1}" for n in range(RETRIEVED))]
    return contact_sheet(sheet, size=112, headings=headings)


def capsule_exciters(features: Features) -> Image.Image:
    """For each capsule, the objects that excite it most, each in its best view, with the activation."""
    activations = torch.tensor(features.arrays["activations"])
    by_object = [part.max(0) for part in activations.split(features.counts.tolist())]
    peaks, views = (torch.stack(values) for values in zip(*by_object, strict=True))  # (objects, capsules)
    sheet: list[list[Cell]] = []
    for capsule, objects in enumerate(peaks.T.topk(min(EXCITERS, len(peaks))).indices):
        cells: list[Cell] = [
            (features.image(int(features.starts[n] + views[n, capsule])), f"#{capsule}: {peaks[n, capsule]:.3f}")
            for n in objects
        ]
        if capsule % CAPSULES_ACROSS:
            sheet[-1] += [(None, ""), *cells]
        else:
            sheet.append(cells)
    return contact_sheet(sheet, size=72)


def error_by_angle(errors: dict[str, tuple[Tensor, Tensor]]) -> Figure:
    figure = Figure(figsize=(6, 4.5), layout="constrained")
    axes = figure.add_subplot(
        title="Error of relative_rotation: median and quartiles",
        xlabel="rotation between the views (degrees)",
        ylabel="error (degrees)",
    )
    for name, (angles, missed) in errors.items():
        bins = (angles / BIN_DEGREES).floor()
        numbers, counts = bins.unique(return_counts=True)
        members = [bins == number for number in numbers[counts >= counts.max().clamp_max(BIN_PAIRS)]]
        centres = [angles[inside].median().item() for inside in members]
        low, median, high = ([missed[inside].quantile(part).item() for inside in members] for part in (0.25, 0.5, 0.75))
        axes.plot(centres, median, marker="o", label="held-out objects" if name == "val" else name)
        axes.fill_between(centres, low, high, alpha=0.2)
    axes.plot([0, 180], [0, 180], "--", color="grey", label='answering "no rotation"')
    axes.set(xlim=(0, 180), ylim=(0, 180), xticks=range(0, 181, 30), yticks=range(0, 181, 30))
    axes.legend()
    return figure
