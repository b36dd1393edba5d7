"""Telling whether an embedding came from a model, so that two models' outputs are not compared by mistake."""

from collections.abc import Iterator
from itertools import chain, islice

import torch
from torch import Tensor, nn

from capsie_hub.errors import CapsIEError
from capsie_hub.layers.pairs import PairStage

SAMPLED_VALUES = 64
TOLERANCE = 0.05  # of their length: more than rounding to int8 or bf16 changes them
# Attributes of an embedding, which torch.save and pickle keep. A tensor that is computed from it has no known origin.
ORIGIN = "capsie_weights"
CROP = "capsie_crop"


class WeightSample:
    """A few values of each of a model's tensors. Any step of training changes some of them."""

    def __init__(self, model: nn.Module) -> None:
        self._values = _first_values(model)

    def check(self, model: nn.Module, owner: str) -> None:
        now = _first_values(model)
        then = self._values.to(now.dtype)  # converting the model to half precision is no change
        if now.shape != then.shape or not now.allclose(then, rtol=0, atol=0, equal_nan=True):
            raise CapsIEError(
                f"The model's weights have changed since this {owner} was made, so new features would not match it. "
                f"Make the {owner} again, or give it copy.deepcopy(model) if the training goes on."
            )


def _first_values(model: nn.Module) -> Tensor:
    tensors = (tensor for tensor in chain(model.parameters(), model.buffers()) if tensor.is_floating_point())
    return torch.cat([tensor.detach()[(0,) * (tensor.ndim - 1)].reshape(-1)[:8] for tensor in tensors]).cpu()


def note_origin(embedding: Tensor, model: nn.Module) -> None:
    setattr(embedding, ORIGIN, [values.tolist() for values in _sampled_weights(model)])


def note_crop(embedding: Tensor, cropped: bool) -> None:
    setattr(embedding, CROP, cropped)


def was_cropped(embedding: Tensor) -> bool | None:
    return getattr(embedding, CROP, None)


def inherit_origin(part: Tensor, whole: Tensor) -> None:
    for name in (ORIGIN, CROP):
        setattr(part, name, getattr(whole, name, None))


def check_origin(embedding: Tensor, model: nn.Module, crop: bool | None, owner: str) -> None:
    """Features must be made as those of the gallery or the probe were, as far as that is known."""
    if is_from_another(embedding, model):
        raise CapsIEError(f"The features come from a model with other weights. Use the {owner}'s own model.")
    if {crop, was_cropped(embedding)} == {True, False}:
        raise CapsIEError(
            f"The features were made with crop={not crop}, and the {owner} is used with crop={crop}. Pass crop={crop} "
            f"to the model's extract or encode, or pass crop={not crop} here to use them as they are."
        )


def is_from_another(embedding: Tensor, model: nn.Module) -> bool:
    """False also where the origin is unknown."""
    if (theirs := getattr(embedding, ORIGIN, None)) is None:
        return False
    ours = _sampled_weights(model)
    if [len(values) for values in theirs] != [len(values) for values in ours]:
        return True
    pairs = ((torch.tensor(a), b) for a, b in zip(theirs, ours, strict=True))
    return any((a - b).norm() > TOLERANCE * b.norm() for a, b in pairs)


def _sampled_weights(model: nn.Module) -> list[Tensor]:
    """A few values of the last weight matrices of the encoder and the projector, which is quick on every call."""
    last = (weight for part in ("encoder", "projector") for weight in islice(_matrices(model.get_submodule(part)), 2))
    return [weight.detach()[0].flatten()[:SAMPLED_VALUES].to("cpu", torch.float32) for weight in last]


def _matrices(module: nn.Module) -> Iterator[Tensor]:
    """From the last layer backwards. A pair stage only reads features, so it is left out."""
    for child in reversed(list(module.children())):
        yield from () if isinstance(child, PairStage) else _matrices(child)
    yield from (weight for weight in module.parameters(recurse=False) if weight.ndim > 1)
