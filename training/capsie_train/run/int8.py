"""A frozen transformer's linear layers in 8-bit integers, which x86 CPUs multiply faster than floats."""

import copy
import platform

import torch
from torch import Tensor, nn

from capsie_hub import CapsIE

WEIGHT_LIMIT = 63  # without VNNI the CPU adds pairs of products in 16 bits, which full bytes would overflow


def runs_int8(device: torch.device) -> bool:
    return device.type == "cpu" and platform.machine().lower() in ("x86_64", "amd64")


def with_int8_encoder(model: CapsIE) -> CapsIE:
    """A copy, for computing features only."""
    model = copy.deepcopy(model)
    for parent in list(model.encoder.modules()):
        for name, layer in parent.named_children():
            if type(layer) is nn.Linear:
                setattr(parent, name, Int8Linear(layer))
    return model


class Int8Linear(nn.Module):
    """Each token and each row of weights has its own scale, since a few tokens are far larger than the rest."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight = layer.weight  # some of timm's layers read the weights without calling the layer
        self.bias = layer.bias
        self.scales = layer.weight.detach().abs().amax(1).clamp_min(1e-12) / WEIGHT_LIMIT
        self.zeros = torch.zeros(len(self.scales), dtype=torch.int64)
        self.packed = torch.ops.onednn.qlinear_prepack(
            (layer.weight / self.scales[:, None]).round().to(torch.int8), None
        )

    def forward(self, tokens: Tensor) -> Tensor:
        scales = tokens.abs().amax(-1, keepdim=True).float().clamp_min(1e-12) / 127
        codes = (tokens / scales).add_(128.5).to(torch.uint8)
        products = torch.ops.onednn.qlinear_pointwise(
            codes, 1.0, 128, self.packed, self.scales, self.zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return products * scales if self.bias is None else torch.addcmul(self.bias, products, scales, out=products)
