"""Turning stored tensors into a model, strictly."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

from capsie_hub.config import ModelConfig
from capsie_hub.errors import CapsIEError
from capsie_hub.layers.architecture import SkipInitialisation
from capsie_hub.store.backbones import backbone_weights
from capsie_hub.store.storage import RESTORE, Manifest, Shapes, read_tensors

Model = TypeVar("Model", bound=nn.Module)

ENCODER = "encoder."  # how the names of the encoder's tensors begin


def stored_config(manifest: Manifest) -> ModelConfig:
    settings = manifest.field("model", dict)
    try:
        return ModelConfig.from_dict(settings)
    except CapsIEError as error:
        raise CapsIEError(f"{manifest.path}: {error}") from None


def load_model(
    build: Callable[[ModelConfig], Model], manifest: Manifest, others: Shapes | None = None
) -> tuple[Model, dict[str, Tensor]]:
    """The stored model in eval mode, and the `others` that a gallery or probe keeps beside the model's tensors."""
    config = stored_config(manifest)
    others = others or {}
    with torch.device("meta"):  # no memory is taken until the files are known to fit
        shapes = {name: tensor.shape for name, tensor in build(config).state_dict().items()}
    stored = {name: shape for name, shape in shapes.items() if not (manifest.backbone and name.startswith(ENCODER))}
    tensors = read_tensors(manifest, {**stored, **others})
    if backbone := manifest.backbone:
        tensors |= {ENCODER + name: tensor for name, tensor in backbone_weights(backbone, config.encoder_size).items()}
    extras = {name: tensors.pop(name) for name in others}
    if broken := first_non_finite(tensors):
        raise CapsIEError(f"{broken} in {manifest.path.parent} holds NaN or infinity. {RESTORE}")
    with torch.random.fork_rng(devices=[]), SkipInitialisation():  # loading must not move the caller's random stream
        model = build(config)
    model.load_state_dict(tensors)
    return model.eval(), extras


def first_non_finite(tensors: Mapping[str, Tensor]) -> str | None:
    """Zero times NaN or infinity is NaN, which a sum finds many times faster than `isfinite` does."""
    return next((name for name, tensor in tensors.items() if (0 * tensor.float()).sum().isnan()), None)
