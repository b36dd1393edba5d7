"""The objectives. A new one costs a file and an entry in METHODS."""

from dataclasses import replace

import torch
from torch import nn

from capsie_hub import CapsIE, CapsIEError
from capsie_train.methods.base import Method
from capsie_train.methods.baselines.equicaps import EquiCaps
from capsie_train.methods.baselines.equimod import EquiMod
from capsie_train.methods.baselines.sie import SIE, OnlyEquivariance
from capsie_train.methods.baselines.simclr import AugSelf, SimCLR
from capsie_train.methods.baselines.supervised import SupervisedClass, SupervisedColour, SupervisedRotation
from capsie_train.methods.baselines.vicreg import VICReg
from capsie_train.methods.capsie import CapsIEMethod
from capsie_train.methods.capsie_contrastive import ContrastiveCapsIE
from capsie_train.recipe import Recipe

METHODS: dict[str, type[Method]] = {
    "capsie": CapsIEMethod,
    "capsie-contrastive": ContrastiveCapsIE,
    "vicreg": VICReg,
    "simclr": SimCLR,
    "simclr-augself": AugSelf,
    "equimod": EquiMod,
    "only-equivariance": OnlyEquivariance,
    "sie": SIE,
    "equicaps": EquiCaps,
    "supervised-class": SupervisedClass,
    "supervised-rotation": SupervisedRotation,
    "supervised-colour": SupervisedColour,
}


def create_method(recipe: Recipe, classes: int) -> Method:
    """The recipe's method and models, with seeded random weights."""
    if recipe.method not in METHODS:
        raise CapsIEError(f"There is no method {recipe.method!r}. Choose from: {', '.join(METHODS)}.")
    torch.manual_seed(recipe.seed)
    models = [CapsIE(replace(recipe.model, capsules=n)) for n in (recipe.model.capsules, *recipe.extra_capsules)]
    encoder = models[0].encoder
    for model in models:
        model.encoder = encoder
        if recipe.routing_noise:
            nn.init.normal_(model.projector.routing.route_weight, std=recipe.routing_noise)
    parts = dict(encoder.named_children())
    for name in recipe.frozen:
        if name not in parts:
            raise CapsIEError(f"frozen names {name!r}, but the encoder's parts are {', '.join(parts)}.")
        parts[name].requires_grad_(False)
    return METHODS[recipe.method](models, recipe, classes)
