"""SimCLR (Chen et al., 2020), and with it AugSelf (Lee et al., 2021) and EquiMod (Devillers and Lefort, 2023)."""

from collections.abc import Sequence

from torch.nn.functional import mse_loss

from capsie_hub import CapsIE, Encoding
from capsie_train.methods import losses
from capsie_train.methods.base import Terms
from capsie_train.methods.baselines.supervised import rotation_head
from capsie_train.methods.batches import Batch
from capsie_train.methods.pairs import PairMethod, predict_second, rotation_change
from capsie_train.objectives import EquivariantSimCLRObjective, SimCLRObjective
from capsie_train.recipe import Recipe


class SimCLR(PairMethod):
    objective: SimCLRObjective
    loss_settings = SimCLRObjective()
    projectors: tuple[str, ...] = ("mlp",)
    predictors: tuple[str, ...] = ("none",)

    def terms(self, model: CapsIE, outputs: Encoding, batch: Batch) -> Terms:
        weights = self.objective
        _, invariant, _ = outputs
        contrast = losses.paired_info_nce(invariant[:, 0], invariant[:, 1], weights.temperature)
        return {"invariance": (weights.invariance, contrast)}


class AugSelf(SimCLR):
    """Also predicts the rotation from the two embeddings."""

    objective: EquivariantSimCLRObjective
    loss_settings = EquivariantSimCLRObjective()

    def __init__(self, models: Sequence[CapsIE], recipe: Recipe, classes: int) -> None:
        super().__init__(models, recipe, classes)
        self.readout = rotation_head(2 * models[0].embedding_size)

    def terms(self, model: CapsIE, outputs: Encoding, batch: Batch) -> Terms:
        predicted = self.readout(outputs.embedding.flatten(1))
        error = mse_loss(predicted, rotation_change(batch, model.config.frame))
        return super().terms(model, outputs, batch) | {"equivariance": (self.objective.equivariance, error)}


class EquiMod(SimCLR):
    """Adds a second InfoNCE, between the prediction and its target."""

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
