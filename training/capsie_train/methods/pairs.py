"""What the methods that learn from two views of each object share. Everything returned spans the global batch."""

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from capsie_hub import CapsIE, CapsIEError
from capsie_hub.config import Frame
from capsie_hub.rotations import relative
from capsie_train.data.views.view_set import FLOOR_HUE, LIGHT_HUE
from capsie_train.methods import losses
from capsie_train.methods.base import Method, Terms
from capsie_train.methods.batches import Batch
from capsie_train.objectives import PredictionObjective, VarianceObjective


class PairMethod(Method):
    def forward(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        if batch.images.shape[1] != 2:
            raise CapsIEError(f"The method {self.recipe.method!r} learns from pairs. Set views_per_object to 2.")
        return super().forward(batch)


def rotation_change(batch: Batch, frame: Frame) -> Tensor:
    """(objects, 4) xyzw: from the first view to the second."""
    first, second = batch.gather(batch.rotations).unbind(1)
    return relative(first, second, frame)


def hue_change(batch: Batch) -> Tensor:
    """(objects, 2): the second view's floor hue and light hue, minus the first's."""
    if batch.latents.shape[2] <= LIGHT_HUE:
        raise CapsIEError(
            "This recipe learns from the hues of floor and light, which the data does not record. "
            "Train on 3DIEBench, or on meshes with --scene 3diebench."
        )
    hues = [batch.latents[..., column] for column in (FLOOR_HUE, LIGHT_HUE)]  # a list as the index would wait for a GPU
    first, second = batch.gather(torch.stack(hues, dim=2)).unbind(1)
    return second - first


def predict_second(model: CapsIE, first: Tensor, batch: Batch) -> Tensor:
    """The second view's poses, predicted from the first's."""
    if model.hue_predictor is not None:
        return model.hue_predictor(first, hue_change(batch))
    assert model.predictor is not None
    rotations = rotation_change(batch, model.config.frame)
    if model.config.predictor == "mlp":  # its batch norms sum over the ranks, so each must see its own rows alone
        return batch.gather(model.predictor(batch.own(first), batch.own(rotations)))
    return model.predictor(first, rotations)


def variance_terms(weights: VarianceObjective, *parts: Tensor) -> Terms:
    """Variance, as the views' mean, and covariance, as their sum, of (objects, 2, ...) outputs concatenated."""
    first, second = torch.cat([part.flatten(2) for part in parts], dim=2).unbind(1)
    return {
        "variance": (weights.variance, (losses.variance_hinge(first) + losses.variance_hinge(second)) / 2),
        "covariance": (weights.covariance, losses.covariance_penalty(first) + losses.covariance_penalty(second)),
    }


def prediction_terms(model: CapsIE, poses: Tensor, batch: Batch, weights: PredictionObjective) -> Terms:
    first, second = poses.unbind(1)
    predicted = predict_second(model, first, batch)
    return {
        "equivariance": (weights.equivariance, mse_loss(predicted, second)),
        "prediction_variance": (weights.prediction_variance, losses.variance_hinge(predicted)),
    }
