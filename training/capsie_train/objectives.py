"""The loss settings of each method. A field is a flag, such as --objective.variance."""

import operator
from collections.abc import Mapping
from dataclasses import asdict, dataclass, make_dataclass, replace
from functools import cache
from typing import Any, TypeVar

from capsie_hub.errors import CapsIEError

Kind = TypeVar("Kind", bound="Objective")


@dataclass(frozen=True, kw_only=True)
class Objective:
    """Weights and temperatures of the method's loss terms."""

    def with_values(self: Kind, values: Mapping[str, Any]) -> Kind:
        """With those of the values that are settings of this objective."""
        return replace(self, **{name: values[name] for name in vars(self) if name in values})

    def __or__(self: Kind, settings: Mapping[str, Any]) -> Kind:
        """With these values. A new name becomes a field of a subclass, which is how a plug-in adds a setting."""
        added = {name: value for name, value in settings.items() if name not in vars(self)}
        for name, value in added.items():
            if not isinstance(value, int | float | str | None):
                raise CapsIEError(f"The loss setting {name} is {value!r}. Make it a number, a bool, a string or None.")
        kind: Any = type(self)
        fields: Any = tuple((name, float | None if value is None else type(value)) for name, value in added.items())
        return (_subclass(kind, fields) if added else kind)(**asdict(self) | dict(settings))


@cache
def _subclass(base: Any, fields: tuple[tuple[str, Any], ...]) -> Any:
    def reduce(self: Objective) -> tuple[Any, ...]:
        """Loader processes cannot import the class, so they make it again."""
        inherited = {name: getattr(self, name) for name in base.__dataclass_fields__}
        return operator.or_, (base(**inherited), asdict(self))

    return make_dataclass(
        base.__name__, fields, bases=(base,), namespace={"__reduce__": reduce}, frozen=True, kw_only=True
    )


@dataclass(frozen=True, kw_only=True)
class VarianceObjective(Objective):
    variance: float = 10.0
    """Weight of the hinge loss that keeps each output's standard deviation at 1 or more."""
    covariance: float = 1.0
    """Weight of the penalty on covariances between different outputs."""


@dataclass(frozen=True, kw_only=True)
class PredictionObjective(VarianceObjective):
    equivariance: float = 5.0
    """Weight of the squared error between the predicted and the actual poses of another view."""
    prediction_variance: float = 5.0
    """Weight of the variance's hinge loss on the predicted poses."""


@dataclass(frozen=True, kw_only=True)
class ActivationObjective(Objective):
    invariance: float = 0.1
    """Weight of the cross entropy between the activations of an object's views."""
    entropy: float = 1.0
    """Weight of log C minus the entropy of the mean activations, which keeps every capsule in use."""
    sharpening: float = 1.0
    """Temperature that sharpens the activations in the losses. 1 leaves them as they are."""
    final_sharpening: float | None = None
    """The sharpening temperature moves linearly to this value over the third quarter of the run."""
    target_sharpening: float | None = None
    """Temperature that sharpens the other view's activations, which then get no gradient."""
    final_target_sharpening: float | None = None
    """The target's temperature moves linearly to this value over the run."""


@dataclass(frozen=True, kw_only=True)
class CapsIEObjective(ActivationObjective, PredictionObjective):
    """The paper's loss weights."""


@dataclass(frozen=True, kw_only=True)
class EquiCapsObjective(ActivationObjective, VarianceObjective):
    equivariance: float = 5.0
    """Weight of the squared error between the transformed and the actual poses of another view, at unit norm."""


@dataclass(frozen=True, kw_only=True)
class VICRegObjective(VarianceObjective):
    invariance: float = 10.0
    """Weight of the squared error between the invariant outputs of an object's views."""


@dataclass(frozen=True, kw_only=True)
class SIEObjective(VICRegObjective, PredictionObjective):
    """SIE's loss weights."""


@dataclass(frozen=True, kw_only=True)
class SimCLRObjective(Objective):
    invariance: float = 1.0
    """Weight of the InfoNCE loss between the invariant outputs of an object's views."""
    temperature: float = 0.1
    """Temperature of the InfoNCE losses."""


@dataclass(frozen=True, kw_only=True)
class EquivariantSimCLRObjective(SimCLRObjective):
    equivariance: float = 1.0
    """Weight of the loss on the predicted output of another view (EquiMod) or on the predicted rotation (AugSelf)."""


@dataclass(frozen=True, kw_only=True)
class AllPairsObjective(Objective):
    equivariance: float = 2.0
    """Weight of the InfoNCE loss between the predicted and the actual poses of another view."""
    other_objects: float = 1.0
    """Weight of other objects' images as negatives for the predicted poses. The object's own views have weight 1."""
    identity: float = 0.5
    """Weight of the InfoNCE loss between the activations of an object's views."""
    temperature: float = 0.1
    """Temperature of the InfoNCE losses on poses and on activations."""
    rotation: float = 0.0
    """Weight of the InfoNCE loss that picks the true rotation between two views. It needs the wigner predictor."""
    rotation_temperature: float = 0.05
    """Temperature of the InfoNCE loss on rotations."""


@dataclass(frozen=True, kw_only=True)
class EmbeddingObjective(Objective):
    embedding_identity: float = 0.0
    """Weight of the InfoNCE loss between the embeddings of an object's views."""
    embedding_temperature: float = 0.05
    """Temperature of the InfoNCE loss on embeddings."""
    embedding_memory: int = 0
    """The InfoNCE loss on embeddings also takes negatives from this many earlier steps."""


@dataclass(frozen=True, kw_only=True)
class ContrastiveObjective(AllPairsObjective, ActivationObjective, VarianceObjective, EmbeddingObjective):
    spread: float = 0.0
    """Weight of the loss that holds every image's activations at the same distance from uniform."""
    final_spread: float | None = None
    """The weight of the spread loss moves linearly to this value over the third quarter of the run."""
    balance: float = 0.0
    """Weight of an entropy loss over all the views of one scene, which suits batches of few objects."""


@dataclass(frozen=True, kw_only=True)
class GeometricObjective(AllPairsObjective):
    mask: float = 3.0
    """Weight of the cross entropy between the predicted and the rendered mask."""
    position: float = 8.0
    """Weight of the distance between each part's predicted and true position."""
    normal: float = 2.0
    """Weight of the distance between each part's predicted and true surface normal."""
    correspondence: float = 2.0
    """Weight of InfoNCE between the descriptors of parts that show one surface point in two views."""
    correspondence_temperature: float = 0.07
    """Temperature of the InfoNCE loss on descriptors."""


@dataclass(frozen=True, kw_only=True)
class DistillationObjective(GeometricObjective, EmbeddingObjective):
    identity_temperature: float = 0.2
    """Temperature of the InfoNCE loss on activations, which takes negatives from earlier steps as embeddings do."""
    teacher_geometry: float = 0.5
    """The teacher's masks, positions and normals count this much, as a multiple of the weights of the renderer's."""
    teacher_descriptors: float = 4.0
    """Weight of the cosine distance between each part's descriptor and the teacher's."""
    teacher_embedding: float = 2.0
    """Weight of the cosine distance between a linear map of the embedding and the teacher's."""


def ramp(start: float, final: float | None, progress: float) -> float:
    """A setting once this fraction of the run lies behind. It moves to any final value over the third quarter."""
    return start if final is None else start + min(1.0, max(0.0, 4 * progress - 2)) * (final - start)
