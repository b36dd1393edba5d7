"""Cropping pictures to the object that a model's masks show."""

from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

DETAIL = 6  # pictures are read at this multiple of the model's size, so that a crop keeps its detail
LOOKS = 2  # the second corrects the first, which sees a small object in only a few cells
MARGIN = 1.15  # the crop's side, as a multiple of the object's longer one
FAINTEST = 0.2  # where no cell of a mask reaches this, no object was found
LEAST_SHARE = 0.45  # of a mask, inside the crop. An object that fills the picture shows as scattered specks
SMALLEST_STEP = 0.2  # of one look's crop, as a part of the picture before it
WHOLE = torch.tensor([0.0, 0.0, 1.0])  # left, top and side, as parts of the picture


def crop_to_objects(pictures: Tensor, size: int, masks_of: Callable[[Tensor], Tensor]) -> Tensor:
    """uint8 (N, L, L, 3) to (N, size, size, 3). A picture in which no object is found stays whole."""
    images = [Image.fromarray(picture) for picture in pictures.numpy()]
    boxes = WHOLE.repeat(len(images), 1)
    for _ in range(LOOKS):
        masks = masks_of(_cut(images, boxes, size))
        found = object_squares(masks)
        sides = (boxes[:, 2:] * found[:, 2:]).clamp_max(1)
        centres = boxes[:, :2] + boxes[:, 2:] * (found[:, :2] + found[:, 2:] / 2)
        corners = (centres - sides / 2).clamp_min(0).minimum(1 - sides)
        # A closer look can show that the first was wrong.
        is_found = (masks.amax((1, 2)) >= FAINTEST) & (_share_inside(masks, found) >= LEAST_SHARE)
        boxes = torch.cat([corners, sides], dim=1).where(is_found.unsqueeze(1), WHOLE)
    return _cut(images, boxes, size)


def object_squares(masks: Tensor) -> Tensor:
    """(N, h, w) to (N, 3): the left, top and side of a square around each mask's strongest connected region."""
    masks = functional.interpolate(masks.unsqueeze(1), scale_factor=2, mode="bilinear")
    peaks = masks.amax((1, 2, 3), keepdim=True)
    inside = masks >= 0.4 * peaks
    strength = functional.avg_pool2d(masks, 7, 1, 3) * inside
    region = (strength == strength.amax((1, 2, 3), keepdim=True)).float()
    reach = functional.max_pool2d(inside.float(), 3, 1, 1)  # bridges the gaps in a thin object's mask
    for _ in range(sum(masks.shape[2:])):
        region = functional.max_pool2d(region, 3, 1, 1) * reach
    spans = []
    for covered in ((region * inside).amax(axis).squeeze(1) for axis in (2, 3)):
        count = covered.shape[1]
        spans.append(torch.stack([covered.argmax(1), count - covered.flip(1).argmax(1)], dim=1) / count)
    low, high = torch.stack(spans, dim=1).unbind(2)  # (N, x and y)
    sides = (MARGIN * (high - low).amax(1, keepdim=True)).clamp_min(SMALLEST_STEP)
    return torch.cat([(low + high - sides) / 2, sides], dim=1)


def _share_inside(masks: Tensor, squares: Tensor) -> Tensor:
    left, top, side = squares.unsqueeze(2).unbind(1)
    rows, columns = ((torch.arange(count) + 0.5) / count for count in masks.shape[1:])
    is_inside = ((rows >= top) & (rows <= top + side)).unsqueeze(2) & (
        (columns >= left) & (columns <= left + side)
    ).unsqueeze(1)
    return (masks * is_inside).sum((1, 2)) / masks.sum((1, 2))


def _cut(images: list[Image.Image], boxes: Tensor, size: int) -> Tensor:
    crops = []
    for image, (left, top, side) in zip(images, boxes.tolist(), strict=True):
        box = tuple(image.width * min(edge, 1.0) for edge in (left, top, left + side, top + side))
        crops.append(np.asarray(image.resize((size, size), Image.Resampling.BICUBIC, box)))  # type: ignore[arg-type]
    return torch.from_numpy(np.stack(crops))
