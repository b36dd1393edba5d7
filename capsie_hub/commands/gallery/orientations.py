"""Orientations from references, as text, as a table and as a picture."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image
from torch import Tensor
from tqdm import tqdm

from capsie_hub.commands.bulk import cell_text, printable, read_files, write_csv, write_picture
from capsie_hub.commands.gallery import Options
from capsie_hub.commands.gallery.opening import SHEET_QUERIES, names_an_image, open_gallery
from capsie_hub.gallery import Gallery, Key
from capsie_hub.images.axes import draw_axes
from capsie_hub.images.sheet import Cell, contact_sheet
from capsie_hub.matching.running import model_batches
from capsie_hub.matching.uncertainty import RELIABLE_DEGREES
from capsie_hub.rotations import to_matrix
from capsie_hub.viewpoints.angles import to_viewpoints

HEADINGS = ("file", "object", "reference", "qx", "qy", "qz", "qw", "azimuth", "elevation", "roll", "uncertainty")
BATCH = 16
SHEET_ACROSS = 6
SHEET_SIZE = 200


def report_orientations(references: Path, images: Sequence[Path], options: Options, *, turntable: bool) -> None:
    gallery = open_gallery(references, images, options, turntable=turntable, needs_rotations=True)
    assert gallery.rotations is not None
    names, batches = read_files(
        gallery.model, images, skip_unreadable=options.skip_unreadable, crop=bool(gallery.crop), batch_size=BATCH
    )
    rows: list[Sequence[object]] = [HEADINGS]
    cells: list[Cell] = []
    for pixels in batches:
        found = gallery.orient(pixels, crop=False)
        angles = to_viewpoints(found.rotations).double().round(decimals=1) + 0  # + 0 turns -0.0 into 0.0
        for row, (rotation, bound, key, owner, nearest) in enumerate(zip(*found, strict=True)):
            name = names[row - len(pixels)]
            azimuth, elevation, roll = angles[row].tolist()
            numbers = [*(round(value, 6) for value in rotation.tolist()), azimuth % 360, elevation, roll]
            labels = (name, "" if owner is None else owner, key)
            rows.append([*map(cell_text, labels), *numbers, round(float(bound), 1)])
            verdict = f"uncertainty {bound:.0f}" + ("" if bound < RELIABLE_DEGREES else ": unreliable")
            answer = f"azimuth {round(azimuth) % 360}, elevation {round(elevation)}, roll {round(roll)}"
            tqdm.write(printable(f"{name}: {'' if owner is None else f'{owner}, '}{answer}, {verdict}"))
            if options.sheet and len(cells) < 2 * SHEET_QUERIES:
                picture = _with_axes(pixels[row], rotation, reliable=bool(bound < RELIABLE_DEGREES))
                cells.append((picture, f"{printable(name)}\n{answer}\n{verdict}"))
                cells.append(_reference(gallery, key, gallery.rotations[nearest]))
    if options.csv:
        write_csv(options.csv, rows, overwrite=options.overwrite)
    if options.sheet:
        lines = [cells[start : start + SHEET_ACROSS] for start in range(0, len(cells), SHEET_ACROSS)]
        write_picture(options.sheet, contact_sheet(lines, size=SHEET_SIZE), overwrite=options.overwrite)


def _reference(gallery: Gallery, key: Key, rotation: Tensor) -> Cell:
    """It leaves a gap if its file is gone."""
    picture = None
    if names_an_image(key) and Path(str(key)).is_file():
        (batch,) = model_batches(gallery.model, str(key), crop=bool(gallery.crop))
        picture = _with_axes(batch.pixels[0], rotation)
    return picture, f"{printable(str(key))}\nthe nearest reference"


def _with_axes(pixels: Tensor, rotation: Tensor, *, reliable: bool = True) -> Image.Image:
    square = Image.fromarray(pixels.numpy()).resize((SHEET_SIZE, SHEET_SIZE), Image.Resampling.BICUBIC)
    return draw_axes(square, to_matrix(rotation).numpy(), reliable=reliable)
