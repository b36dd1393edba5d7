"""SIE (Garrido, Najman and LeCun, 2023), and its equivariant branch alone."""

from capsie_hub import CapsIE, Encoding
from capsie_train.methods import losses
from capsie_train.methods.base import Terms
from capsie_train.methods.batches import Batch
from capsie_train.methods.pairs import VARIANCE_SETTINGS, PairMethod, prediction_terms, variance_terms


class SIE(PairMethod):
    loss_settings = {"invariance": 10.0, "equivariance": 4.5, "prediction_variance": 5.0, **VARIANCE_SETTINGS}
    projectors = ("split", "dual")
    predictors = ("hypernetwork", "mlp")
    transformations = ("rotation", "hue")
    terms_read_embedding = False

    def terms(self, model: CapsIE, outputs: Encoding, batch: Batch) -> Terms:
        weights = self.objective
        _, invariant, poses = outputs
        return {
            "invariance": (weights.invariance, losses.squared_error(invariant[:, 0], invariant[:, 1])),
            **prediction_terms(model, poses, batch, weights),
            **variance_terms(weights, invariant, poses),
        }


class OnlyEquivariance(PairMethod):
    loss_settings = {"equivariance": 10.0, "prediction_variance": 5.0, **VARIANCE_SETTINGS}
    projectors = ("mlp",)
    predictors = ("hypernetwork", "mlp")
    transformations = ("rotation", "hue")
    terms_read_embedding = False

    def terms(self, model: CapsIE, outputs: Encoding, batch: Batch) -> Terms:
        weights = self.objective
        return prediction_terms(model, outputs.poses, batch, weights) | variance_terms(weights, outputs.poses)
