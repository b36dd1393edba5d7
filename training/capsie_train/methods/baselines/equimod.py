"""EquiMod (Devillers and Lefort, 2023): SimCLR, and a second InfoNCE between prediction and target."""

from capsie_hub import CapsIE, Encoding
from capsie_train.methods import losses
from capsie_train.methods.base import Terms
from capsie_train.methods.baselines.simclr import SimCLR
from capsie_train.methods.batches import Batch
from capsie_train.methods.pairs import predict_second
from capsie_train.objectives import EquivariantSimCLRObjective


class EquiMod(SimCLR):
    objective: EquivariantSimCLRObjective
    loss_settings = EquivariantSimCLRObjective()
    projectors = ("dual",)
    predictors = ("mlp", "hypernetwork")
    terms_read_embedding = False

    def terms(self, model: CapsIE, outputs: Encoding, batch: Batch) -> Terms:
        weights = self.objective
        first, second = outputs.poses.unbind(1)
        contrast = losses.paired_info_nce(predict_second(model, first, batch), second, weights.temperature)
        return super().terms(model, outputs, batch) | {"equivariance": (weights.equivariance, contrast)}
