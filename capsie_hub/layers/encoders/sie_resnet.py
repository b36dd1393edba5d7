"""The ResNet-18 of SIE's and EquiCaps' checkpoints, as changes to timm's."""

from typing import Any

import timm
from torch import Tensor, nn

SIE_RESNET = "sie_resnet18"


class _HalvingConv(nn.Conv2d):
    """Stride 2, padded by one pixel more on the right and bottom than on the left and top."""

    def __init__(self, inputs: int, outputs: int, kernel: int) -> None:
        super().__init__(inputs, outputs, kernel, stride=2, bias=False)
        nn.init.kaiming_normal_(self.weight, mode="fan_out", nonlinearity="relu")
        self.margins = (kernel // 2 - 1, kernel // 2) * 2

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(nn.functional.pad(input, self.margins))


def create_sie_resnet() -> nn.Module:
    network: Any = timm.create_model("resnet18", pretrained=False, num_classes=0)
    network.conv1 = _HalvingConv(3, 64, 7)
    network.maxpool = nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.MaxPool2d(3, stride=2))
    network.layer1[0].downsample = nn.Sequential(nn.Conv2d(64, 64, 1, bias=False), nn.BatchNorm2d(64))
    nn.init.kaiming_normal_(network.layer1[0].downsample[0].weight, mode="fan_out", nonlinearity="relu")
    for block in (network.layer2[0], network.layer3[0], network.layer4[0]):
        block.conv1.stride = (1, 1)
        block.conv2 = _HalvingConv(block.conv2.in_channels, block.conv2.out_channels, 3)
    return network
