"""`capsie convert`"""

from pathlib import Path

from capsie_hub.convert import convert_checkpoint
from capsie_hub.store.card import FRONT_MATTER, as_text
from capsie_hub.store.files import refuse_existing, sha256, write_text
from capsie_hub.store.storage import CONFIG_NAME


def convert(checkpoint: Path, folder: Path, /, *, overwrite: bool = False) -> None:
    """Turn a checkpoint of SIE's or EquiCaps' own training code into a model folder.

    Args:
        checkpoint: The .pth file. Its kind is recognised from its keys.
        folder: Where to write the model.
        overwrite: Replace a model that is already there.
    """
    card = folder.expanduser() / "README.md"
    if not overwrite:
        refuse_existing(card.with_name(CONFIG_NAME))
        refuse_existing(card)
    model = convert_checkpoint(checkpoint)
    model.save_pretrained(folder, overwrite=overwrite)
    config = model.config
    side = config.pose_size
    kind = "SIE" if config.projector == "split" else f"EquiCaps with {config.capsules} capsules of {side}x{side}"
    write_text(
        card,
        f"{FRONT_MATTER}\n# {kind}, converted\n\nThe weights of {as_text(checkpoint.name)} "
        f"(SHA-256 `{sha256(checkpoint.expanduser())}`), rearranged by `capsie convert` for `CapsIE.from_pretrained`. "
        "The terms of that file apply to them. Rotations are in the object's frame.\n",
    )
    print(f"Wrote {folder}: {kind}, at {config.image_size} px, with rotations in the object's frame.")
