"""Running a model over a user's images without touching its state."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar, cast

import torch
from torch import Tensor, nn

from capsie_hub.errors import CapsIEError
from capsie_hub.images.batches import ImageBatch, Images, OnError, image_batches
from capsie_hub.images.cropping import DETAIL, crop_to_objects
from capsie_hub.layers.architecture import Architecture
from capsie_hub.layers.precision import Precision, autocast, compute_dtype

Module = TypeVar("Module", bound=nn.Module)
Model = TypeVar("Model", bound=Architecture)


def in_eval_mode(module: Module) -> Module:
    """The module, or an eval-mode twin that shares its weights. Switching modes in place would race between threads."""
    if not any(part.training for part in module.modules()):
        return module
    twin = copy.copy(module)
    twin.training = False
    twin._modules = {name: child if child is None else in_eval_mode(child) for name, child in module._modules.items()}
    return twin


def model_batches(
    model: Architecture, images: Images, *, batch_size: int = 64, crop: bool = False, on_error: OnError | None = None
) -> Iterator[ImageBatch]:
    """The images at the model's size: whole, or each cropped to its object."""
    size = model.config.image_size
    if crop:
        require_masks(model, "cannot crop. Crop the pictures yourself, or use")
    batches = image_batches(
        images, DETAIL * size if crop else size, model.config.resize, batch_size=batch_size, on_error=on_error
    )
    if not crop:
        return batches

    def masks_of(pixels: Tensor) -> Tensor:
        return cast(Tensor, run_batches(model, [pixels], lambda model, batch: [foreground(model, batch)])[0])

    return (batch._replace(pixels=crop_to_objects(batch.pixels, size, masks_of)) for batch in batches)


def foreground(model: Architecture, batch: Tensor) -> Tensor:
    return model.projector.masks(model.features(batch, embed=False).maps)


def require_masks(model: Architecture, otherwise: str) -> None:
    if not model.projector.finds_object:
        raise CapsIEError(f"This model does not find the object in a picture, so it {otherwise} capsie-dino.")


@torch.no_grad()
def run_batches(
    model: Model,
    batches: Iterable[Tensor],
    outputs: Callable[[Model, Tensor], Sequence[Tensor | None]],
    precision: Precision = "full",
) -> list[Tensor | None]:
    """Join `outputs(model, normalised batch)` over uint8 (N, S, S, 3) batches, as float32 on the CPU."""
    model = in_eval_mode(model)
    dtype = compute_dtype(model.device, precision)

    def run(pixels: Tensor) -> list[Tensor | None]:
        with autocast(model.device, dtype):
            values = outputs(model, model.normalize(pixels))
        return [None if value is None else value.to("cpu", torch.float32) for value in values]

    results = [run(pixels) for pixels in batches]
    if not results:  # one blank image gives the shapes of the empty outputs
        blank = torch.zeros(1, model.config.image_size, model.config.image_size, 3, dtype=torch.uint8)
        return [None if value is None else value[:0] for value in run(blank)]
    return [None if parts[0] is None else torch.cat(parts) for parts in zip(*results, strict=True)]
