"""The simple alternatives to a trained head: frozen DINOv2 and raw pixels."""

import functools

import numpy as np
import torch
from torch import Tensor

from capsie_hub import CapsIE, ModelConfig
from capsie_hub.images import image_batches
from capsie_hub.matching.running import run_batches
from capsie_hub.store.backbones import pretrained_encoder_weights

RIVAL_SIZE = 112
PIXEL_SIDE = 16
CLASS_TOKEN = "DINOv2 class token"
PATCHES = {"DINOv2 patches, block 6": 6, "DINOv2 patches, block 9": 9}
PIXELS = "Raw pixels"
RIVALS = (CLASS_TOKEN, *PATCHES, PIXELS)


def rival_features(images: np.ndarray | Tensor) -> dict[str, Tensor]:
    """For uint8 (N, S, S, 3) images, each rival's (N, places, values). Places run row by row."""

    def look(model: CapsIE, batch: Tensor) -> list[Tensor]:
        maps, embedding = model.features(batch)
        pixels = torch.nn.functional.adaptive_avg_pool2d(batch, PIXEL_SIDE)
        return [embedding.unsqueeze(1), *(grid.flatten(2).mT for grid in (*maps.chunk(len(PATCHES), dim=1), pixels))]

    batches = (batch.pixels for batch in image_batches(images, RIVAL_SIZE, batch_size=16))
    return dict(zip(RIVALS, run_batches(_dinov2(), batches, look), strict=True))  # type: ignore[arg-type]


@functools.cache
def _dinov2() -> CapsIE:
    config = ModelConfig(
        encoder="vit_small_patch14_dinov2",
        blocks=tuple(PATCHES.values()),
        image_size=RIVAL_SIZE,
        full_positions=False,
        projector="none",
        predictor="none",
    )
    with torch.random.fork_rng(devices=[]):
        model = CapsIE(config)
    model.encoder.load_state_dict(pretrained_encoder_weights(config.encoder, "lvd142m", RIVAL_SIZE))
    return model.eval()
