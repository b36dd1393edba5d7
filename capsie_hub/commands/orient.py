"""`capsie orient`"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tyro.conf import DisallowNone

if TYPE_CHECKING:
    from capsie_hub.gallery import Gallery
    from capsie_hub.images.sheet import Cell

HEADINGS = ("file", "object", "reference", "qx", "qy", "qz", "qw", "azimuth", "elevation", "roll", "uncertainty")
BATCH = 16
SHEET_PICTURES = 60
SHEET_PAIRS_ACROSS = 3
SHEET_SIZE = 200


def orient(
    references: Path,
    images: list[Path],
    /,
    *,
    turntable: bool = False,
    model: str | None = None,
    csv: Path | None = None,
    sheet: Path | None = None,
    save_gallery: Path | None = None,
    reindex: bool = False,
    crop: DisallowNone[bool | None] = None,
    device: str = "cpu",
    skip_unreadable: bool = False,
    overwrite: bool = False,
) -> None:
    """Estimate how an object is turned in new pictures, from reference pictures of it.

    Args:
        references: A folder with a views.csv or a transforms.json, a folder of renders, or a saved gallery.
        images: The new image files or folders.
        turntable: The references are one full turn in even steps, in the order of their names, and need no angles.
        model: A zoo name, a folder or a Hub id; capsie-dino-224 if left out. A saved gallery has its own.
        csv: Write the quaternions (object to camera), the angles in degrees and the uncertainty into this file.
        sheet: Draw the first 60 pictures with their axes, each beside its nearest reference, into this image file.
        save_gallery: Save the references into this folder, to use them again without reading them.
        reindex: Read a saved gallery's pictures again.
        crop: Crop each picture to its object. By default where the model can, or as a saved gallery was built.
        device: Such as cpu, cuda or auto.
        skip_unreadable: Report and skip files that are damaged or are not images, instead of stopping.
        overwrite: Replace outputs that exist.
    """
    from tqdm import tqdm

    from capsie_hub.commands.bulk import cell_text, printable, read_files, write_csv
    from capsie_hub.commands.galleries import Indexing, check_outputs, open_gallery
    from capsie_hub.matching.uncertainty import RELIABLE_DEGREES
    from capsie_hub.viewpoints.angles import to_viewpoints

    check_outputs(references, images, csv, sheet, save_gallery, overwrite=overwrite)
    indexing = Indexing(model, crop, skip_unreadable, turntable, needs_rotations=True)
    gallery = open_gallery(references, indexing, device, reindex=reindex, save=save_gallery, overwrite=overwrite)
    crop = bool(gallery.crop) if crop is None else crop
    rows: list[list[object]] = [[*HEADINGS]]
    shown: list[tuple[Cell, int]] = []
    for names, pixels in read_files(
        gallery.model, images, skip_unreadable=skip_unreadable, crop=crop, batch_size=BATCH
    ):
        found = gallery.orient(pixels, crop=False)
        angles = to_viewpoints(found.rotations).double().round(decimals=1) + 0  # + 0 turns -0.0 into 0.0
        for row, name in enumerate(names):
            azimuth, elevation, roll = angles[row].tolist()
            bound = float(found.uncertainty[row])
            owner = found.objects[row]
            numbers = [*(round(value, 6) for value in found.rotations[row].tolist()), azimuth % 360, elevation, roll]
            labels = (name, "" if owner is None else owner, found.keys[row])
            rows.append([*map(cell_text, labels), *numbers, round(bound, 1)])
            verdict = f"uncertainty {bound:.0f}" + ("" if bound < RELIABLE_DEGREES else ": unreliable")
            answer = f"azimuth {round(azimuth) % 360}, elevation {round(elevation)}, roll {round(roll)}"
            tqdm.write(printable(f"{name}: {'' if owner is None else f'{owner}, '}{answer}, {verdict}"))
            if sheet and len(shown) < SHEET_PICTURES:
                caption = f"{printable(name)}\n{answer}\n{verdict}"
                picture = _with_axes(pixels[row].numpy(), found.rotations[row], reliable=bound < RELIABLE_DEGREES)
                shown.append(((picture, caption), int(found.indices[row])))
    if csv:
        write_csv(csv, rows, overwrite=overwrite)
    if sheet:
        _write_sheet(sheet, gallery, shown, overwrite=overwrite)


def _with_axes(pixels: Any, rotation: Any, *, reliable: bool = True) -> Any:
    from PIL import Image

    from capsie_hub.images.axes import draw_axes
    from capsie_hub.rotations import to_matrix

    square = Image.fromarray(pixels).resize((SHEET_SIZE, SHEET_SIZE), Image.Resampling.BICUBIC)
    return draw_axes(square, to_matrix(rotation).numpy(), reliable=reliable)


def _write_sheet(path: Path, gallery: "Gallery", shown: Sequence[tuple["Cell", int]], *, overwrite: bool) -> None:
    """`shown` holds each picture's cell and its nearest reference, which leaves a gap if its file is gone."""
    from capsie_hub.commands.bulk import printable
    from capsie_hub.commands.galleries import names_an_image
    from capsie_hub.images.sheet import contact_sheet
    from capsie_hub.matching.running import model_batches
    from capsie_hub.store.files import atomic_path

    assert gallery.rotations is not None
    references: dict[int, Cell] = {}
    for index in {index for _, index in shown}:
        key = gallery.keys[index]
        picture = None
        if names_an_image(key) and Path(str(key)).is_file():
            (batch,) = model_batches(gallery.model, str(key), crop=bool(gallery.crop))
            picture = _with_axes(batch.pixels[0].numpy(), gallery.rotations[index])
        references[index] = (picture, f"{printable(str(key))}\nthe nearest reference")
    cells = [cell for own, index in shown for cell in (own, references[index])]
    across = 2 * SHEET_PAIRS_ACROSS
    rows = [cells[start : start + across] for start in range(0, len(cells), across)]
    with atomic_path(path, overwrite=overwrite) as partial:
        contact_sheet(rows, size=SHEET_SIZE).save(partial, quality=92)
