"""What a gallery stores of each picture's features, and the way back."""

import torch
from torch.nn.functional import normalize

from capsie_hub.gallery.vector_blocks import Block
from capsie_hub.matching.features import ViewFeatures
from capsie_hub.model import CapsIE

SEARCHED = ("embedding", "poses", "pose_length")  # the other columns are kept only beside rotations


def to_columns(model: CapsIE, views: ViewFeatures, *, for_matching: bool) -> Block:
    """Unit vectors to search. The poses' lengths are kept too, since a predictor need not be linear."""
    columns = {"embedding": normalize(views.embedding.detach().to("cpu", torch.float32))}
    if model.predictor is None or views.poses is None:
        return columns
    poses = model.comparable(views.poses.detach().to("cpu", torch.float32)).flatten(1)
    columns |= {"poses": normalize(poses), "pose_length": poses.norm(dim=1, keepdim=True)}
    if for_matching and views.activations is not None:
        columns["activations"] = views.activations.detach().to("cpu", torch.float32)
    if for_matching and views.cells is not None and model.config.pair_layers:
        cells = views.cells.detach().to("cpu", torch.float32)
        low, high = cells.aminmax(dim=1, keepdim=True)  # one byte a value, between each channel's own limits
        step = (high - low).clamp_min(1e-12) / 255
        columns["cells"] = ((cells - low) / step).round().to(torch.uint8).flatten(1)
        columns |= {"cell_low": low.flatten(1), "cell_step": step.flatten(1)}
    return columns


def from_columns(model: CapsIE, columns: Block) -> ViewFeatures:
    poses = (columns["poses"] * columns["pose_length"]).unflatten(1, model.projector.pose_shape)
    cells = None
    if "cells" in columns:
        low, step = (columns[name].unsqueeze(1) for name in ("cell_low", "cell_step"))
        cells = low + step * columns["cells"].unflatten(1, (-1, low.shape[2]))
    return ViewFeatures(columns["embedding"], columns.get("activations"), poses, cells)
