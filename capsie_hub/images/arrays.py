"""Arrays and tensors of any layout and type, as channels-last bytes."""

import numpy as np
import torch

from capsie_hub.errors import CapsIEError

Array = np.ndarray | torch.Tensor

_OVERSHOOT = 0.1  # bicubic resizing leaves floats a little outside 0 to 1


def as_batch(array: Array, name: str) -> Array:
    """One image or a batch, as a (N, H, W, channels) view."""
    shape = tuple(array.shape)
    if len(shape) not in (2, 3, 4):
        raise CapsIEError(
            f"{name} has shape {shape}. Give (H, W), (H, W, C) or (C, H, W), or a batch (N, H, W, C) or (N, C, H, W)."
        )
    batch = array[None, :, :, None] if len(shape) == 2 else array[None] if len(shape) == 3 else array
    if 0 in batch.shape[1:]:
        raise CapsIEError(f"{name} has shape {shape}, which holds no pixels. Check the crop that produced it.")
    if len(shape) == 2:
        return batch
    first, last = batch.shape[1] in (1, 3, 4), batch.shape[3] in (1, 2, 3, 4)
    if first and last:
        raise CapsIEError(
            f"{name} has shape {shape}, so its channel axis is ambiguous. Pass PIL images (Image.fromarray) instead."
        )
    if not first and not last:
        raise CapsIEError(
            f"{name} has shape {shape}, with no channel axis of length 1, 3 or 4 first or last. "
            "For a batch of grey images, add one: images[..., None]."
        )
    return batch if last else batch.swapaxes(1, 2).swapaxes(2, 3)


def to_bytes(array: Array, name: str) -> np.ndarray:
    """The same shape in uint8: integers span their type's range, and floats 0 to 1."""
    if not isinstance(array, np.ndarray):
        array = array.detach().cpu()
        array = (array.float() if array.is_floating_point() else array).numpy()
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind not in "buif":
        raise CapsIEError(f"{name} has type {array.dtype}. Give integers, or floats from 0 to 1.")
    white = _float_white(array, name) if array.dtype.kind == "f" else _integer_white(array, name)
    scaled = np.multiply(array, 255 / white, dtype=np.float32)
    return np.rint(scaled.clip(0, 255, out=scaled), out=scaled).astype(np.uint8)


def _float_white(array: np.ndarray, name: str) -> int:
    low, high = float(array.min()), float(array.max())
    if not np.isfinite([low, high]).all():
        raise CapsIEError(f"{name} holds NaN or infinite values. Replace them, for example with nan_to_num.")
    if low < -_OVERSHOOT:
        raise CapsIEError(
            f"{name} spans {low:.3g} to {high:.3g}, so it looks already normalised. "
            "Give floats from 0 to 1: the model does its own normalising."
        )
    if high > 1 + _OVERSHOOT:
        raise CapsIEError(
            f"{name} holds floats up to {high:.4g}, but floats must span 0 to 1. "
            "If they span 0 to 255, divide by 255 or convert to uint8; if they are normalised, undo that."
        )
    return 1


def _integer_white(array: np.ndarray, name: str) -> int:
    if array.dtype.kind == "b":
        return 1
    low = int(array.min())
    high = int(array.max())
    limit = int(np.iinfo(array.dtype).max)
    if low < 0:
        raise CapsIEError(f"{name} holds negative integers (down to {low}). Convert it to uint8, from 0 to 255.")
    if array.dtype.itemsize <= 2 or high > limit >> 8:
        return limit
    if high <= 255:  # bytes that became int64 by default, as in np.array(nested_lists)
        return 255
    raise CapsIEError(
        f"{name} holds {array.dtype} values up to {high}, which is black in that type's range. "
        "Convert it to uint8 or uint16, whichever range it spans."
    )
