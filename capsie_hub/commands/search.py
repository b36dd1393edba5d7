"""`capsie search`"""

from collections.abc import Sequence
from csv import writer
from pathlib import Path

from PIL import Image

from capsie_hub.commands.bulk import encode_files, printable, read_files
from capsie_hub.errors import CapsIEError
from capsie_hub.gallery import Gallery, Hits, Key
from capsie_hub.images import read_image
from capsie_hub.model import CapsIE
from capsie_hub.rotations import as_quaternions
from capsie_hub.sheet import Cell, contact_sheet
from capsie_hub.store.files import atomic_path, refuse_existing
from capsie_hub.store.storage import CONFIG_NAME

SHEET_QUERIES, SHEET_HITS, SHEET_SIZE = 50, 20, 128


def search(
    gallery: Path,
    queries: list[Path],
    /,
    *,
    k: int = 5,
    rotation: tuple[float, float, float, float] | None = None,
    model: str | None = None,
    device: str = "cpu",
    sheet: Path | None = None,
    csv: Path | None = None,
    save_gallery: Path | None = None,
    skip_unreadable: bool = False,
    overwrite: bool = False,
) -> None:
    """Find each query's object among the gallery's images, or that object turned by a rotation.

    Args:
        gallery: A folder of images, or a saved gallery.
        queries: Image files or folders.
        k: Hits for each query.
        rotation: An xyzw quaternion. In the bundled models, 0 0.259 0 0.966 turns the object's front 30 degrees left.
        model: A zoo name, a folder or a Hub id; capsie-32 if left out. A saved gallery has its own.
        device: Such as cpu, cuda or auto.
        sheet: Draw the first 50 queries and their first 20 hits into this .png or .jpg file.
        csv: Write every hit into this file.
        save_gallery: Save the gallery into this folder, to search it again without indexing.
        skip_unreadable: List damaged and non-image files and go on, instead of stopping.
        overwrite: Replace outputs that exist.
    """
    if k < 1:
        raise CapsIEError(f"--k is {k}; choose at least 1.")
    if sheet and sheet.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise CapsIEError(f"--sheet is {sheet}; its name must end in .png or .jpg.")
    quaternion = None if rotation is None else as_quaternions(rotation, name="--rotation")
    for output in (sheet, csv, save_gallery and save_gallery / CONFIG_NAME):
        if output and not overwrite:
            refuse_existing(output)

    is_saved = any(gallery.glob("gallery*.safetensors"))
    if is_saved and model is not None:
        raise CapsIEError(f"{gallery} is a saved gallery, which holds its own model. Leave out --model.")
    if is_saved:
        index = Gallery.load(gallery, device=device)
    else:
        index = Gallery(CapsIE.from_pretrained(model or "capsie-32", device=device))
    names, encoding = encode_files(index.model, queries, skip_unreadable=skip_unreadable)
    if not is_saved:
        # A gallery to be saved must find its files again from any working folder.
        source = gallery.absolute() if save_gallery else gallery
        for keys, pixels in read_files(index.model, [source], skip_unreadable=skip_unreadable):
            index.add(pixels, keys=keys)
    if save_gallery:
        index.save(save_gallery, overwrite=overwrite)

    hits = index.search(encoding, rotation=quaternion, k=k)
    if csv:
        _write_csv(csv, names, hits)
    if sheet:
        with atomic_path(sheet) as partial:
            _draw(names, hits).save(partial)
    _print(names, hits)


def _print(names: Sequence[str], hits: Hits) -> None:
    for row, name in enumerate(names):
        print(printable(name))
        for rank, key in enumerate(hits.keys[row]):
            orientation = _orientation(hits, row, rank)
            note = f"  (query's orientation, xyzw: {' '.join(orientation)})" if orientation else ""
            print(f"  {hits.scores[row, rank]:.3f}  {printable(str(key))}{note}")


def _write_csv(path: Path, names: Sequence[str], hits: Hits) -> None:
    with atomic_path(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        table = writer(file)
        table.writerow(
            ["query", "rank", "key", "score", *([] if hits.orientations is None else ["qx", "qy", "qz", "qw"])]
        )
        for row, name in enumerate(names):
            for rank, key in enumerate(hits.keys[row]):
                score = f"{hits.scores[row, rank]:.6f}"
                table.writerow([_as_text(name), rank + 1, _as_text(key), score, *_orientation(hits, row, rank)])


def _orientation(hits: Hits, row: int, rank: int) -> list[str]:
    return [] if hits.orientations is None else [f"{value:.4f}" for value in hits.orientations[row, rank].tolist()]


def _as_text(key: Key) -> str:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    text = printable(str(key))
    return f"'{text}" if isinstance(key, str) and text.lstrip().startswith(("=", "+", "-", "@")) else text


def _draw(names: Sequence[str], hits: Hits) -> Image.Image:
    rows = []
    for name, keys, scores in zip(names[:SHEET_QUERIES], hits.keys, hits.scores, strict=False):
        found = [_cell(key, f"\n{score:.3f}") for key, score in zip(keys[:SHEET_HITS], scores, strict=False)]
        rows.append([_cell(name, ""), *found])
    headings = ["query", *(f"hit {rank}" for rank in range(1, len(rows[0])))]
    return contact_sheet(rows, size=SHEET_SIZE, headings=headings)


def _cell(key: Key, note: str) -> Cell:
    """A key that names no readable image leaves a gap above its caption."""
    try:
        picture = read_image(key, min_size=SHEET_SIZE) if isinstance(key, str) and Path(key).is_file() else None
    except (CapsIEError, OSError):
        picture = None
    if picture is not None:
        picture.thumbnail((SHEET_SIZE, SHEET_SIZE))
    return picture, printable(str(key)) + note
