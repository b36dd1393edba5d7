"""What is known about each set of weights. Nothing here imports torch, so that listing them is quick."""

from dataclasses import dataclass, replace
from pathlib import Path

WEIGHTS_FOLDER = Path(__file__).parents[1] / "weights"


@dataclass(frozen=True, kw_only=True)
class Backbone:
    """An encoder on the Hugging Face Hub, in the layout of transformers' DINOv2, pinned to one exact file."""

    repo_id: str
    revision: str
    sha256: str
    size: int  # in bytes
    terms: str
    file: str = "model.safetensors"


@dataclass(frozen=True, kw_only=True)
class Weights:
    """One set of weights. In WEIGHTS_FOLDER, NAME.json is its config and NAME.safetensors its head."""

    name: str
    purpose: str
    encoder: str | Backbone  # a file in WEIGHTS_FOLDER, or a download
    dtype: str  # of the weight matrices in the package's files
    terms: str
    # The rest is for training/release.py and the tests.
    recipe: str  # records with the same recipe are the models of one run, in its order
    data: tuple[str, ...]  # what the card calls each --data of that run; the first is Sweet Home 3D's catalogue
    card: str  # its Markdown fragment, in training/capsie_release/templates
    scores: str  # in model_cards
    golden: str  # its expected outputs, in tests/fixtures

    @property
    def backbone(self) -> Backbone | None:
        return self.encoder if isinstance(self.encoder, Backbone) else None

    @property
    def files(self) -> list[str]:
        """The safetensors files that ship in the package."""
        return [file for file in (self.encoder, f"{self.name}.safetensors") if isinstance(file, str)]


DINOV2_SMALL = Backbone(
    repo_id="facebook/dinov2-small",
    revision="ed25f3a31f01632728cabb09d1542f84ab7b0056",
    sha256="ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
    size=88_249_960,
    terms="Apache-2.0",
)
# By timm's architecture and tag. These are taken from their publisher, not from timm's copy.
BACKBONES = {("vit_small_patch14_dinov2", "lvd142m"): DINOV2_SMALL}

_CAPSIE_32 = Weights(
    name="capsie-32",
    purpose="Views and rotations of one object that fills a plain picture. Small and fast.",
    encoder="encoder.safetensors",
    dtype="int8",
    terms="The starting weights are timm's (Apache-2.0), trained with labels on ImageNet-1k, which has terms of its own.",  # noqa: E501
    recipe="zoo-long",
    data=("furniture", "builtin", "base-meshes", "kaykit"),
    card="resnet18.md",
    scores="results.json",
    golden="zoo-golden.npz",
)
_CAPSIE_DINO = Weights(
    name="capsie-dino",
    purpose="Photographs, at any roll and in clutter: views, rotations, masks and a mesh's pose.",
    encoder=DINOV2_SMALL,
    dtype="float32",
    terms="The backbone is Meta's DINOv2-S (Apache-2.0). It is downloaded from its publisher, and is not changed.",
    recipe="dino",
    data=("furniture", "base-meshes", "kaykit", "kenney", "quaternius", "builtin-shapes"),
    card="dinov2.md",
    scores="results-dino.json",
    golden="dino-golden.npz",
)
_CAPSIE_DINO_224 = replace(
    _CAPSIE_DINO,
    name="capsie-dino-224",
    purpose="The most accurate views and rotations in photographs. Slower than capsie-dino.",
    dtype="float16",
    recipe="dino-224",
    data=("furniture", "base-meshes", "kaykit", "quaternius", "quaternius", "builtin-shapes"),
    card="dinov2-224.md",
    scores="results-dino-224.json",
    golden="dino-224-golden.npz",
)
_CAPSIE_DINO_PAPER = replace(
    _CAPSIE_DINO,
    name="capsie-dino-paper",
    purpose="A baseline for research: the paper's layers and loss, in the object frame. Not for photographs.",
    recipe="dino-paper-continued",
    data=("furniture", "base-meshes", "kaykit", "kenney", "quaternius", *["builtin"] * 4),
    card="dinov2-paper.md",
    scores="results-dino-paper.json",
    golden="dino-paper-golden.npz",
)
ZOO = {
    weights.name: weights
    for weights in (
        replace(_CAPSIE_32, name="capsie-16", purpose="As capsie-32, with the smallest outputs."),
        _CAPSIE_32,
        replace(_CAPSIE_32, name="capsie-64", purpose="As capsie-32, with twice the capsules."),
        _CAPSIE_DINO,
        _CAPSIE_DINO_224,
        _CAPSIE_DINO_PAPER,
    )
}


def list_models() -> list[str]:
    """The names of the zoo's models. `capsie list` says what each is for, and whether it downloads anything."""
    return list(ZOO)
