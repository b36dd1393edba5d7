"""What a head is fitted to. Each loss takes the head's outputs, the targets, and the fraction of the fit behind."""

from collections.abc import Callable
from typing import Literal

from torch import Tensor
from torch.nn import functional

Loss = Callable[[Tensor, Tensor, float], Tensor]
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
