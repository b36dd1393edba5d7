"""A router, a loss with its own setting, and a recipe. After `pip install examples/plugin`, every command has them."""

from dataclasses import replace

from torch import Tensor, nn

from capsie_hub import CapsIE, Encoding
from capsie_hub.layers.routing import Router
from capsie_train.methods.base import Terms
from capsie_train.methods.batches import Batch
from capsie_train.methods.capsie_contrastive import ContrastiveCapsIE
from capsie_train.recipes import RECIPES


class SharedRouting(Router):
    """Self-routing in which each input casts one vote, and all inputs share the weights that route it."""

    def __init__(self, inputs: int, outputs: int, pose_values: int = 16, *, temperature: float = 1.0) -> None:
        super().__init__(inputs, outputs, pose_values)
        self.temperature = temperature  # --model.routing-settings temperature=0.5
        self.votes = nn.Conv1d(inputs, inputs * pose_values, pose_values, groups=inputs)  # a matrix for each input
        self.choice = nn.Linear(pose_values, outputs)

    def route(self, activations: Tensor, poses: Tensor) -> tuple[Tensor, Tensor]:
        votes = self.votes(poses).view_as(poses)  # (N, inputs, pose values)
        shares = (self.choice(votes) / self.temperature).softmax(2) * activations.unsqueeze(2)  # (N, inputs, outputs)
        support = shares.sum(1)
        return support / support.sum(1, keepdim=True), shares.mT @ votes / (support.unsqueeze(2) + 1e-6)


class RigidCapsIE(ContrastiveCapsIE):
    """A rotation keeps a pose's length, so this adds the variance of that length over an object's views."""

    loss_settings = ContrastiveCapsIE.loss_settings | {"rigidity": 0.1}  # --objective.rigidity 0.3

    def terms(self, model: CapsIE, outputs: Encoding, batch: Batch) -> Terms:
        lengths = outputs.poses.flatten(3).norm(dim=3)  # (objects, views, capsules)
        return super().terms(model, outputs, batch) | {"rigidity": (self.objective.rigidity, lengths.var(1).mean())}


QUICK = RECIPES["quick"]
QUICK_RIGID = replace(
    QUICK, method="rigid", objective=RigidCapsIE.default_objective(), model=replace(QUICK.model, routing="shared")
)
