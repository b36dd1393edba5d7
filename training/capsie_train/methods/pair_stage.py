"""Training the pair stage alone. The capsules stay as they are, so stored poses still match."""

from collections.abc import Sequence

from capsie_hub import CapsIE, CapsIEError, Encoding
from capsie_hub.layers.geometric import Parts
from capsie_train.methods.base import Terms
from capsie_train.methods.batches import Batch
from capsie_train.methods.geometric import GeometricMethod
from capsie_train.recipe import Recipe


class PairStageMethod(GeometricMethod):
    def __init__(self, models: Sequence[CapsIE], recipe: Recipe, classes: int) -> None:
        super().__init__(models, recipe, classes)
        if not (recipe.model.pair_layers and recipe.freezes_encoder):
            raise CapsIEError("The method 'pair-stage' needs a model with pair_layers, and --frozen all.")
        self.partners = recipe.views_per_object - 1
        models[0].projector.requires_grad_(False).pairs.requires_grad_(True)

    def train(self, mode: bool = True) -> "PairStageMethod":
        super().train(mode)
        self.models[0].projector.eval().pairs.train(mode)
        return self

    def terms(self, model: CapsIE, outputs: Encoding, batch: Batch) -> Terms:
        return {}

    def part_terms(self, parts: Parts, batch: Batch) -> Terms:
        return {}
