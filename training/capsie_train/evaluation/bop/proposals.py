"""Rotations from a few templates with no verifying or refining: `Gallery.orient` beside the simple rivals."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize
from tqdm import tqdm

from capsie_hub import CapsIE, CapsIEError, Gallery
from capsie_hub.mesh import load_mesh
from capsie_hub.pose.target.shape import Rendering, Shape
from capsie_hub.pose.target.templates import draw_template, upright_views
from capsie_hub.rotations import to_matrix
from capsie_train.data.readers.bop_files import WELL_VISIBLE, Benchmark
from capsie_train.evaluation.bop.errors import rotation_error, summarise_degrees
from capsie_train.evaluation.rivals import CLASS_TOKEN, PIXELS, RIVAL_SIZE, rival_features

GALLERY = "Gallery.orient"
TEMPLATES = 42


def score_proposals(
    model: CapsIE, data: str | Path, *, every: int = 1, templates: int = TEMPLATES, rivals: bool = True
) -> dict[str, Any]:
    """Rotation errors on the targets that are at least 70% visible, each cropped to its visible box plus 15%.

    The templates are in the mesh's true colours on grey, from all over the sphere, with the mesh's z axis up.
    `methods` gives `median_degrees`, `within_15` and `within_30` for GALLERY and, with `rivals`, for each rival.
    """
    if model.predictor is None:
        raise CapsIEError("Proposals need a model that predicts rotations. Use one like capsie-dino-224.")
    if templates < 1:
        raise CapsIEError(f"The number of templates is {templates}. Give 1 or more.")
    benchmark = Benchmark(Path(data))
    size = model.config.image_size
    crops: defaultdict[int, list[tuple[np.ndarray, ...]]] = defaultdict(list)  # both sizes, and the true rotation
    frames = benchmark.frames(every)
    for frame in frames:
        photograph = frame.photograph()
        for target in frame.instances:
            if target.box and target.visibility >= WELL_VISIBLE:
                window = photograph.place(target.box).window
                pictures = (photograph.crop(window, side) for side in (size, RIVAL_SIZE))
                crops[target.object_id].append((*pictures, window.turn @ target.pose[:3, :3]))
    if not crops:
        raise CapsIEError(f"No target in {data} is at least {WELL_VISIBLE:.0%} visible. Score more frames.")

    errors: defaultdict[str, list[float]] = defaultdict(list)
    views = upright_views(templates)
    for object_id in tqdm(sorted(crops), unit="object", disable=None, leave=False):
        shape = Shape(load_mesh(benchmark.mesh_path(object_id)))
        drawings = [draw_template(shape, view @ shape.axes.T) for view in views]
        rotations = np.stack([drawing.window.turn for drawing in drawings]) @ views  # from the mesh file's frame
        own, for_rivals, truths = zip(*crops[object_id], strict=True)
        gallery = Gallery(model, [drawing.picture(size) for drawing in drawings], rotations=rotations, crop=False)
        answers = {GALLERY: to_matrix(gallery.orient(list(own)).rotations.double()).numpy()}
        if rivals:
            answers |= {name: rotations[indices] for name, indices in _nearest(drawings, np.stack(for_rivals))}
        symmetries = benchmark.symmetries(object_id)
        for name, estimates in answers.items():
            errors[name] += [rotation_error(*pair, symmetries) for pair in zip(estimates, truths, strict=True)]
    return {
        "frames": len(frames),
        "targets": len(errors[GALLERY]),
        "templates": templates,
        "methods": {name: summarise_degrees(values) for name, values in errors.items()},
    }


def _nearest(drawings: list[Rendering], crops: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Each rival's choice among the templates."""
    stored = rival_features(np.stack([drawing.picture(RIVAL_SIZE) for drawing in drawings]))
    for name, seen in rival_features(crops).items():
        if name == CLASS_TOKEN:
            scores = normalize(seen[:, 0]) @ normalize(stored[name][:, 0]).T
        else:
            side = round(seen.shape[1] ** 0.5)
            masks = torch.from_numpy(np.stack([drawing.cells(side)[0] for drawing in drawings])) + 1e-9
            compare = masked_correlation if name == PIXELS else masked_cosine
            scores = compare(seen, stored[name], masks / masks.sum(1, keepdim=True))
        yield name, scores.argmax(1).numpy()


def masked_cosine(seen: Tensor, stored: Tensor, weights: Tensor) -> Tensor:
    """(N, templates): the mean cosine between tokens at the same place, after subtracting the object's mean token."""
    mean = (weights.unsqueeze(2) * stored).sum(1).mean(0)
    weighted = weights.unsqueeze(2) * normalize(stored - mean, dim=2)
    return normalize(seen - mean, dim=2).flatten(1) @ weighted.flatten(1).T


def masked_correlation(seen: Tensor, stored: Tensor, weights: Tensor) -> Tensor:
    """(N, templates): the normalised cross-correlation under each template's mask."""

    def standardised(pixels: Tensor, mask: Tensor) -> Tensor:
        centred = pixels - (mask[:, None] * pixels).sum(-2, keepdim=True)
        return normalize((mask.sqrt()[:, None] * centred).flatten(-2), dim=-1)

    pairs = zip(stored, weights, strict=True)
    return torch.stack([standardised(seen, mask) @ standardised(template, mask) for template, mask in pairs], dim=1)
