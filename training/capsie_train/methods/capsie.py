"""The paper's objective, equations 4 to 8."""

from torch import Tensor

from capsie_hub import CapsIE, Encoding
from capsie_train.methods import losses
from capsie_train.methods.base import Terms
from capsie_train.methods.batches import Batch
from capsie_train.methods.pairs import PairMethod, prediction_terms, variance_terms
from capsie_train.objectives import ActivationObjective, CapsIEObjective, ramp


class CapsIEMethod(PairMethod):
    objective: CapsIEObjective
    loss_settings = CapsIEObjective()
    transformations = ("rotation", "hue")
    terms_read_embedding = False

    def terms(self, model: CapsIE, outputs: Encoding, batch: Batch) -> Terms:
        weights = self.objective
        return {
            **activation_terms(outputs.activations, weights, batch.progress),
            **prediction_terms(model, outputs.poses, batch, weights),
            **variance_terms(weights, outputs.poses),
        }


def activation_terms(activations: Tensor, weights: ActivationObjective, progress: float) -> Terms:
    """Equation 6 over every ordered pair of views, from activations of shape (objects, views, C)."""
    log_probabilities = losses.log_sharpened(activations, ramp(weights.sharpening, weights.final_sharpening, progress))
    targets = probabilities = log_probabilities.exp()
    if (start := weights.target_sharpening) is not None:
        temperature = start + ((weights.final_target_sharpening or start) - start) * progress
        targets = losses.log_sharpened(activations.detach(), temperature).exp()
    # The cross entropy is linear in its target, so one against the mean of the other views covers all the pairs.
    others = (targets.sum(1, keepdim=True) - targets) / (activations.shape[1] - 1)
    deficits = [losses.entropy_deficit(view) for view in probabilities.unbind(1)]
    return {
        "invariance": (weights.invariance, losses.cross_entropy(others, log_probabilities)),
        "entropy": (weights.entropy, sum(deficits[1:], deficits[0]) * 2 / len(deficits)),  # summed over a pair
    }
