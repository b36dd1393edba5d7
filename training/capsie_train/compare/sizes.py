"""What the paper's tables count on a model."""

import torch
from torch.utils.flop_counter import FlopCounterMode

from capsie_hub import CapsIE


@torch.no_grad()
def model_sizes(model: CapsIE) -> dict[str, int]:
    """The parameters, the multiply-adds for one image, and the widths of the outputs that the projector has."""
    side = model.config.image_size
    with FlopCounterMode(display=False) as counter:
        outputs = model.head(model.features(torch.zeros(1, 3, side, side)))
    named = zip(("invariant", "equivariant"), outputs, strict=True)
    return {
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "multiply_adds": counter.get_total_flops() // 2,
        **{name: output.numel() for name, output in named if output is not None},
    }
