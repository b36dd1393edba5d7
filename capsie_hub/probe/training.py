"""Supervised training, for probes and for the evaluation: a head on frozen features, and fine-tuning."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from numbers import Integral
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm import tqdm

from capsie_hub.errors import CapsIEError
from capsie_hub.model import CapsIE
from capsie_hub.probe.features import read_features
from capsie_hub.probe.heads import HeadKind, head_for

HEAD_RATES = {"linear": 1e-2, "mlp": 1e-3, "capsule": 3e-2}
# By default a head trains for at least this many epochs, and at least this many steps.
HEAD_EPOCHS = 10
HEAD_STEPS = 300
FINETUNE_RATE = 1e-4
FINETUNE_EPOCHS = 10

Examples = Callable[[Tensor], tuple[Tensor, Tensor]]  # indices to inputs and targets: int64 classes, or floats
Loss = Callable[[Tensor, Tensor, float], Tensor]  # of outputs, targets, and the fraction of the fit that is behind
CapsuleLoss = Literal["margin", "spread"]


def standard_loss(outputs: Tensor, targets: Tensor, progress: float) -> Tensor:
    """The cross entropy for classes, and the squared error for numbers."""
    return (functional.mse_loss if targets.is_floating_point() else functional.cross_entropy)(outputs, targets)


def margin_loss(log_activations: Tensor, classes: Tensor, progress: float) -> Tensor:
    """Sabour, Frosst and Hinton's: the right capsule should be above 0.9 and, at half the weight, others below 0.1."""
    activations = log_activations.exp()
    right = functional.one_hot(classes, log_activations.shape[1])
    errors = right * (0.9 - activations).relu().square() + 0.5 * (1 - right) * (activations - 0.1).relu().square()
    return errors.sum(1).mean()


def spread_loss(log_activations: Tensor, classes: Tensor, progress: float) -> Tensor:
    """Hinton, Sabour and Frosst's: the right capsule should lead each other by a margin that grows from 0.2 to 0.9."""
    activations = log_activations.exp()
    right = functional.one_hot(classes, log_activations.shape[1])
    leads = activations.gather(1, classes.unsqueeze(1)) - activations
    return ((1 - right) * (0.2 + 0.7 * progress - leads).relu().square()).sum(1).mean()


CAPSULE_LOSSES: dict[CapsuleLoss, Loss] = {"margin": margin_loss, "spread": spread_loss}


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Repeatable and with gradients, whatever mode the caller is in, and without moving the caller's random stream."""
    if not isinstance(seed, Integral) or not -(2**63) <= seed < 2**64:
        raise CapsIEError(f"seed is {seed!r}. Give a whole number that fits in 64 bits, such as 0.")
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        yield


class Settings(NamedTuple):
    """For `epochs` and `learning_rate`, 0 asks `fit_head` and `finetune_copy` for their own."""

    epochs: int = 0
    learning_rate: float = 0.0
    batch_size: int = 32
    loss: Loss = standard_loss
    weight_decay: float = 0.0
    anneal: bool = True
    progress: bool = False


def fit(head: nn.Module, examples: Examples, count: int, settings: Settings, *, model: CapsIE | None = None) -> None:
    """Adam on the head, and on a `model` through which `examples` finds its inputs. Their modes stay as they are."""
    epochs, learning_rate, batch_size, loss, weight_decay, anneal, progress = settings
    tuned = () if model is None else model.parameters()
    parameters = [parameter for parameter in chain(head.parameters(), tuned) if parameter.requires_grad]
    device = parameters[0].device
    optimizer = torch.optim.Adam(parameters, learning_rate, weight_decay=weight_decay, fused=True)
    steps = epochs * math.ceil(count / batch_size)
    batches = (indices for _ in range(epochs) for indices in torch.randperm(count).split(batch_size))
    title = "Fitting the head" if model is None else "Fine-tuning"
    for step, indices in enumerate(tqdm(batches, title, steps, leave=False, disable=None if progress else True)):
        if anneal:
            optimizer.param_groups[0]["lr"] = learning_rate * (1 + math.cos(math.pi * step / steps)) / 2
        inputs, targets = (values.to(device) for values in examples(indices))
        loss(head(inputs), targets, step / max(1, steps - 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
    if not all(parameter.isfinite().all() for parameter in parameters):
        raise CapsIEError(f"The fit diverged at a learning rate of {learning_rate:g}. Lower learning_rate.")


def fit_head(
    kind: HeadKind, features: Tensor, targets: Tensor, outputs: int, device: torch.device, settings: Settings
) -> nn.Module:
    head = head_for(kind, features, outputs).to(device)
    count = len(features)
    settings = settings._replace(
        epochs=settings.epochs or max(HEAD_EPOCHS, math.ceil(HEAD_STEPS / math.ceil(count / settings.batch_size))),
        learning_rate=settings.learning_rate or HEAD_RATES[kind],
        weight_decay=1 / count if kind == "linear" else 0,  # a unit Gaussian prior, as in ridge regression
    )
    fit(head, lambda indices: (features[indices], targets[indices]), count, settings)
    return head


def finetune_copy(
    model: CapsIE, feature: str, head: nn.Module, pixels: Tensor, targets: Tensor, settings: Settings
) -> CapsIE:
    """Train a copy of the model, and the head in place, on uint8 (N, views, S, S, 3)."""
    # Eval mode keeps the batch norm statistics, which a few small batches would only spoil.
    tuned = copy.deepcopy(model).float().eval().requires_grad_()

    def examples(indices: Tensor) -> tuple[Tensor, Tensor]:
        features = read_features(tuned, tuned.normalize(pixels[indices].flatten(0, 1)), [feature])[feature]
        return features.unflatten(0, (len(indices), -1)), targets[indices]

    rate = settings.learning_rate or FINETUNE_RATE
    settings = settings._replace(epochs=settings.epochs or FINETUNE_EPOCHS, learning_rate=rate)
    fit(head, examples, len(pixels), settings, model=tuned)
    return tuned
