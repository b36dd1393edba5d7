"""How much data and training an evaluation uses."""

from dataclasses import dataclass

import numpy as np

from capsie_train.data.views.combine import subset
from capsie_train.data.views.view_set import ViewSet


@dataclass(frozen=True, kw_only=True)
class Preset:
    """The defaults are the paper's. An epoch draws one view, or one pair of views, of each object. None is no cap."""

    train_objects: int | None = None
    train_views: int | None = None
    val_objects: int | None = None
    classification_epochs: int = 300
    rotation_epochs: int = 300
    colour_epochs: int = 50
    mlp_width: int = 1024
    learning_rate: float = 1e-3
    capsule_learning_rate: float = 1e-3


PRESETS = {
    "quick": Preset(
        train_objects=1000,
        train_views=12,
        val_objects=200,
        classification_epochs=50,
        rotation_epochs=100,
        mlp_width=256,
        capsule_learning_rate=3e-2,
    ),
    "paper": Preset(),
}


def choose(views: ViewSet, objects: int | None, views_each: int | None = None) -> ViewSet:
    """The same random objects on every call, in their stored order. A smaller choice is part of a larger one."""
    return subset(views, np.sort(np.random.default_rng(0).permutation(len(views))[:objects]), views_each)
