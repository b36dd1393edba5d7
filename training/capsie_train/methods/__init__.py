"""The objectives. A new one is an entry in METHODS, or a plug-in."""

from dataclasses import replace

import torch
from torch import nn

from capsie_hub import CapsIE, CapsIEError
from capsie_hub.layers.predictors import Hypernetwork
from capsie_hub.plugins import Registry
from capsie_train.methods.base import Method, share_trunk
from capsie_train.methods.baselines.equicaps import EquiCaps
from capsie_train.methods.baselines.sie import SIE, OnlyEquivariance, VICReg
from capsie_train.methods.baselines.simclr import AugSelf, EquiMod, SimCLR
from capsie_train.methods.baselines.supervised import SupervisedClass, SupervisedColour, SupervisedRotation
from capsie_train.methods.capsie import CapsIEMethod
from capsie_train.methods.capsie_contrastive import ContrastiveCapsIE
from capsie_train.methods.distillation import Distillation
from capsie_train.methods.geometric import GeometricMethod
from capsie_train.methods.pair_stage import PairStageMethod
from capsie_train.recipe import ALL_PARTS, Recipe

BUILT_IN: dict[str, type[Method]] = {
    "capsie": CapsIEMethod,
    "capsie-contrastive": ContrastiveCapsIE,
    "geometric": GeometricMethod,
    "pair-stage": PairStageMethod,
    "distillation": Distillation,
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
METHODS = Registry("method", lambda entry: isinstance(entry, type) and issubclass(entry, Method), BUILT_IN)


def create_method(recipe: Recipe, classes: int) -> Method:
    """The recipe's method and models, with seeded random weights."""
    method = METHODS[recipe.method]
    torch.manual_seed(recipe.seed)
    models = [CapsIE(replace(recipe.model, capsules=n)) for n in (recipe.model.capsules, *recipe.extra_capsules)]
    share_trunk(models)
    for model in models:
        if recipe.routing_noise:
            nn.init.normal_(model.projector.routing.route_weight, std=recipe.routing_noise)
        for hypernetwork in (part for part in model.children() if isinstance(part, Hypernetwork)):
            hypernetwork.weight.data.mul_(recipe.hypernetwork_scale)
    for name in recipe.frozen:
        _freeze(models[0].encoder, name)
    return method(models, recipe, classes)


def _freeze(encoder: nn.Module, part: str) -> None:
    """A part is a layer or a parameter by its dotted name, such as layer1, blocks.0 or pos_embed."""
    parameters = dict(encoder.named_parameters())
    if part != ALL_PARTS and part not in parameters and part not in dict(encoder.named_modules()):
        known = ", ".join(dict.fromkeys(name.split(".")[0] for name in parameters))
        raise CapsIEError(f"frozen names {part!r}, but the encoder's parts are {known}. Name those, or {ALL_PARTS}.")
    for name, parameter in parameters.items():
        if part == ALL_PARTS or f"{name}.".startswith(f"{part}."):
            parameter.requires_grad_(False)
