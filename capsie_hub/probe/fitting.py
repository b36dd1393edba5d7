"""The one supervised loop, for probes and for the evaluation."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Integral

import torch
from torch import Tensor, nn
from tqdm import tqdm

from capsie_hub.errors import CapsIEError
from capsie_hub.probe.losses import Loss, standard_loss

Examples = Callable[[Tensor], tuple[Tensor, Tensor]]  # indices to inputs and targets: int64 classes, or floats


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Repeatable and with gradients, whatever mode the caller is in, and without moving the caller's random stream."""
    if not isinstance(seed, Integral) or not -(2**63) <= seed < 2**64:
        raise CapsIEError(f"seed is {seed!r}. Give a whole number that fits in 64 bits, such as 0.")
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        yield


def fit(
    network: nn.Module,
    examples: Examples,
    count: int,
    *,
    epochs: int,
    batch_size: int,
    learning_rate: float,
    loss: Loss = standard_loss,
    weight_decay: float = 0.0,
    anneal: bool = False,
    progress: str | None = None,
) -> None:
    """Adam on the loss. The network's mode stays as it is."""
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    device = parameters[0].device
    optimizer = torch.optim.Adam(parameters, learning_rate, weight_decay=weight_decay, fused=True)
    steps = epochs * math.ceil(count / batch_size)
    batches = (indices for _ in range(epochs) for indices in torch.randperm(count).split(batch_size))
    for step, indices in enumerate(tqdm(batches, progress, steps, leave=False, disable=None if progress else True)):
        if anneal:
            optimizer.param_groups[0]["lr"] = learning_rate * (1 + math.cos(math.pi * step / steps)) / 2
        inputs, targets = (values.to(device) for values in examples(indices))
        loss(network(inputs), targets, step / max(1, steps - 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
    if not all(parameter.isfinite().all() for parameter in parameters):
        raise CapsIEError(f"The fit diverged at a learning rate of {learning_rate:g}. Lower learning_rate.")
