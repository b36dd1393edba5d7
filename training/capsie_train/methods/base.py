"""What every method shares: one encoder pass, outputs gathered over the ranks, and a weighted sum of terms."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from capsie_hub import CapsIE, CapsIEError, Encoding
from capsie_hub.layers.encoders.backbones import Features
from capsie_hub.layers.precision import at_least_float32, autocast
from capsie_hub.layers.routing import routing_penalty
from capsie_train.methods.batches import Batch
from capsie_train.objectives import Objective
from capsie_train.recipe import Recipe

Terms = dict[str, tuple[float, Tensor]]  # name: (weight, value)

# An evidence bound divides the summed KL by the size of the data: in the paper's setting, 2,048 inputs by 2M images.
ROUTING_PENALTY_WEIGHT = 1e-3


class Method(nn.Module, ABC):
    """Turns a batch into a loss and detached metrics. A subclass gives `terms`, and says what its models must have."""

    loss_settings = Objective()  # the defaults of the settings that it reads from `self.objective`
    projectors: tuple[str, ...] = ("capsule",)
    predictors: tuple[str, ...] = ("hypernetwork", "wigner")
    transformations: tuple[str, ...] = ("rotation",)
    takes_extra_capsules = True
    takes_teacher = False
    reads_embedding = True  # otherwise the encoder's blocks after those that the projector reads are not run
    terms_read_embedding = True  # otherwise the same holds for a model with a `map_size`, whose projector does not

    def __init__(self, models: Sequence[CapsIE], recipe: Recipe, classes: int) -> None:
        super().__init__()
        config = models[0].config
        if config.projector not in self.projectors or config.predictor not in self.predictors:
            raise CapsIEError(
                f"The method {recipe.method!r} cannot train a model with projector {config.projector!r} and "
                f"predictor {config.predictor!r}. Name the recipe that such a model is trained with."
            )
        if config.transformation not in self.transformations:
            raise CapsIEError(f"The method {recipe.method!r} cannot learn from {config.transformation}. Use rotation.")
        if len(models) > 1 and not self.takes_extra_capsules:
            raise CapsIEError(f"The method {recipe.method!r} trains one model. Leave extra_capsules out.")
        if self.takes_teacher != (recipe.teacher is not None):
            raise CapsIEError("The method 'distillation', and no other, learns from a --teacher. Give both or neither.")
        self.models = cast(Sequence[CapsIE], nn.ModuleList(models))  # they all share one encoder
        self.recipe = recipe
        if config.map_size and not self.terms_read_embedding:
            self.reads_embedding = False
        self.objective = self.default_objective().with_values(vars(recipe.objective))
        self.features: Callable[..., Features] = CapsIE.encoder_features  # the loop may compile it

    @classmethod
    def default_objective(cls) -> Objective:
        return cls.loss_settings if isinstance(cls.loss_settings, Objective) else Objective() | cls.loss_settings

    @property
    def grid(self) -> tuple[int, int] | None:
        """The rows and columns of cells in which the method wants the renderer's geometry, if it does."""
        return None

    def train(self, mode: bool = True) -> "Method":
        """A wholly frozen encoder stays in eval mode, so that its features of a view never change."""
        super().train(mode)
        if self.recipe.freezes_encoder:
            self.models[0].encoder.eval()
        return self

    def batch_features(self, batch: Batch) -> Features:
        """Of all the batch's pictures in one row: from the encoder, or as they were cached."""
        first = self.models[0]
        if batch.maps is None or batch.embedding is None:
            features = self.features(first, first.normalize(batch.images.flatten(0, 1)), embed=self.reads_embedding)
        else:
            features = Features(batch.maps.flatten(0, 1).permute(0, 3, 1, 2), batch.embedding.flatten(0, 1))
        return first.with_learned_embedding(features)

    def project(self, model: CapsIE, features: Features, batch: Batch) -> tuple[tuple[Tensor, Tensor], Terms]:
        """The head's outputs, and any terms on what lies inside the head."""
        penalty = routing_penalty(model.projector)
        return model.head(features), {} if penalty is None else {"routing": (ROUTING_PENALTY_WEIGHT, penalty)}

    @abstractmethod
    def terms(self, model: CapsIE, outputs: Encoding, batch: Batch) -> Terms:
        """`outputs` are (objects, views, ...) over the global batch, in fp32. `batch` is this rank's part.

        An MLP projector's invariant output stands in the place of the activations.
        """

    def forward(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        first = self.models[0]
        with autocast(first.device, self.recipe.compute_dtype(first.device)):
            features = self.batch_features(batch)
            projections = [self.project(model, features, batch) for model in self.models]

        def whole(local: Tensor | None) -> Tensor | None:
            return None if local is None else batch.gather(at_least_float32(local).unflatten(0, batch.images.shape[:2]))

        embedding = whole(features.embedding if self.reads_embedding else None)
        terms: Terms = {}
        for model, (projected, inner_terms) in zip(self.models, projections, strict=True):
            suffix = "" if model is first else f"-{model.config.capsules}"
            outputs = Encoding._make([embedding, *map(whole, projected)])
            terms |= {name + suffix: term for name, term in (self.terms(model, outputs, batch) | inner_terms).items()}
        return total_loss(terms, len(self.models))


def total_loss(terms: Terms, models: int = 1) -> tuple[Tensor, dict[str, Tensor]]:
    """The weighted sum for each model, and all the values as detached metrics."""
    loss = torch.stack([weight * value for weight, value in terms.values()]).sum() / models
    return loss, {"loss": loss.detach()} | {name: value.detach() for name, (_, value) in terms.items()}


def share_trunk(models: Sequence[CapsIE]) -> None:
    """Give all the models the first one's encoder and, with geometric votes, all that comes before the routing."""
    first, *others = models
    for model in others:
        model.encoder = first.encoder
        model.embedder = first.embedder
        for name in first.projector.shared_layers:
            setattr(model.projector, name, getattr(first.projector, name))
