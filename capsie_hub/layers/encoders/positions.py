"""Vision transformers that take pictures of any size, by resampling their position embeddings."""

import copy
from typing import Any

import timm
import torch
from timm.layers import Format
from timm.models import VisionTransformer
from torch import Tensor, nn

from capsie_hub.errors import CapsIEError


class FullPositionsViT(VisionTransformer):
    """Resamples its pretrained grid once and without antialiasing, as DINOv2's publisher does. timm antialiases."""

    def _pos_embed(self, x: Tensor) -> Tensor:  # (N, height, width, channels)
        assert self.cls_token is not None and self.pos_embed is not None
        grid = self.pos_embed[:, 1:].unflatten(1, self.patch_embed.grid_size).permute(0, 3, 1, 2)
        grid = nn.functional.interpolate(grid, x.shape[1:3], mode="bicubic").permute(0, 2, 3, 1)
        first = (self.cls_token + self.pos_embed[:, :1]).expand(x.shape[0], -1, -1)
        return torch.cat([first, (x + grid).flatten(1, 2)], dim=1)


def create_with_full_positions(name: str) -> nn.Module:
    with torch.device("meta"):
        plain = timm.create_model(name, pretrained=False, num_classes=0)
    is_plain = type(plain) is VisionTransformer and plain.pos_embed is not None and not plain.no_embed_class
    if not is_plain or plain.cls_token is None or plain.reg_token is not None:
        raise CapsIEError(f"full_positions needs a plain vision transformer, which {name!r} is not. Leave it out.")
    encoder = timm.create_model(name, pretrained=False, num_classes=0, dynamic_img_size=True)
    encoder.__class__ = FullPositionsViT  # timm's factory takes no class
    return encoder


def for_any_size(encoder: Any) -> Any:
    """A twin that shares the weights, set up as timm's `dynamic_img_size` does."""
    embed = copy.copy(encoder.patch_embed)
    embed.strict_img_size = False
    embed.flatten = False
    embed.output_fmt = Format.NHWC
    twin = copy.copy(encoder)
    twin._modules = {**encoder._modules, "patch_embed": embed}
    twin.dynamic_img_size = True
    return twin
