"""The paper's methods as small heads on frozen DINOv2-S. They all read the same features, which are cached once."""

from dataclasses import replace
from typing import Any

from capsie_hub.config import ModelConfig
from capsie_train.methods import METHODS
from capsie_train.recipe import Recipe

DINO_PAPER = Recipe(
    method="capsie",
    model=ModelConfig(
        encoder="vit_small_patch14_dinov2",
        blocks=(8, 12),
        image_size=112,
        map_size=2,
        capsules=16,
        primary_kernel=1,
        projector_width=256,  # the baselines' outputs are as wide as the poses of 16 capsules
        predictor="hypernetwork",
        frame="object",
    ),
    encoder_weights="lvd142m",
    routing_noise=0.3,
    hypernetwork_scale=0.1,
    frozen=("all",),
    int8_encoder=True,
    fixed_views=32,
    objects_per_step=128,
    steps=8000,
    learning_rate=1e-2,
    schedule="plateau",
    warmup=0.03,
    precision="full",
)


def _baseline(method: str, **model: Any) -> Recipe:
    config = replace(DINO_PAPER.model, **model)
    noise = DINO_PAPER.routing_noise if config.has_capsules else 0.0
    objective = METHODS[method].default_objective()
    return replace(DINO_PAPER, method=method, model=config, objective=objective, routing_noise=noise)


ON_FROZEN_DINO = {
    "dino-paper": DINO_PAPER,
    # Among varied meshes the loss is met by identity alone, so this starts from a head that already sees rotations.
    "dino-paper-continued": replace(DINO_PAPER, encoder_weights=None, fixed_views=16, steps=3000, learning_rate=3e-3),
    "dino-paper-32": _baseline("capsie", capsules=32),
    # A frozen encoder cannot sort its features into SIE's halves, so a split would only hide half from each MLP.
    "dino-sie": _baseline("sie", projector="dual"),
    "dino-equimod": _baseline("equimod", projector="dual"),
    "dino-only-equivariance": _baseline("only-equivariance", projector="mlp"),
    "dino-equicaps": _baseline("equicaps", predictor="matrix", pose_size=3),
}
