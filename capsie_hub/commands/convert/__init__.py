"""`capsie convert`"""

from pathlib import Path

from capsie_hub.store.files import atomic_path, refuse_existing, sha256


def convert(checkpoint: Path, folder: Path, /, *, overwrite: bool = False) -> None:
    """Turn a checkpoint of SIE's or EquiCaps' own training code into a model folder.

    Args:
        checkpoint: The .pth file. Its kind is recognised from its keys.
        folder: Where to write the model.
        overwrite: Replace a converted model that is already there.
    """
    from capsie_hub.commands.convert.checkpoints import convert_checkpoint
    from capsie_hub.store.card import FRONT_MATTER, as_text
    from capsie_hub.store.storage import check_destination

    card = folder.expanduser() / "README.md"
    check_destination(folder, "model", overwrite=overwrite)
    if not overwrite:
        refuse_existing(card)
    elif card.exists() and b"`capsie convert`" not in card.read_bytes():
        raise FileExistsError(f"{card} is not the card of a converted model. Move it away, or choose another folder.")
    model = convert_checkpoint(checkpoint)
    config = model.config
    side = config.pose_size
    kind = "SIE" if config.projector == "split" else f"EquiCaps with {config.capsules} capsules of {side}x{side}"
    text = (
        f"{FRONT_MATTER}\n# {kind}, converted\n\nThe weights of {as_text(checkpoint.name)} "
        f"(SHA-256 `{sha256(checkpoint.expanduser())}`), rearranged by `capsie convert` for `CapsIE.from_pretrained`. "
        "The terms of that file apply to them. Rotations are in the object's frame.\n"
    )
    with atomic_path(card, overwrite=overwrite) as partial:  # the card's lock keeps it and the model together
        partial.write_text(text, encoding="utf-8")
        model.save_pretrained(folder, overwrite=overwrite)
    print(f"Wrote {folder}: {kind}, at {config.image_size} px, with rotations in the object's frame.")
