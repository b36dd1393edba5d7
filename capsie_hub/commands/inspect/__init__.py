"""`capsie inspect`"""

from pathlib import Path

from capsie_hub.errors import CapsIEError
from capsie_hub.store.files import atomic_path
from capsie_hub.store.zoo import DEFAULT_MODEL

MAX_VIEWS = 360
MAX_CAPSULES = 16


def inspect(
    images: list[Path],
    /,
    *,
    out: Path,
    model: str = DEFAULT_MODEL,
    capsules: int = 5,
    crop: bool = False,
    device: str = "cpu",
    overwrite: bool = False,
) -> None:
    """Draw what a model's capsules see in a picture, or in several views of one object.

    Args:
        images: One image; or up to 360 views of an object in their order, as files or a folder.
        out: The picture to write: .png, .jpg or .webp.
        model: A zoo name, a folder or a Hub id. The model must have capsules.
        capsules: How many capsules get a map, up to 16. They are those that the most weight is routed to.
        crop: Find the object in each picture and crop to it. The model must have geometric votes.
        device: Such as cpu, cuda or auto.
        overwrite: Replace that picture if it exists.
    """
    from capsie_hub.commands.bulk import check_picture, named_images, printable
    from capsie_hub.commands.inspect.sheet import draw_sheet
    from capsie_hub.model import CapsIE

    if not 1 <= capsules <= MAX_CAPSULES:
        raise CapsIEError(f"--capsules is {capsules}; choose a number from 1 to {MAX_CAPSULES}.")
    files = [file for path in images for file in named_images(path)]
    out = check_picture(out, "--out", files, overwrite=overwrite)
    if not 1 <= len(files) <= MAX_VIEWS:
        raise CapsIEError(f"{len(files)} images were named. Give one, or up to {MAX_VIEWS} views of one object.")
    loaded = CapsIE.from_pretrained(model, device=device)
    with atomic_path(out, overwrite=overwrite) as partial:  # first, so that an unwritable place fails before the work
        sheet, busiest = draw_sheet(loaded, files, capsules, crop=crop)
        sheet.save(partial, quality=92)
    shares = (f"{capsule} ({share:.0%})" for capsule, share in busiest.items())
    print(f"Capsules with the most routed weight: {', '.join(shares)}")
    print(printable(f"Wrote {out} with {loaded.name}"))
