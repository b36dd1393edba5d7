"""SIE (Garrido et al., 2023), its equivariant branch alone, and VICReg (Bardes et al., 2022), which it extends."""

from torch.nn.functional import mse_loss

from capsie_hub import CapsIE, Encoding
from capsie_train.methods.base import Terms
from capsie_train.methods.batches import Batch
from capsie_train.methods.pairs import PairMethod, prediction_terms, variance_terms
from capsie_train.objectives import PredictionObjective, SIEObjective, VICRegObjective


class VICReg(PairMethod):
    objective: VICRegObjective
    loss_settings = VICRegObjective()
    projectors = ("mlp",)
    predictors = ("none",)

    def terms(self, model: CapsIE, outputs: Encoding, batch: Batch) -> Terms:
        weights = self.objective
        _, invariant, _ = outputs
        error = mse_loss(invariant[:, 0], invariant[:, 1])
        return {"invariance": (weights.invariance, error)} | variance_terms(weights, invariant)


class SIE(PairMethod):
    objective: SIEObjective
    loss_settings = SIEObjective(equivariance=4.5)
    projectors = ("split", "dual")
    predictors = ("hypernetwork", "mlp")
    transformations = ("rotation", "hue")
    terms_read_embedding = False

    def terms(self, model: CapsIE, outputs: Encoding, batch: Batch) -> Terms:
        weights = self.objective
        _, invariant, poses = outputs
        return {
            "invariance": (weights.invariance, mse_loss(invariant[:, 0], invariant[:, 1])),
            **prediction_terms(model, poses, batch, weights),
            **variance_terms(weights, invariant, poses),
        }


class OnlyEquivariance(PairMethod):
    objective: PredictionObjective
    loss_settings = PredictionObjective(equivariance=10.0)
    projectors = ("mlp",)
    predictors = ("hypernetwork", "mlp")
    transformations = ("rotation", "hue")
    terms_read_embedding = False

    def terms(self, model: CapsIE, outputs: Encoding, batch: Batch) -> Terms:
        weights = self.objective
        return prediction_terms(model, outputs.poses, batch, weights) | variance_terms(weights, outputs.poses)
