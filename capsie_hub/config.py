"""What a model is: its architecture, its preprocessing and the frame of its rotations."""

import dataclasses
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from capsie_hub.errors import CapsIEError
from capsie_hub.layers.encoders.positions import is_plain_vit, is_vit
from capsie_hub.layers.encoders.sie_resnet import SIE_RESNET
from capsie_hub.layers.routing import ROUTERS

Frame = Literal["camera", "object"]

# A config may come from a stranger, so every size has a ceiling, far above real use.
SIZE_LIMITS = {
    "image_size": (16, 2048),
    "depth": (0, 1024),
    "embedding_width": (0, 16384),
    "map_size": (0, 2048),
    "capsules": (1, 1024),
    "pose_size": (1, 8),
    "primary_kernel": (1, 7),
    "projector_width": (1, 16384),
    "neck_layers": (0, 24),
    "pair_layers": (0, 24),
    "uncertainty_margin": (0.1, 10),
}
PROJECTOR_PREDICTORS = {
    "capsule": ("hypernetwork", "wigner", "matrix", "mlp", "none"),
    "geometric": ("wigner",),
    "mlp": ("hypernetwork", "mlp", "none"),
    "split": ("hypernetwork", "mlp"),
    "dual": ("hypernetwork", "mlp"),
    "none": ("none",),
}
EARLIER_DEFAULTS: dict[str, Any] = {"full_positions": False, "routed_activations": False}
MAX_PARAMETERS = 1_000_000_000
NECK_HEAD_WIDTH = 32  # of each attention head in the geometric projector


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A model's architecture and input."""

    # A stored config gets these defaults for the fields that it predates. To change one, add to EARLIER_DEFAULTS.

    encoder: str = "resnet18"
    """Any timm network, convolutional or transformer; or sie_resnet18, the one of the paper, SIE and EquiCaps."""
    blocks: tuple[int, ...] = ()
    """The transformer blocks or CNN stages that the capsules read, counted from 1. By default they read the last."""
    depth: int = 0
    """Keep only this many of a vision transformer's first blocks. 0 keeps them all."""
    embedding_width: int = 0
    """Make the embedding this wide, by a learned layer. With 0 it is the encoder's own."""
    image_size: int = 64
    """Side of the square input. Routing has weights for each position, so a trained model has one size."""
    full_positions: bool = True
    """Keep a plain vision transformer's whole grid of position embeddings, and resample it for each picture as DINOv2's
    publisher does. Otherwise timm shrinks the grid to image_size when the weights are fetched."""
    map_size: int = 0
    """Average the encoder's map down to this many cells a side; 0 leaves it as it is. The baselines' MLPs then read
    all of that map, as capsules do, in place of the embedding."""
    resize: Literal["pad", "stretch"] = "pad"
    """Whether a picture that is not square is padded or stretched."""
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    """The mean of each colour channel, from 0 to 1, by which the input is normalised."""
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)
    """The standard deviation of each colour channel, by which the input is normalised."""
    projector: Literal["capsule", "geometric", "mlp", "split", "dual", "none"] = "capsule"
    """Capsules with learned votes, as in the paper, or with geometric votes. The baselines have one MLP on the
    embedding, one on each half of it (split), or two on all of it (dual)."""
    projector_width: int = 1024
    """Width of the baselines' MLPs, and of the geometric projector's transformer layers."""
    neck_layers: int = 2
    """Transformer layers between the encoder and the geometric projector's primary capsules."""
    routed_activations: bool = True
    """Make the geometric projector's activations the weight that routing gives each capsule, as in the paper.
    Otherwise they are a separate linear map of the object's features."""
    pair_layers: int = 0
    """Transformer layers of the stage that corrects the geometric projector's relative rotations. 0 leaves it out."""
    ranks_rotations: bool = False
    """Let the pair stage choose among several candidate rotations. Otherwise it corrects the capsules' best."""
    uncertainty_margin: float = 1.6
    """A factor on the pair stage's uncertainty, which is learned on renders, so that it holds on photographs."""
    capsules: int = 32
    """The number of output capsules."""
    pose_size: int = 4
    """The side of each capsule's square pose matrix."""
    primary_kernel: int = 3
    """The kernel size of the convolutions that make the primary capsules."""
    routing: str = "self"
    """The algorithm that routes the primary capsules to the output capsules: a built-in router or a plug-in's."""
    routing_settings: tuple[str, ...] = ()
    """The router's own settings, such as iterations=2."""
    standardize_poses: bool = False
    """End the poses with a batch norm that has no affine terms."""
    predictor: Literal["hypernetwork", "wigner", "matrix", "mlp", "none"] = "wigner"
    """What turns poses by a rotation. wigner has the action of rotations built in; the paper learns a hypernetwork."""
    transformation: Literal["rotation", "hue"] = "rotation"
    """The change between two views that the predictor is given. A model trained on hue cannot estimate rotations."""
    frame: Frame = "camera"
    """The rotation from view a to view b is R_b inverse(R_a) in the camera frame, inverse(R_a) R_b in the object's."""

    def __post_init__(self) -> None:
        for name, annotation in typing.get_type_hints(type(self)).items():
            _check_type(name, getattr(self, name), annotation)
        for name, (low, high) in SIZE_LIMITS.items():
            if not low <= getattr(self, name) <= high:
                raise CapsIEError(f"{name} is {getattr(self, name)}; choose a value from {low} to {high}.")
        if min(self.std) <= 1e-6:
            raise CapsIEError(f"std is {self.std}; all three values must be above 0.000001.")
        if self.primary_kernel % 2 == 0:
            raise CapsIEError(f"primary_kernel is {self.primary_kernel}; choose an odd size.")
        if self.predictor not in (allowed := PROJECTOR_PREDICTORS[self.projector]):
            raise CapsIEError(
                f"predictor is {self.predictor!r}; with the projector {self.projector!r} choose from {allowed}."
            )
        if self.routing not in ROUTERS:
            raise CapsIEError(f"routing is {self.routing!r}. {ROUTERS.choices()}")
        if (self.routing != "self" or self.routing_settings) and self.projector != "capsule":
            raise CapsIEError(
                f"routing is set, but the projector {self.projector!r} has no capsules with learned "
                "votes. Leave it out."
            )
        if self.blocks != tuple(sorted({block for block in self.blocks if block > 0})):
            raise CapsIEError(f"blocks is {self.blocks}; count from 1, and name each block once, in rising order.")
        if self.depth and not (is_plain_vit(self.encoder) and self.blocks[-1:] == (self.depth,)):
            raise CapsIEError(f"depth needs a plain vision transformer, and blocks that end at {self.depth}. Unset it.")
        if self.blocks and self.projector in ("mlp", "split", "dual") and not self.map_size:
            raise CapsIEError(
                f"blocks is set, but the projector {self.projector!r} reads the embedding. "
                "Leave it out, or set map_size."
            )
        if self.projector == "geometric" and self.map_size:
            raise CapsIEError("map_size is set, but the geometric projector reads every token. Leave it out.")
        if self.projector == "geometric" and self.projector_width % NECK_HEAD_WIDTH:
            raise CapsIEError(f"projector_width is {self.projector_width}; choose a multiple of {NECK_HEAD_WIDTH}.")
        if self.projector != "geometric" and self.pair_layers:
            raise CapsIEError("pair_layers needs the geometric projector. Leave it out.")
        for name in ("ranks_rotations", "uncertainty_margin"):
            if getattr(self, name) != getattr(ModelConfig, name) and not self.pair_layers:
                raise CapsIEError(f"{name} needs a pair stage. Set pair_layers, or leave it out.")
        if self.transformation == "hue" and self.predictor != "hypernetwork":
            raise CapsIEError(f"predictor is {self.predictor!r}; the transformation 'hue' needs 'hypernetwork'.")
        if self.predictor == "matrix" and (self.pose_size not in (3, 4) or self.frame != "object"):
            raise CapsIEError("The matrix predictor needs pose_size 3 or 4 and the object frame; set them.")
        if self.predictor == "wigner" and (self.pose_size, self.frame) != (4, "camera"):
            raise CapsIEError("The wigner predictor needs pose_size 4 and the camera frame; set them, or pick another.")
        # A switch that does not apply is put back to its default, so that configs of the same network are equal.
        if not is_vit(self.encoder):
            object.__setattr__(self, "full_positions", True)
        if self.projector != "geometric":
            object.__setattr__(self, "routed_activations", True)

    @property
    def has_capsules(self) -> bool:
        return self.projector in ("capsule", "geometric")

    @property
    def encoder_size(self) -> int | None:
        """The picture size that the encoder's weights are laid out for. None is the size it was pretrained at."""
        return None if self.full_positions and is_plain_vit(self.encoder) else self.image_size

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "ModelConfig":
        if not isinstance(values, Mapping):
            raise CapsIEError(f"A model config is a table of settings, not {values!r}.")
        if unknown := sorted(set(values) - {field.name for field in dataclasses.fields(cls)}):
            raise CapsIEError(f"Unknown model settings {unknown}. If a newer release wrote them, upgrade capsie.")
        settings: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in values.items()}
        return cls(**EARLIER_DEFAULTS | settings)


def _check_type(name: str, value: object, annotation: Any) -> None:
    options = typing.get_args(annotation)
    if typing.get_origin(annotation) is Literal:
        valid, wanted = value in options, "one of " + ", ".join(map(repr, options))
    elif Ellipsis in options:
        valid = isinstance(value, tuple) and all(type(item) is options[0] for item in value)
        wanted = f"a tuple of {'whole numbers' if options[0] is int else 'strings'}"
    elif typing.get_origin(annotation) is tuple:
        valid = isinstance(value, tuple) and len(value) == len(options)
        valid = valid and all(isinstance(v, int | float) and abs(v) < 1e6 for v in typing.cast(tuple, value))
        wanted = f"a tuple of {len(options)} finite numbers, below a million"
    else:
        valid, wanted = type(value) is annotation, f"of type {annotation.__name__}"
    if not valid:
        raise CapsIEError(f"{name} is {value!r}; it must be {wanted}.")


# The papers' setting on 3DIEBench, with its pixel statistics.
PAPER_MODEL = ModelConfig(
    encoder=SIE_RESNET,
    image_size=256,
    resize="stretch",
    mean=(0.5016, 0.5037, 0.5060),
    std=(0.1030, 0.0999, 0.0969),
    predictor="hypernetwork",
    frame="object",
)
