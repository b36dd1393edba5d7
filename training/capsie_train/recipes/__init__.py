"""The named recipes."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from capsie_hub import CapsIEError
from capsie_hub.config import PAPER_MODEL, ModelConfig
from capsie_hub.plugins import Registry
from capsie_train.methods import METHODS
from capsie_train.methods.capsie_contrastive import ContrastiveCapsIE
from capsie_train.methods.distillation import Distillation
from capsie_train.methods.geometric import GeometricMethod
from capsie_train.recipe import Recipe
from capsie_train.recipes.baselines import BASELINES, PAPER
from capsie_train.recipes.frozen import ON_FROZEN_DINO

FAST = Recipe(
    method="capsie-contrastive",
    model=ModelConfig(capsules=16, standardize_poses=True),
    objective=ContrastiveCapsIE.loss_settings,
    encoder_weights="a1_in1k",
    objects_per_step=32,
    views_per_object=8,
    steps=500,
    learning_rate=2e-3,
    schedule="cosine",
    warmup=0.04,
)

ZOO_OBJECTIVE = replace(
    ContrastiveCapsIE.loss_settings,
    invariance=0.0,
    entropy=0.0,
    identity=1.5,
    spread=1.0,
    balance=1.0,
    embedding_identity=0.5,
    rotation=2.0,
    other_objects=0.2,
    sharpening=0.05,
)

ZOO = replace(
    FAST,
    model=replace(FAST.model, primary_kernel=1),
    objective=ZOO_OBJECTIVE,
    extra_capsules=(32, 64),
    frozen=("conv1", "bn1", "layer1"),
    scene="mixed",
    mirror=True,
    objects_per_step=24,
    views_per_object=8,
    steps=2800,
    warmup=1 / 28,
    encoder_rate=2.0,
    schedule="plateau",
)

ZOO_LONG = replace(
    ZOO,
    objective=replace(
        ZOO_OBJECTIVE,
        identity=3.0,
        spread=0.3,
        embedding_identity=4.0,
        embedding_memory=8,
        final_spread=1.0,
        final_sharpening=0.025,
    ),
    follows="zoo",
    routing_noise=0.3,
    objects_per_step=32,
    views_per_object=6,
    steps=2800,
    warmup=60 / 2800,
    encoder_rate=1.5,
    seed=1,
)

DINO = Recipe(
    method="geometric",
    model=ModelConfig(
        encoder="vit_small_patch14_dinov2",
        blocks=(3, 6, 9),
        image_size=112,
        projector="geometric",
        projector_width=192,
        neck_layers=2,
        full_positions=False,  # as capsie-dino.v1 was trained
        routed_activations=False,
        capsules=128,
    ),
    objective=GeometricMethod.loss_settings,
    encoder_weights="lvd142m",
    frozen=("all",),
    int8_encoder=True,
    scene="cluttered",
    objects_per_step=16,
    views_per_object=6,
    renders_per_object=8,
    epochs=16,
    optimizer="muon",
    learning_rate=2.5e-3,
    weight_decay=0.05,
    schedule="plateau",
    warmup=0.025,
    precision="fast",
)

DINO_224 = replace(
    DINO,
    model=replace(
        DINO.model,
        blocks=(3, 6, 9, 12),
        image_size=224,
        full_positions=True,
        neck_layers=3,
        routed_activations=True,
        pair_layers=3,
    ),
    objective=replace(GeometricMethod.loss_settings, identity=0.3),
    grows_from="capsie-dino.v1",
    int8_encoder=False,
    scene="handheld",
    objects_per_step=12,
    renders_per_object=None,
    pool=3072,
    steps=4000,
    learning_rate=2e-3,
    warmup=0.01,
)

DISTIL = Recipe(
    method="distillation",
    model=ModelConfig(
        blocks=(3, 4, 5),
        image_size=128,
        projector="geometric",
        projector_width=256,
        neck_layers=4,
        pair_layers=3,
        ranks_rotations=True,
        capsules=16,
    ),
    objective=Distillation.loss_settings,
    extra_capsules=(32, 64),
    encoder_weights="a1_in1k",
    teacher="capsie-dino-224.v1",
    frozen=("conv1", "bn1", "layer1"),
    scene="handheld-mixed",
    mirror=True,
    objects_per_step=8,
    views_per_object=4,
    pool=1024,
    steps=30_000,
    optimizer="muon",
    learning_rate=2e-3,
    encoder_rate=1.25,
    weight_decay=0.05,
    schedule="plateau",
    warmup=0.003,
)

BUILT_IN = {
    "quick": replace(
        FAST,
        model=replace(FAST.model, encoder="resnet10t", image_size=48, primary_kernel=1),
        encoder_weights=None,
        objects_per_step=8,
        steps=800,
    ),
    "fast": FAST,
    "finetune": replace(
        FAST, objective=ZOO_OBJECTIVE, encoder_weights=None, objects_per_step=12, steps=300, learning_rate=5e-4
    ),
    "zoo": ZOO,
    "zoo-long": ZOO_LONG,
    "dino": DINO,
    "dino-224": DINO_224,
    "dino-224-ranking": replace(
        DINO_224,
        method="pair-stage",
        model=replace(DINO_224.model, ranks_rotations=True, uncertainty_margin=0.65),
        grows_from="capsie-dino-224.v1",
        scene="handheld-round",
        objects_per_step=6,
        views_per_object=5,
        pool=384,
        pool_uses=5,
        steps=1500,
        learning_rate=1e-3,
    ),
    "distil": DISTIL,
    "distil-dino": replace(
        DISTIL,
        model=replace(
            DINO_224.model,
            blocks=(3, 6, 9),
            depth=9,
            embedding_width=512,
            image_size=140,
            ranks_rotations=True,
            capsules=16,
        ),
        objective=replace(Distillation.loss_settings, equivariance=2.0, rotation=2.0, teacher_descriptors=2.0),
        encoder_weights="lvd142m",
        grows_from="capsie-dino-224.v1",
        frozen=("all",),
        taught_views=0,
        objects_per_step=12,
        views_per_object=6,
        pool_uses=2,  # with seven, the head learned the cached views by heart, and got worse on new ones
        steps=3000,
        learning_rate=1e-3,
        encoder_rate=1.0,
        warmup=0.02,
    ),
    "finetune-dino": replace(
        DINO, encoder_weights=None, steps=300, learning_rate=1e-3, renders_per_object=None, int8_encoder=False
    ),
    **{f"paper-{count}": replace(PAPER, model=replace(PAPER_MODEL, capsules=count)) for count in (16, 32, 64)},
    **BASELINES,
    **ON_FROZEN_DINO,
}
RECIPES = Registry("recipe", lambda entry: isinstance(entry, Recipe), BUILT_IN)


def stored_recipe(settings: Mapping[str, Any]) -> Recipe:
    """From `Recipe.to_dict` of any release. Earlier ones stored the loss settings of all methods."""
    if unknown := sorted(settings.keys() - {field.name for field in fields(Recipe)}):
        raise CapsIEError(f"Unknown recipe settings {unknown}. If a newer release wrote them, upgrade capsie.")
    values: dict[str, Any] = {name: tuple(one) if isinstance(one, list) else one for name, one in settings.items()}
    values["model"] = ModelConfig.from_dict(settings["model"])
    losses = {"identity": 0.0} | settings["objective"]  # the first runs predate that term
    values["objective"] = METHODS[settings["method"]].default_objective().with_values(losses)
    return Recipe(**values)
