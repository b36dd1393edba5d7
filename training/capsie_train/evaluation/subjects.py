"""Loading what is evaluated: a model of this project, or a plain timm encoder as a baseline."""

from pathlib import Path

import torch

from capsie_hub import CapsIE, CapsIEError, ModelConfig
from capsie_hub.store.backbones import pretrained_encoder_weights, pretrained_settings

TIMM_PREFIX = "timm:"


def load_subject(source: CapsIE | str | Path, image_size: int | None, device: torch.device) -> CapsIE:
    """A model that is already loaded stays on its device."""
    if isinstance(source, str) and source.startswith(TIMM_PREFIX):
        return timm_encoder(source.removeprefix(TIMM_PREFIX), image_size).to(device)
    model = source if isinstance(source, CapsIE) else CapsIE.from_pretrained(source, device=device)
    if image_size not in (None, model.config.image_size):
        raise CapsIEError(f"This model takes {model.config.image_size} px only. --image-size is for timm: encoders.")
    return model


def timm_encoder(name: str, image_size: int | None, blocks: tuple[int, ...] = ()) -> CapsIE:
    """As a model without a projector, by default at the size that the encoder was trained at."""
    architecture, _, tag = name.partition(".")
    trained = pretrained_settings(architecture, tag)
    config = ModelConfig(
        encoder=architecture,
        blocks=blocks,
        image_size=trained.input_size[-1] if image_size is None else image_size,
        mean=tuple(trained.mean),  # type: ignore[arg-type]
        std=tuple(trained.std),  # type: ignore[arg-type]
        full_positions=False,  # as timm runs it
        projector="none",
        predictor="none",
    )
    with torch.random.fork_rng(devices=[]):
        model = CapsIE(config)
    model.encoder.load_state_dict(pretrained_encoder_weights(architecture, tag, config.image_size))
    return model.eval()
