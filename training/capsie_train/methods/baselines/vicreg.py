"""VICReg (Bardes, Ponce and LeCun, 2022)."""

from capsie_hub import CapsIE, Encoding
from capsie_train.methods import losses
from capsie_train.methods.base import Terms
from capsie_train.methods.batches import Batch
from capsie_train.methods.pairs import VARIANCE_SETTINGS, PairMethod, variance_terms


class VICReg(PairMethod):
    loss_settings = {"invariance": 10.0, **VARIANCE_SETTINGS}
    projectors = ("mlp",)
    predictors = ("none",)

    def terms(self, model: CapsIE, outputs: Encoding, batch: Batch) -> Terms:
        weights = self.objective
        _, invariant, _ = outputs
        error = losses.squared_error(invariant[:, 0], invariant[:, 1])
        return {"invariance": (weights.invariance, error)} | variance_terms(weights, invariant)
