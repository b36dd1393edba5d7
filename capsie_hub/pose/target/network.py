"""What the estimator asks of a model. The model is shared, so nothing here changes it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from timm.layers import PatchEmbed
from timm.models import VisionTransformer
from torch import Tensor

from capsie_hub.errors import CapsIEError
from capsie_hub.layers.encoders.backbones import encoder_features
from capsie_hub.layers.encoders.positions import AntialiasedPositionsViT, for_any_size, is_plain_vit
from capsie_hub.layers.precision import autocast, compute_dtype
from capsie_hub.matching.running import in_eval_mode
from capsie_hub.model import CapsIE

BATCH_TOKENS = 1024


class Features(NamedTuple):
    """Of N pictures at the model's own size. The cells of its parts lie on a grid twice as fine as the tokens'."""

    tokens: Tensor  # (N, side, side, channels)
    foreground: Tensor  # (N, cells) in 0..1
    descriptors: Tensor  # (N, cells, 48)
    poses: Tensor  # (N, C, 4, 4)


class Tokens(NamedTuple):
    """Each is (side, side, channels)."""

    shallow: Tensor  # from the first half of the encoder, where tokens place parts best
    deep: Tensor  # from three quarters of the way, where they best tell objects apart, whatever their colour


class Network:
    def __init__(self, model: CapsIE) -> None:
        encoder: Any = getattr(model.encoder, "_orig_mod", model.encoder)
        has_patches = isinstance(encoder, VisionTransformer) and isinstance(encoder.patch_embed, PatchEmbed)
        if not model.projector.finds_object or not has_patches:
            raise CapsIEError(
                "This model cannot estimate a mesh's pose, which needs geometric capsules on a vision transformer. "
                "Use capsie-dino, capsie-dino-224, capsie-32.v2, or a model adapted from one."
            )
        self.model = model
        self.size = model.config.image_size
        self.patch: int = encoder.patch_embed.patch_size[0]
        self.side = model.map_shape[1]
        self.cells = model.projector.grid[0]
        self._blocks = model.config.blocks or (len(encoder.blocks),)
        # Drawings are compared at the same depths in every model, since the confidence was fitted to those.
        depths = (math.ceil(quarters * len(encoder.feature_info) / 4) for quarters in (1, 2, 3))  # of the uncut encoder
        self._compared_blocks = sorted({min(depth, len(encoder.blocks)) for depth in depths})
        # A frame is compared with the templates, which hold only the model's own blocks.
        self._locating_block = min(self._blocks, key=lambda block: abs(block - self._compared_blocks[-1]))
        start = self._blocks.index(self._locating_block) * encoder.embed_dim
        self.locating_channels = slice(start, start + encoder.embed_dim)
        self.ranking_channels = slice(-encoder.embed_dim, None)
        antialiases = is_plain_vit(model.config.encoder) and not model.config.full_positions
        self._encoder = for_any_size(in_eval_mode(encoder), AntialiasedPositionsViT if antialiases else type(encoder))
        self._projector = in_eval_mode(model.projector)

    def tokens(self, images: np.ndarray) -> list[Tokens]:
        width = self._encoder.embed_dim
        encoded = self._encoded(images, self._compared_blocks)
        return [Tokens(maps[..., : max(maps.shape[2] - width, width)], maps[..., -width:]) for maps in encoded]

    def locating_tokens(self, image: np.ndarray) -> Tensor:
        return self._encoded(image[None], [self._locating_block])[0]

    @torch.no_grad()
    def _encoded(self, images: np.ndarray, blocks: Sequence[int]) -> Tensor:
        """uint8 (N, H, W, 3) to (N, H / patch, W / patch, channels)."""
        count = max(1, BATCH_TOKENS * self.patch**2 // math.prod(images.shape[1:3]))
        batches = (self.model.normalize(pixels) for pixels in torch.from_numpy(images).split(count))
        with autocast(self.model.device, compute_dtype(self.model.device, "fast")):
            maps = [encoder_features(self._encoder, batch, blocks, embed=False).maps for batch in batches]
        return torch.cat(maps).permute(0, 2, 3, 1).to("cpu", torch.float32)

    @torch.no_grad()
    def features(self, images: np.ndarray) -> Features:
        tokens = self._encoded(images, self._blocks)
        parts = self._projector.parts(tokens.permute(0, 3, 1, 2).to(self.model.pixel_mean))
        outputs = parts.foreground.sigmoid(), parts.descriptors, self._projector.route(parts)[1]
        return Features(tokens, *(output.to("cpu", torch.float32) for output in outputs))

    def in_whole_patches(self, pixels: int) -> int:
        return self.patch * math.ceil(pixels / self.patch)
