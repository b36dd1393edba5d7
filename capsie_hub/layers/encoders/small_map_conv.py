"""A 3x3 convolution that is quick on the small maps with which a ResNet ends at 64 px."""

import torch
from torch import Tensor, nn

from capsie_hub.layers.encoders.winograd import winograd_conv

# With fewer images or channels, or on larger maps, Winograd's transforms cost more than they save.
WINOGRAD_IMAGES, WINOGRAD_CHANNELS, WINOGRAD_SIDES = 64, 128, (4, 8)
PRODUCT_IMAGES = 16  # in inference, fewer do not repay rearranging the weights


def runs_eagerly_on_cpu(tensor: Tensor) -> bool:
    """Compilers, tracers and exporters should see the plain network, which they know how to optimise."""
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing()) and type(tensor) is Tensor and tensor.is_cpu


class SmallMapConv2d(nn.Conv2d):
    """The same weights and result as nn.Conv2d.

    On a CPU the library's kernels spend most of a 2x2 layer on padding and on reordering weights. One matrix product
    trains four times as fast.
    """

    def forward(self, features: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return self._by_quickest_path(features)
        return self._conv_forward(features, self.weight, self.bias)

    @torch.jit.unused
    def _by_quickest_path(self, features: Tensor) -> Tensor:
        if self.bias is None and runs_eagerly_on_cpu(features):  # folding a batch norm in adds a bias
            if self._suits_product(features):
                return self._as_product(features)
            if self._suits_winograd(features):
                return winograd_conv(features, self.weight)
        return self._conv_forward(features, self.weight, self.bias)

    def _suits_product(self, features: Tensor) -> bool:
        side = 2 * self.stride[0]
        pays = self.training or len(features) >= PRODUCT_IMAGES
        return pays and features.shape[1:] == (self.in_channels, side, side)

    def _suits_winograd(self, features: Tensor) -> bool:
        if not self.training or self.stride[0] != 1:
            return False
        if torch.is_autocast_enabled("cpu") or features.itemsize < 4:  # 16 bits are too few for its transforms
            return False
        is_small = any(features.shape[1:] == (self.in_channels, side, side) for side in WINOGRAD_SIDES)
        return is_small and len(features) >= WINOGRAD_IMAGES and self.in_channels >= WINOGRAD_CHANNELS

    def _as_product(self, features: Tensor) -> Tensor:
        taps, pixels = self.weight.permute(0, 2, 3, 1), features.permute(0, 2, 3, 1)  # channels last
        if self.stride[0] == 2:
            padded = nn.functional.pad(pixels, (0, 0, 1, 0, 1, 0))
            windows = padded.unfold(1, 3, 2).unfold(2, 3, 2).permute(0, 1, 2, 4, 5, 3).flatten(3)
            return (windows @ taps.flatten(1).T).permute(0, 3, 1, 2)
        if torch.is_autocast_enabled("cpu"):
            taps = taps.to(torch.get_autocast_dtype("cpu"))  # before the copy below, which is then half the size
        # Each of the four outputs sees all four inputs, through its own corner of the kernel.
        dense = torch.cat([taps[:, 1 - row : 3 - row, 1 - column : 3 - column] for row in (0, 1) for column in (0, 1)])
        return (pixels.flatten(1) @ dense.flatten(1).T).unflatten(1, (2, 2, -1)).permute(0, 3, 1, 2)


def use_small_map_convs(network: nn.Module) -> None:
    """Change the class of every convolution that fits, in place. The state dict stays as it is."""
    for layer in network.modules():
        if type(layer) is nn.Conv2d and layer.bias is None and layer.stride in ((1, 1), (2, 2)):
            shape = (layer.kernel_size, layer.padding, layer.dilation, layer.groups, layer.padding_mode)
            if shape == ((3, 3), (1, 1), (1, 1), 1, "zeros"):
                layer.__class__ = SmallMapConv2d
