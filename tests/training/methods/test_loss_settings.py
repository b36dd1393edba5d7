"""Each method reads all of its loss settings."""

from dataclasses import asdict, replace

import pytest
import torch

from capsie_hub import Encoding
from capsie_train.methods import METHODS, Method, create_method
from capsie_train.methods.batches import Batch
from capsie_train.recipe import Recipe
from capsie_train.recipes import RECIPES
from helpers.tiny import tiny_config


def made_up_step(model):
    torch.manual_seed(0)
    rotations = torch.nn.functional.normalize(torch.randn(4, 2, 4), dim=2)
    images = torch.zeros(4, 2, 32, 32, 3, dtype=torch.uint8)
    batch = Batch(images, rotations, torch.rand(4, 2, 10), torch.arange(4) % 2, 0, 4, 0.6, objects=torch.arange(4))
    batch = batch._replace(geometry=torch.rand(4, 2, 4, 10))
    outputs = model.eval()(torch.zeros(1, 3, 32, 32))
    poses = None if outputs.poses is None else torch.randn(4, 2, *outputs.poses.shape[1:]) / 4
    return Encoding(torch.randn(4, 2, model.embedding_size), torch.randn(4, 2, 3).softmax(2), poses), batch


@pytest.mark.parametrize("name", [name for name in METHODS if name not in ("distillation", "pair-stage")])
@torch.no_grad()
def test_each_setting_changes_the_loss(name):
    recipe = next(recipe for recipe in RECIPES.values() if recipe.method == name)
    config = replace(recipe.model, encoder="test_resnet", image_size=32, capsules=3, projector_width=32, blocks=())
    recipe = replace(
        recipe, model=config, objects_per_step=4, views_per_object=2, extra_capsules=(), frozen=(), int8_encoder=False
    )
    (model,) = create_method(recipe, 2).models
    outputs, batch = made_up_step(model)

    # Every term is on, so that no setting hides behind another's zero.
    all_on = {field: 2 if type(value) is int else 0.5 for field, value in asdict(METHODS[name].loss_settings).items()}

    def loss(**changes):
        torch.manual_seed(0)
        method = METHODS[name]([model], replace(recipe, objective=recipe.objective | all_on | changes), 2)
        steps = [method.terms(model, outputs, batch) for _ in range(3)]  # enough to fill a memory
        inner = method.project(model, model.features(torch.randn(8, 3, 32, 32)), batch)[1]
        return sum(weight * value.item() for weight, value in (steps[-1] | inner).values())

    usual = loss()
    assert [field for field in all_on if loss(**{field: 1}) == usual] == []


def test_a_method_may_list_its_settings_and_takes_the_recipes_values(monkeypatch):
    class Mine(Method):
        loss_settings = {"variance": 1.0, "margin": 2.0}  # noqa: RUF012

        def terms(self, model, outputs, batch):
            return {"mine": (self.objective.variance * self.objective.margin, outputs.embedding.mean() * 0 + 1)}

    monkeypatch.setitem(METHODS, "mine", Mine)
    method = create_method(Recipe(method="mine", model=tiny_config()), 0)
    assert method(made_up_step(method.models[0])[1])[0] == Recipe().objective.variance * 2
