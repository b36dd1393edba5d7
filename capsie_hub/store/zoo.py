"""What is known about each set of weights. Nothing here imports torch, so that listing them is quick."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Backbone:
    """An encoder on the Hugging Face Hub, in the layout of transformers' DINOv2, pinned to one exact file."""

    repo_id: str
    revision: str
    sha256: str
    size: int  # in bytes
    terms: str
    file: str = "model.safetensors"


DINOV2_SMALL = Backbone(
    repo_id="facebook/dinov2-small",
    revision="ed25f3a31f01632728cabb09d1542f84ab7b0056",
    sha256="ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
    size=88_249_960,
    terms="Apache-2.0",
)
# By timm's architecture and tag. These are taken from their publisher, not from timm's copy.
BACKBONES = {("vit_small_patch14_dinov2", "lvd142m"): DINOV2_SMALL}
