"""VICReg (Bardes, Ponce and LeCun, 2022)."""

from capsie_hub import CapsIE, Encoding
from capsie_train.methods import losses
from capsie_train.methods.base import Terms
from capsie_train.methods.batches import Batch
from capsie_train.methods.pairs import PairMethod, spread_terms


class VICReg(PairMethod):
    projectors, predictors = ("mlp",), ("none",)

    def terms(self, model: CapsIE, outputs: Encoding, batch: Batch) -> Terms:
        weights, (_, invariant, _) = self.objective, outputs
        error = losses.squared_error(invariant[:, 0], invariant[:, 1])
        return {"invariance": (weights.invariance, error)} | spread_terms(weights, invariant)
