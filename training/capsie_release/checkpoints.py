"""The head of a model that is still in training. The checkout keeps it without its backbone; it is not shipped."""

from dataclasses import replace
from pathlib import Path

from capsie_hub import CapsIE
from capsie_hub.store.checkpoint import load_model
from capsie_hub.store.files import refuse_existing
from capsie_hub.store.storage import read_manifest
from capsie_hub.store.zoo import ZOO
from capsie_release.bundle import write_weights

FOLDER = Path(__file__).parents[1] / "checkpoints"
HEAD = replace(ZOO["capsie-dino"], name="dino-224", dtype="float16")


def keep(model: Path, /, *, overwrite: bool = False) -> None:
    """Store the head of a model folder or a finished run of the recipe dino-224 in training/checkpoints."""
    if not overwrite:
        refuse_existing(FOLDER / f"{HEAD.name}.json")
    write_weights(HEAD, CapsIE.from_pretrained(model), FOLDER)


def restore(folder: Path, /) -> None:
    """Join the stored head with its backbone, as a model folder that any command and --init take."""
    manifest = read_manifest(FOLDER, "model", name=f"{HEAD.name}.json")
    model, _ = load_model(CapsIE, replace(manifest, backbone=HEAD.backbone))
    model.save_pretrained(folder)
