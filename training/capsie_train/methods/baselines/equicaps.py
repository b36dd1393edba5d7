"""EquiCaps (2025): CapsIE's capsules, whose poses are multiplied by the transformation's own matrix."""

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from capsie_hub import CapsIE, CapsIEError, Encoding
from capsie_hub.rotations import to_matrix
from capsie_train.data.views.latents import WORLD_TO_CAMERA
from capsie_train.data.views.view_set import TRANSLATION
from capsie_train.methods.base import Terms
from capsie_train.methods.batches import Batch, to_device
from capsie_train.methods.capsie import activation_terms
from capsie_train.methods.pairs import PairMethod, rotation_change, variance_terms
from capsie_train.objectives import EquiCapsObjective


class EquiCaps(PairMethod):
    objective: EquiCapsObjective
    loss_settings = EquiCapsObjective()
    predictors = ("matrix",)
    terms_read_embedding = False

    def terms(self, model: CapsIE, outputs: Encoding, batch: Batch) -> Terms:
        assert model.predictor is not None
        weights = self.objective
        poses = model.comparable(outputs.poses)
        shifts = translation_change(batch) if model.config.pose_size == 4 else None
        predicted = model.comparable(model.predictor(poses[:, 0], rotation_change(batch, "object"), shifts))
        return {
            **activation_terms(outputs.activations, weights, batch.progress),
            "equivariance": (weights.equivariance, mse_loss(predicted, poses[:, 1])),
            **variance_terms(weights, outputs.activations, poses),
        }


def translation_change(batch: Batch) -> Tensor:
    """(objects, 3): the last column of inverse(M_1) M_2, with M = [[R, t], [0, 1]] as in EquiCaps' default loader."""
    if batch.latents.shape[2] < TRANSLATION.stop:
        raise CapsIEError(
            "EquiCaps with 4x4 poses learns from translations, which the data does not have. Train on 3DIEBench-T or "
            "on what `capsie-train render --translation` writes, or use the recipe equicaps."
        )
    first, second = batch.latents[..., TRANSLATION].unbind(1)
    to_camera = to_device(torch.tensor(WORLD_TO_CAMERA.as_matrix(), dtype=first.dtype), first.device)
    in_camera = (second - first) @ to_camera.T
    return batch.gather((in_camera.unsqueeze(1) @ to_matrix(batch.rotations[:, 0])).squeeze(1))
