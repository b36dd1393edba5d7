"""The supervised baselines (table 7): a probe's head and loss, trained end to end.

The head reads the embedding or, if the model has them, the output capsules. It is no part of the exported model.
"""

import math
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

from capsie_hub import CapsIE, CapsIEError, Encoding
from capsie_hub.layers.routing import SelfRouting
from capsie_train.methods import losses
from capsie_train.methods.base import Method, Terms
from capsie_train.methods.batches import Batch
from capsie_train.methods.pairs import PairMethod, hue_change, rotation_change
from capsie_train.recipe import Recipe

HIDDEN = 1024


def rotation_head(inputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 4)
    )


class Supervised(Method):
    projectors = ("none", "capsule")
    predictors = ("none",)
    takes_extra_capsules = False


class SupervisedClass(Supervised):
    def __init__(self, models: Sequence[CapsIE], recipe: Recipe, classes: int) -> None:
        super().__init__(models, recipe, classes)
        if classes < 2:
            raise CapsIEError(f"Classifying needs two classes or more, and the data has {classes}. Use labelled data.")
        config = models[0].config
        self.readout = (
            SelfRouting(config.capsules, classes, config.pose_size**2)
            if config.projector == "capsule"
            else nn.Linear(models[0].embedding_size, classes)
        )

    def terms(self, model: CapsIE, outputs: Encoding, batch: Batch) -> Terms:
        if isinstance(self.readout, SelfRouting):
            probabilities, _ = self.readout(outputs.activations.flatten(0, 1), outputs.poses.flatten(0, 1).flatten(2))
            logits = losses.log_sharpened(probabilities, 1.0)
        else:
            logits = self.readout(outputs.embedding.flatten(0, 1))
        labels = batch.gather(batch.labels).repeat_interleave(batch.images.shape[1])
        total = functional.cross_entropy(logits, labels, ignore_index=-1, reduction="sum")
        return {"class": (1.0, total / (labels >= 0).sum().clamp_min(1))}


class SupervisedRotation(Supervised, PairMethod):
    def __init__(self, models: Sequence[CapsIE], recipe: Recipe, classes: int) -> None:
        super().__init__(models, recipe, classes)
        self.readout = rotation_head(_pair_width(models[0]))

    def terms(self, model: CapsIE, outputs: Encoding, batch: Batch) -> Terms:
        target = rotation_change(batch, model.config.frame)
        return {"rotation": (1.0, functional.mse_loss(self.readout(_pair_features(outputs)), target))}


class SupervisedColour(Supervised, PairMethod):
    def __init__(self, models: Sequence[CapsIE], recipe: Recipe, classes: int) -> None:
        super().__init__(models, recipe, classes)
        self.readout = nn.Linear(_pair_width(models[0]), 2)

    def terms(self, model: CapsIE, outputs: Encoding, batch: Batch) -> Terms:
        return {"colour": (1.0, functional.mse_loss(self.readout(_pair_features(outputs)), hue_change(batch)))}


def _pair_width(model: CapsIE) -> int:
    return 2 * (math.prod(model.projector.pose_shape) if model.config.projector == "capsule" else model.embedding_size)


def _pair_features(outputs: Encoding) -> Tensor:
    return (outputs.embedding if outputs.poses is None else outputs.poses).flatten(1)
