"""Running a model over a user's images without touching its state."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from capsie_hub.errors import CapsIEError
from capsie_hub.images.batches import FindWindows, ImageBatch, Images, OnError, image_batches
from capsie_hub.images.cropping import find_objects
from capsie_hub.layers.architecture import Architecture
from capsie_hub.layers.encoders.positions import FullPositionsViT, for_any_size, is_plain_vit
from capsie_hub.layers.precision import Precision, autocast, compute_dtype

LOOK_SCALE = 0.625  # of the model's own size, at which it looks for the object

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
    model: Architecture,
    images: Images,
    *,
    batch_size: int = 64,
    crop: bool | None = False,
    on_error: OnError | None = None,
) -> Iterator[ImageBatch]:
    """The images at the model's size: whole, or each cropped to its object. With None, cropped if the model can."""
    if crop and not model.projector.finds_object:
        raise CapsIEError(
            "This model does not find the object in a picture, so it cannot crop. "
            "Crop the pictures yourself, or use capsie-32.v2 or capsie-dino-224."
        )
    config = model.config
    find = _object_finder(model) if crop or (crop is None and model.projector.finds_object) else None
    return image_batches(
        images, config.image_size, config.resize, batch_size=batch_size, on_error=on_error, find_windows=find
    )


def _object_finder(model: Architecture) -> FindWindows:
    finder, size = mask_model(model)

    def masks_of(pixels: np.ndarray) -> np.ndarray:
        (masks,) = run_batches(finder, [torch.from_numpy(pixels)], lambda model, batch: [foreground(model, batch)])
        return cast(Tensor, masks).numpy()

    return partial(find_objects, size=size, masks_of=masks_of)


def mask_model(model: Model) -> tuple[Model, int]:
    """A twin of the model for finding the object, and the smaller size of picture that it takes."""
    size = model.config.image_size
    encoder: Any = getattr(model.encoder, "_orig_mod", model.encoder)
    if is_plain_vit(model.config.encoder):
        encoder = for_any_size(encoder, FullPositionsViT)  # which resamples with operators that ONNX and MPS have
    elif getattr(encoder, "pretrained_cfg", {}).get("fixed_input_size", True):
        return model, size
    twin = copy.copy(model)
    twin._modules = {**model._modules, "encoder": encoder}
    tokens = model.map_shape[1]
    return twin, size * math.ceil(LOOK_SCALE * tokens) // tokens


def foreground(model: Architecture, batch: Tensor) -> Tensor:
    return model.projector.masks(model.features(batch, embed=False).maps)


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
        # A copy, since a view such as a class token would keep all of its batch's tokens in memory.
        return [None if value is None else value.to("cpu", torch.float32, copy=True) for value in values]

    results = [run(pixels) for pixels in batches]
    if not results:  # one blank image gives the shapes of the empty outputs
        blank = torch.zeros(1, model.config.image_size, model.config.image_size, 3, dtype=torch.uint8)
        return [None if value is None else value[:0] for value in run(blank)]
    return [None if parts[0] is None else torch.cat(parts) for parts in zip(*results, strict=True)]
