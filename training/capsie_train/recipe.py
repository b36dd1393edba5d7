"""Everything that decides what a run learns. A run resumes with the recipe that it began with."""

import dataclasses
import json
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from capsie_hub.config import ModelConfig
from capsie_hub.errors import CapsIEError
from capsie_hub.layers.precision import compute_dtype
from capsie_hub.store.zoo import resolve_name
from capsie_train.data.views.view_set import Scene
from capsie_train.objectives import CapsIEObjective, Objective

PLATEAU_FALL = 0.3
ALL_PARTS = "all"
MODEL_NAMES = ("grows_from", "teacher")  # the settings that name a model, and are stored with its tag


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What a run learns, and how."""

    # Saved runs rely on these defaults for fields they predate, so a default never changes.

    method: str = "capsie"
    """The training objective. Choosing another than the recipe's also resets the loss weights to that method's."""
    model: ModelConfig = field(default_factory=ModelConfig)
    objective: Objective = field(default_factory=CapsIEObjective)
    extra_capsules: tuple[int, ...] = ()
    """Also train models with these numbers of capsules, on the same encoder."""
    encoder_weights: str | None = None
    """Start the encoder from these timm weights, such as a1_in1k. None starts it at random."""
    follows: str | None = None
    """Train the recipe of this name first, in a subfolder of the run, and start from its encoder."""
    grows_from: str | None = None
    """Start the geometric head from this model's, which may have another image size, other blocks or fewer layers."""
    teacher: str | None = None
    """Distil this model (zoo name, folder or Hub id), which needs geometric votes. Views are drawn at its size."""
    taught_views: int = 1
    """How many of each object's views the teacher labels. With 0, it labels only the photographs."""
    routing_noise: float = 0.0
    """Standard deviation of self-routing's initial routing weights. At 0 all activations start uniform."""
    hypernetwork_scale: float = 1.0
    """Multiplies a hypernetwork's initial weights. They are large, and a short run spends its steps unlearning them."""
    frozen: tuple[str, ...] = ()
    """Parts of the encoder that keep their starting weights, such as conv1 layer1 or pos_embed blocks.0.
    With `all`, the encoder's features are computed once and cached on disk."""
    int8_encoder: bool = False
    """On x86 CPUs, compute a wholly frozen transformer's features in 8-bit integers, which is faster."""
    classes: tuple[str, ...] = ()
    """Train and score on these classes of the data only."""
    scene: Scene = "3diebench"
    """The scene in which meshes are rendered. Stored images are used as they are. mixed is half 3diebench and half
    random. cluttered and handheld draw some samples in the 3diebench scene, and handheld-mixed draws more of them.
    handheld-round has more views from opposite sides."""
    rotation_range: float = 90.0
    """The largest Euler angle of a rendered view, in degrees. Under 90 needs meshes in the 3diebench scene."""
    objects_per_step: int = 1024
    """The batch size in objects, summed over all ranks."""
    views_per_object: int = 2
    """The number of views of each object in a batch."""
    fixed_views: int | None = None
    """Train on only this many views of each object. A mesh's are the same with every seed, and any two make a pair."""
    renders_per_object: int | None = None
    """Draw each mesh's views only this many times, and then repeat them. By default every step draws new ones."""
    pool: int | None = None
    """Draw the steps' objects from a pool of this many renders, in which fresh ones keep replacing the oldest."""
    pool_uses: int = 4
    """The mean number of steps that use each render of the pool."""
    same_rotation: bool = False
    """Give all of an object's views the same rotation, and vary the rest. This needs meshes."""
    mirror: bool = False
    """Flip all the views of half of the objects from left to right. This needs the camera frame."""
    epochs: int = 2000
    """The number of passes over the objects. Giving this flag replaces the recipe's number of steps."""
    steps: int | None = None
    """The number of training steps. If it is set, the number of epochs is not used."""
    optimizer: Literal["adam", "muon"] = "adam"
    """muon orthogonalises the updates of the head's weight matrices, and leaves the other weights to Adam."""
    learning_rate: float = 1e-3
    """The peak learning rate."""
    encoder_rate: float = 1.0
    """The encoder learns at this multiple of the learning rate."""
    weight_decay: float = 1e-6
    """The optimiser's weight decay."""
    schedule: Literal["constant", "cosine", "plateau"] = "constant"
    """The learning rate schedule. plateau is warm-up, stable, decay: it falls linearly over the last 30%."""
    warmup: float = 0.0
    """The fraction of the run over which the learning rate rises from zero."""
    precision: Literal["full", "fast"] = "fast"
    """fast uses bf16 or fp16 where the hardware has it. Routing and losses stay in fp32, as does a CPU under 32 px."""
    seed: int = 0
    """The random seed of the initial weights and of the batches."""

    def __post_init__(self) -> None:
        for name in MODEL_NAMES:
            object.__setattr__(self, name, resolve_name(getattr(self, name)))
        views = 1 if self.method == "supervised-class" else 2
        least: dict[str, float] = {"objects_per_step": 2, "views_per_object": views, "epochs": 1, "steps": 1}
        least |= {"pool": self.objects_per_step, "pool_uses": 1}
        least |= {"renders_per_object": 1, "fixed_views": self.views_per_object}
        own = [name for name in vars(self.objective) if not hasattr(type(self.objective), name)]
        least |= {f"objective.{name}": -math.inf for name in own}  # what a plug-in adds may be negative
        for name, value in _leaves(self.to_dict() | {"model": {}}):
            if isinstance(value, int | float) and not least.get(name, 0) <= value < math.inf:
                raise CapsIEError(f"{name} is {value}; it must be at least {least.get(name, 0)}.")
            if value == 0 and name.endswith(("temperature", "sharpening")):
                raise CapsIEError(f"{name} is 0; a temperature must be above 0.")
        if self.extra_capsules and not self.model.has_capsules:
            raise CapsIEError(f"extra_capsules is set, but the projector is {self.model.projector!r}. Leave it out.")
        if self.routing_noise and (self.model.projector, self.model.routing) != ("capsule", "self"):
            raise CapsIEError("routing_noise is set, but the model has no self-routing. Set it to 0.")
        if self.mirror and self.model.frame != "camera":
            raise CapsIEError("mirror is set, but a mirrored object has no frame of its own. Use the camera frame.")
        if self.int8_encoder and not self.freezes_encoder:
            raise CapsIEError("int8_encoder is set, but the encoder trains. Pass --frozen all, or --no-int8-encoder.")
        if self.teacher is not None and not self.pool:
            raise CapsIEError("A teacher labels a pool of pictures. Set pool.")
        if self.taught_views > self.views_per_object:
            raise CapsIEError(f"taught_views is {self.taught_views}, which is more than views_per_object. Lower it.")
        if self.pool and self.renders_per_object:
            raise CapsIEError("pool and renders_per_object are two ways to repeat views. Set one of them to None.")
        if self.fixed_views and (self.pool or self.renders_per_object or self.same_rotation):
            raise CapsIEError(
                "With fixed_views nothing is drawn afresh. Unset pool, renders_per_object, same_rotation."
            )
        if self.seed >= 2**63:
            raise CapsIEError(f"seed is {self.seed}; choose one below 2**63.")
        if len(set(self.extra_capsules)) < len(self.extra_capsules):
            raise CapsIEError(f"extra_capsules is {self.extra_capsules}; name each number once.")

    @property
    def freezes_encoder(self) -> bool:
        return ALL_PARTS in self.frozen

    def compute_dtype(self, device: torch.device) -> torch.dtype:
        # With AMX, oneDNN leaves part of a strided convolution's bf16 weight gradient unwritten if its input is 1 x 1.
        has_such_input = device.type == "cpu" and self.model.image_size < 32 and not self.freezes_encoder
        lacks_loss_scaling = device.type == "mps" and torch.__version__ < "2.8"  # which training in fp16 needs
        return compute_dtype(device, "full" if has_such_input or lacks_loss_scaling else self.precision)

    def total_steps(self, objects: int) -> int:
        return self.steps or math.ceil(self.epochs * objects / self.objects_per_step)

    def rate_at(self, step: int, total: int) -> float:
        warmed = min(1.0, (step + 1) / max(1.0, self.warmup * total))
        decays = {
            "constant": 1.0,
            "cosine": (1 + math.cos(math.pi * step / total)) / 2,
            "plateau": min(1.0, (1 - step / total) / PLATEAU_FALL),
        }
        return self.learning_rate * warmed * decays[self.schedule]

    def to_dict(self) -> dict[str, Any]:
        return json.loads(json.dumps(dataclasses.asdict(self)))

    def setting_names(self) -> list[str]:
        """Such as steps and model.capsules."""
        return [name for name, _ in _leaves(self.to_dict())]

    def differences(self, stored: Mapping[str, Any], among: Collection[str] | None = None) -> list[str]:
        """How this recipe's settings, or those of them that are named, differ from a stored recipe's."""
        stored = Recipe().to_dict() | dict(stored) | {"model": ModelConfig.from_dict(stored["model"]).to_dict()}
        before = dict(_leaves(json.loads(json.dumps(stored))))
        return [
            f"{name} was {before.get(name)!r} and is now {value!r}"
            for name, value in _leaves(self.to_dict())
            if value != before.get(name) and (among is None or name in among)
        ]


def _leaves(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
