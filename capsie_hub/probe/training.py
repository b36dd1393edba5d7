"""How a probe is trained: the head on frozen features, and fine-tuning."""

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from capsie_hub.model import CapsIE
from capsie_hub.probe.features import read_features
from capsie_hub.probe.fitting import fit
from capsie_hub.probe.heads import HeadKind, head_for
from capsie_hub.probe.losses import Loss

BATCH_SIZE = 32
HEAD_RATES = {"linear": 1e-2, "mlp": 1e-3, "capsule": 3e-2}
# By default a head trains for at least this many epochs, and at least this many steps.
HEAD_EPOCHS = 10
HEAD_STEPS = 300
FINETUNE_RATE = 1e-4
FINETUNE_EPOCHS = 10


class Settings(NamedTuple):
    loss: Loss
    progress: bool
    epochs: int | None = None
    learning_rate: float | None = None


def fit_head(
    kind: HeadKind, features: Tensor, targets: Tensor, outputs: int, device: torch.device, settings: Settings
) -> nn.Module:
    head = head_for(kind, features, outputs).to(device)
    count = len(features)
    fit(
        head,
        lambda indices: (features[indices], targets[indices]),
        count,
        epochs=settings.epochs or max(HEAD_EPOCHS, math.ceil(HEAD_STEPS / math.ceil(count / BATCH_SIZE))),
        batch_size=BATCH_SIZE,
        learning_rate=settings.learning_rate or HEAD_RATES[kind],
        loss=settings.loss,
        weight_decay=1 / count if kind == "linear" else 0,  # a unit Gaussian prior, as in ridge regression
        anneal=True,
        progress="Fitting the head" if settings.progress else None,
    )
    return head


class _EndToEnd(nn.Module):
    def __init__(self, model: CapsIE, feature: str, head: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.feature = feature
        self.head = head

    def forward(self, pixels: Tensor) -> Tensor:
        features = read_features(self.model, self.model.normalize(pixels.flatten(0, 1)), [self.feature])
        return self.head(features[self.feature].unflatten(0, pixels.shape[:2]))


def finetune_copy(
    model: CapsIE, feature: str, head: nn.Module, pixels: Tensor, targets: Tensor, settings: Settings
) -> CapsIE:
    """Train a copy of the model, and the head in place, on uint8 (N, views, S, S, 3)."""
    # Eval mode keeps the batch norm statistics, which a few small batches would only spoil.
    tuned = copy.deepcopy(model).float().eval().requires_grad_()
    fit(
        _EndToEnd(tuned, feature, head),
        lambda indices: (pixels[indices], targets[indices]),
        len(pixels),
        epochs=settings.epochs or FINETUNE_EPOCHS,
        batch_size=BATCH_SIZE,
        learning_rate=settings.learning_rate or FINETUNE_RATE,
        loss=settings.loss,
        anneal=True,
        progress="Fine-tuning" if settings.progress else None,
    )
    return tuned
