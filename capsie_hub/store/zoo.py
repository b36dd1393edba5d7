"""What is known about each set of weights. Nothing here imports torch, so that listing them is quick."""

from dataclasses import dataclass, replace
from pathlib import Path

WEIGHTS_FOLDER = Path(__file__).parents[1] / "weights"
DEFAULT_MODEL = "capsie-dino-224"  # of the commands


@dataclass(frozen=True, kw_only=True)
class Backbone:
    """An encoder on the Hugging Face Hub, in the layout of transformers' DINOv2, pinned to one exact file."""

    repo_id: str
    revision: str
    sha256: str
    size: int  # in bytes
    file: str = "model.safetensors"


@dataclass(frozen=True, kw_only=True)
class Weights:
    """One set of weights, for good. In WEIGHTS_FOLDER, NAME.json is its config and NAME.safetensors its own tensors."""

    name: str  # with its tag, as in capsie-32.v1
    purpose: str
    # Files that load before its own, each overriding the last. One of the same tag holds what the models of its run
    # have in common. One of an earlier tag is reused as it is, and the own file then holds only what changed.
    bases: tuple[str, ...] = ()
    backbone: Backbone | None = None  # an encoder that is downloaded
    dtype: str  # of the large weight matrices in the package's files
    recipe: str  # records with the same recipe are the models of one run, in its order

    @property
    def plain_name(self) -> str:
        return self.name.partition(".")[0]

    @property
    def tag(self) -> str:
        return self.name.partition(".")[2]

    @property
    def files(self) -> list[str]:
        """The safetensors files that ship in the package, in the order of loading."""
        return [f"{stem}.safetensors" for stem in (*self.bases, self.name)]


DINOV2_SMALL = Backbone(
    repo_id="facebook/dinov2-small",
    revision="ed25f3a31f01632728cabb09d1542f84ab7b0056",
    sha256="ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
    size=88_249_960,
)
# By timm's architecture and tag. These are taken from their publisher, not from timm's copy.
BACKBONES = {("vit_small_patch14_dinov2", "lvd142m"): DINOV2_SMALL}

_CAPSIE_32_V1 = Weights(
    name="capsie-32.v1",
    purpose="The paper's projector on a ResNet-18. The fastest, but only for plain pictures of one object.",
    bases=("capsie-shared.v1",),
    dtype="int8",
    recipe="zoo-long",
)
_CAPSIE_32_V2 = Weights(
    name="capsie-32.v2",
    purpose="Views, rotations and masks in photographs, with no download.",
    bases=("capsie-shared.v2",),
    dtype="int8",
    recipe="distil-dino",
)
_CAPSIE_DINO_V1 = Weights(
    name="capsie-dino.v1",
    purpose="Photographs, at any roll and in clutter: views, rotations, masks and a mesh's pose.",
    backbone=DINOV2_SMALL,
    dtype="float32",
    recipe="dino",
)
_CAPSIE_DINO_224_V1 = replace(
    _CAPSIE_DINO_V1,
    name="capsie-dino-224.v1",
    purpose="The most accurate views and rotations in photographs. Slower than capsie-dino.",
    dtype="float16",
    recipe="dino-224",
)
_CAPSIE_DINO_224_V2 = replace(
    _CAPSIE_DINO_224_V1, name="capsie-dino-224.v2", bases=("capsie-dino-224.v1",), recipe="dino-224-ranking"
)
_CAPSIE_DINO_PAPER_V1 = replace(
    _CAPSIE_DINO_V1,
    name="capsie-dino-paper.v1",
    purpose="A baseline for research: the paper's layers and loss, in the object frame. Not for photographs.",
    recipe="dino-paper-continued",
)
# A newer tag goes below the older ones of its name.
ZOO = {
    weights.name: weights
    for weights in (
        replace(_CAPSIE_32_V1, name="capsie-16.v1", purpose="As capsie-32.v1, with the smallest outputs."),
        _CAPSIE_32_V1,
        replace(_CAPSIE_32_V1, name="capsie-64.v1", purpose="As capsie-32.v1, with twice the capsules."),
        replace(_CAPSIE_32_V2, name="capsie-16.v2", purpose="As capsie-32.v2, with the smallest outputs."),
        _CAPSIE_32_V2,
        replace(_CAPSIE_32_V2, name="capsie-64.v2", purpose="As capsie-32.v2, with twice the capsules."),
        _CAPSIE_DINO_V1,
        replace(_CAPSIE_DINO_224_V1, purpose="The capsules of capsie-dino-224.v2, but often too sure of a large turn."),
        _CAPSIE_DINO_224_V2,
        _CAPSIE_DINO_PAPER_V1,
    )
}


def list_models(*, tags: bool = False) -> list[str]:
    """The zoo's plain names, or with `tags` every name with each of its tags. `capsie list` says what each is for."""
    return list(ZOO if tags else _newest_names())


def resolve_name(name: str) -> str:
    """A plain zoo name with its newest tag. Any other name, such as a folder's, stays as it is."""
    return _newest_names().get(name, name)


def stored_name(name: str) -> str:
    """What a name that was read from a file means: a plain zoo name was written before there were tags."""
    return f"{name}.v1" if f"{name}.v1" in ZOO else name


def _newest_names() -> dict[str, str]:
    return {weights.plain_name: weights.name for weights in ZOO.values()}
