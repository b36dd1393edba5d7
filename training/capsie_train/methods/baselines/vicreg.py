"""VICReg (Bardes, Ponce and LeCun, 2022)."""

from capsie_hub import CapsIE, Encoding
from capsie_train.methods import losses
from capsie_train.methods.base import Terms
from capsie_train.methods.batches import Batch
from capsie_train.methods.pairs import PairMethod, variance_terms
from capsie_train.objectives import VICRegObjective


class VICReg(PairMethod):
    objective: VICRegObjective
    loss_settings = VICRegObjective()
    projectors = ("mlp",)
    predictors = ("none",)

    def terms(self, model: CapsIE, outputs: Encoding, batch: Batch) -> Terms:
        weights = self.objective
        _, invariant, _ = outputs
        error = losses.squared_error(invariant[:, 0], invariant[:, 1])
        return {"invariance": (weights.invariance, error)} | variance_terms(weights, invariant)
