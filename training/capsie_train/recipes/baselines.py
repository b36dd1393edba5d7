"""The paper's setting, and its baselines and ablations in that setting."""

from dataclasses import replace
from typing import Any

from capsie_hub.config import PAPER_MODEL
from capsie_train.methods import METHODS
from capsie_train.recipe import Recipe

_TABLE_7: dict[str, dict[str, Any]] = {
    "class": {"objects_per_step": 64, "views_per_object": 1, "epochs": 300},
    "rotation": {"objects_per_step": 256, "epochs": 300},
    "colour": {"objects_per_step": 256, "epochs": 50},
}


def _recipe(method: str, **model: Any) -> Recipe:
    return Recipe(method=method, objective=METHODS[method].default_objective(), model=replace(PAPER_MODEL, **model))


def _supervised(task: str, **model: Any) -> Recipe:
    return replace(_recipe(f"supervised-{task}", predictor="none", **model), **_TABLE_7[task])


def _ablation(recipe: Recipe, **model: Any) -> Recipe:
    return replace(recipe, model=replace(recipe.model, **model), epochs=500, objects_per_step=512)


def _tiny(recipe: Recipe, steps: int, **model: Any) -> Recipe:
    """The same objective, optimiser and predictor, on a task that one CPU core can learn.

    The poses keep more values than there are training objects: where identity can fill them, rotation is learned less.
    """
    config = replace(recipe.model, encoder="test_resnet", image_size=16, **model)
    task: dict[str, Any] = {"classes": ("hammer",), "rotation_range": 30.0}
    return replace(recipe, model=config, objects_per_step=32, steps=steps, precision="full", **task)


PAPER = _recipe("capsie")
_WIDE_MLP: dict[str, Any] = {"projector": "mlp", "projector_width": 2048, "predictor": "none"}
_VICREG = _recipe("vicreg", **_WIDE_MLP)
_SIMCLR = _recipe("simclr", **_WIDE_MLP)
_SIE = _recipe("sie", projector="split")

BASELINES: dict[str, Recipe] = {
    "vicreg": _VICREG,
    "vicreg-same-rotation": replace(_VICREG, same_rotation=True),
    "simclr": _SIMCLR,
    "simclr-same-rotation": replace(_SIMCLR, same_rotation=True),
    "simclr-augself": _recipe("simclr-augself", **_WIDE_MLP),
    "equimod": _recipe("equimod", projector="dual", predictor="mlp"),
    "equimod-hypernetwork": _recipe("equimod", projector="dual"),
    "only-equivariance": _recipe("only-equivariance", projector="mlp"),
    "sie": _SIE,
    "equicaps": _recipe("equicaps", predictor="matrix", pose_size=3),
    "equicaps-4x4": _recipe("equicaps", predictor="matrix"),
    **{f"supervised-{task}": _supervised(task, projector="none") for task in _TABLE_7},
    **{f"sr-caps-{count}-{task}": _supervised(task, capsules=count) for count in (16, 32, 64) for task in _TABLE_7},
    **{
        f"ablation-{recipe.method}-{change}": _ablation(recipe, transformation=change)
        for recipe in (PAPER, _SIE)
        for change in ("rotation", "hue")
    },
    "paper-tiny": _tiny(PAPER, 3000, capsules=2, primary_kernel=1),
    "sie-tiny": _tiny(_SIE, 2500, projector_width=96),
}
