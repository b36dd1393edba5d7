"""Where a command once meant another recipe than it does now. A run that began then goes on as it began."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from capsie_hub.layers.encoders.sie_resnet import SIE_RESNET
from capsie_train.methods import METHODS
from capsie_train.recipe import Recipe

TIMM_RESNET = "resnet18"


def with_timm_resnet(recipe: Recipe) -> Recipe:
    """With timm's ResNet-18 in place of the paper's, if the recipe has that."""
    if recipe.model.encoder != SIE_RESNET:
        return recipe
    return replace(recipe, model=replace(recipe.model, encoder=TIMM_RESNET))


def as_begun(readings: Iterable[Recipe], stored: Mapping[str, Any]) -> Recipe | None:
    """The stored recipe, if it is one of these readings of a command, with or without the corrections since."""
    for reading in readings:
        for recipe in (reading, _without_hinge(reading)):
            for candidate in (recipe, with_timm_resnet(recipe)):
                if not candidate.differences(stored):
                    return candidate
    return None


def _without_hinge(recipe: Recipe) -> Recipe:
    hinge = METHODS["only-equivariance"].loss_settings["prediction_variance"]
    if (recipe.method, recipe.objective.prediction_variance) != ("only-equivariance", hinge):
        return recipe
    return replace(recipe, objective=replace(recipe.objective, prediction_variance=0.0))
