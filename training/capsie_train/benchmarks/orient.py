"""What `Gallery.orient` costs beside the `extract` that it starts with."""

import torch

from capsie_hub import CapsIE, CapsIEError, Gallery
from capsie_hub.samples import load_samples
from capsie_train.benchmarks.measure import printed, side_by_side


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
