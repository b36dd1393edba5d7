"""Vision transformers that take pictures of any size, by resampling their position embeddings."""

import copy
import functools
from typing import Any

import timm
import torch
from timm.layers import Format, resample_abs_pos_embed
from timm.models import VisionTransformer
from torch import Tensor, nn


class FullPositionsViT(VisionTransformer):
    """Resamples its pretrained grid once and without antialiasing, as DINOv2's publisher does. timm antialiases."""

    def _pos_embed(self, x: Tensor) -> Tensor:  # (N, height, width, channels)
        assert self.cls_token is not None and self.pos_embed is not None
        grid = self.pos_embed[:, 1:].unflatten(1, self.patch_embed.grid_size).permute(0, 3, 1, 2)
        grid = nn.functional.interpolate(grid, x.shape[1:3], mode="bicubic").permute(0, 2, 3, 1)
        first = (self.cls_token + self.pos_embed[:, :1]).expand(x.shape[0], -1, -1)
        return torch.cat([first, (x + grid).flatten(1, 2)], dim=1)


class AntialiasedPositionsViT(VisionTransformer):
    """Resamples its grid as timm does, but on the CPU, since MPS in torch 2.6 cannot antialias."""

    def _pos_embed(self, x: Tensor) -> Tensor:  # (N, height, width, channels)
        assert self.cls_token is not None and self.pos_embed is not None
        positions = resample_abs_pos_embed(self.pos_embed.cpu(), list(x.shape[1:3]))
        return torch.cat([self.cls_token.expand(len(x), -1, -1), x.flatten(1, 2)], dim=1) + positions.to(x.device)


def is_vit(name: str) -> bool:
    return timm.models.is_model_in_modules(name, ("vision_transformer", "vision_transformer_hybrid", "deit"))


@functools.cache
def is_plain_vit(name: str) -> bool:
    """Whether it has one class token and a learned position for each token, as the classes above need."""
    if not (name.replace("_", "").isalnum() and is_vit(name)):
        return False
    with torch.device("meta"):
        vit = timm.create_model(name, pretrained=False, num_classes=0)
    has_positions = type(vit) is VisionTransformer and vit.pos_embed is not None and not vit.no_embed_class
    return has_positions and vit.cls_token is not None and vit.reg_token is None


def for_any_size(encoder: Any, kind: type[nn.Module]) -> Any:
    """A twin that shares the weights, set up as timm's `dynamic_img_size` does. `kind` resamples its positions."""
    embed = copy.copy(encoder.patch_embed)
    embed.strict_img_size = False
    embed.flatten = False
    embed.output_fmt = Format.NHWC
    twin = copy.copy(encoder)
    twin.__class__ = kind  # timm's factory takes no class
    twin._modules = {**encoder._modules, "patch_embed": embed}
    twin.dynamic_img_size = True
    return twin
