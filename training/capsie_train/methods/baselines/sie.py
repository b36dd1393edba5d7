"""SIE (Garrido, Najman and LeCun, 2023), and its equivariant branch alone."""

from capsie_hub import CapsIE, Encoding
from capsie_train.methods import losses
from capsie_train.methods.base import Terms
from capsie_train.methods.batches import Batch
from capsie_train.methods.pairs import PairMethod, prediction_terms, spread_terms


class SIE(PairMethod):
    projectors, predictors, transformations = ("split",), ("hypernetwork", "mlp"), ("rotation", "hue")

    def terms(self, model: CapsIE, outputs: Encoding, batch: Batch) -> Terms:
        weights, (_, invariant, poses) = self.objective, outputs
        return {
            "invariance": (weights.invariance, losses.squared_error(invariant[:, 0], invariant[:, 1])),
            **prediction_terms(model, poses, batch, weights),
            **spread_terms(weights, invariant, poses),
        }


class OnlyEquivariance(PairMethod):
    projectors, predictors, transformations = ("mlp",), ("hypernetwork", "mlp"), ("rotation", "hue")

    def terms(self, model: CapsIE, outputs: Encoding, batch: Batch) -> Terms:
        weights = self.objective
        return prediction_terms(model, outputs.poses, batch, weights) | spread_terms(weights, outputs.poses)
