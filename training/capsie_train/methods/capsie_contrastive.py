"""The fast objective: every ordered pair of many views, with InfoNCE in place of the squared error.

The encoder is the cost and pairs are nearly free. An object's other views are the hard negatives.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from capsie_hub import CapsIE, Encoding
from capsie_hub.layers.predictors import WignerPredictor
from capsie_hub.rotation_search import even_rotations
from capsie_hub.rotations import relative
from capsie_train.methods import losses
from capsie_train.methods.base import Method, Terms
from capsie_train.methods.batches import Batch
from capsie_train.methods.capsie import activation_terms
from capsie_train.methods.memory import Memory
from capsie_train.objectives import AllPairsObjective, ContrastiveObjective, ramp
from capsie_train.recipe import Recipe

NEGATIVE_STEPS = 7  # 1,372 rotations, 26 degrees apart


class AllPairsMethod(Method):
    """The terms that make poses predictable, over every pair of an object's views."""

    objective: AllPairsObjective

    def __init__(self, models: Sequence[CapsIE], recipe: Recipe, classes: int) -> None:
        super().__init__(models, recipe, classes)
        self.negatives = nn.Buffer(WignerPredictor().matrices(even_rotations(NEGATIVE_STEPS)), persistent=False)
        self.memory = self.create_memory(models[0].embedding_size)

    def create_memory(self, width: int) -> Memory | None:
        objects = getattr(self.objective, "embedding_memory", 0) * self.recipe.objects_per_step
        return Memory(objects, self.recipe.views_per_object, width) if objects else None

    def identity_contrast(self, codes: Tensor, temperature: float, batch: Batch, memory: Any = None) -> Tensor:
        """`codes` are (objects, views, D) over the global batch."""
        scenes = self.scenes(batch).to(codes.dtype)
        earlier = None if memory is None else memory(codes, scenes, batch.gather(cast(Tensor, batch.objects)))
        return losses.identity_contrast(codes, scenes, temperature, earlier)

    def scenes(self, batch: Batch) -> Tensor:
        """For each object of the global batch, a number for the scene that it is seen in."""
        if batch.in_studio is None:
            return batch.rotations.new_zeros(batch.total)
        return batch.gather(batch.in_studio.to(batch.rotations.dtype))

    def pose_terms(self, model: CapsIE, poses: Tensor, batch: Batch) -> Terms:
        assert model.predictor is not None
        weights = self.objective
        rotations = batch.gather(batch.rotations)
        objects, views = rotations.shape[:2]
        source, target = losses.ordered_pairs(views, model.device)
        turns = relative(rotations[:, source], rotations[:, target], model.config.frame).flatten(0, 1)
        # index_select, since the backward pass of plain indexing adds in a different order from run to run.
        sources = poses.index_select(1, source).flatten(0, 1)
        matches = (torch.arange(objects, device=model.device).unsqueeze(1) * views + target).flatten()
        predicted = model.predictor(sources, turns)
        every = poses.flatten(0, 1)
        own = (matches // views).unsqueeze(1) == torch.arange(len(every), device=model.device) // views
        log_weights = torch.where(own, 1.0, weights.other_objects).log()
        contrast = losses.info_nce(predicted, every, matches, weights.temperature, log_weights)
        terms = {"equivariance": (weights.equivariance, contrast)}
        if weights.rotation and isinstance(model.predictor, WignerPredictor):
            # A pair and its reverse have the same loss.
            source, target = torch.triu_indices(views, views, 1, device=model.device)
            first, second = (poses.index_select(1, side).flatten(0, 1).flatten(2) for side in (source, target))
            true = model.predictor.matrices(
                relative(rotations[:, source], rotations[:, target], "camera").flatten(0, 1)
            )
            # Against evenly spread negatives alone, guessing that the turn is small earns most of the reward.
            negatives = torch.cat([self.negatives, true])
            value = losses.rotation_contrast(first, second, true, negatives, weights.rotation_temperature)
            terms["rotation"] = (weights.rotation, value)
        return terms


class ContrastiveCapsIE(AllPairsMethod):
    objective: ContrastiveObjective
    loss_settings = ContrastiveObjective(
        invariance=0.3, sharpening=0.1, target_sharpening=0.025, variance=0.0, covariance=0.05
    )

    def terms(self, model: CapsIE, outputs: Encoding, batch: Batch) -> Terms:
        weights = self.objective
        every = outputs.poses.flatten(0, 1)
        return {
            **activation_terms(outputs.activations, weights, batch.progress),
            **self._identity_terms(model, outputs, batch),
            **self.pose_terms(model, outputs.poses, batch),
            "variance": (weights.variance, losses.variance_hinge(every)),
            "covariance": (weights.covariance, losses.covariance_penalty(every)),
        }

    def _identity_terms(self, model: CapsIE, outputs: Encoding, batch: Batch) -> Terms:
        """Uniform activations are a stable point of the paper's two terms. These drive them away from it."""
        weights = self.objective
        deviations = losses.deviations(outputs.activations)
        scenes = self.scenes(batch).to(deviations.dtype)
        sharpening = ramp(weights.sharpening, weights.final_sharpening, batch.progress)
        sharpened = losses.log_sharpened(outputs.activations, sharpening).exp()
        spread = ramp(weights.spread, weights.final_spread, batch.progress)
        terms = {
            "identity": (weights.identity, losses.identity_contrast(deviations, scenes, weights.temperature)),
            "spread": (spread, losses.spread_error(outputs.activations)),
            "balance": (weights.balance, losses.scene_entropy_deficit(sharpened, scenes)),
        }
        if model is self.models[0]:  # all the models have the same embedding, so this term counts for each of them
            value = self.identity_contrast(outputs.embedding, weights.embedding_temperature, batch, self.memory)
            terms["embedding_identity"] = (weights.embedding_identity * len(self.models), value)
        return terms
