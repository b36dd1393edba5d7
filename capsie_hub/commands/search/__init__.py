"""`capsie search`"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from capsie_hub.errors import CapsIEError
from capsie_hub.store.files import refuse_existing

DEFAULT_HITS = 5


def search(
    gallery: Path,
    queries: list[Path],
    /,
    *,
    k: int | None = None,
    by: Literal["object", "pose"] | None = None,
    rotation: tuple[float, float, float, float] | None = None,
    axis_angle: tuple[float, float, float, float] | None = None,
    per_folder: bool = False,
    model: str | None = None,
    device: str = "cpu",
    sheet: Path | None = None,
    csv: Path | None = None,
    save_gallery: Path | None = None,
    reindex: bool = False,
    crop: bool = False,
    skip_unreadable: bool = False,
    overwrite: bool = False,
) -> None:
    """Find each query's object or its pose among the gallery's images, or that object turned by a rotation.

    Args:
        gallery: A folder of images, or a saved gallery.
        queries: Image files or folders.
        k: The number of hits for each query. By default 5, or with --per-folder one for every folder.
        by: Look for the same object at any angle, which is the default, or for views at the same angle as the query.
        rotation: Look for the query's pose after this turn, given as a quaternion x y z w.
        axis_angle: The same turn as an axis x y z and degrees. In the camera frame, 0 1 0 30 turns the object's front
            30 degrees to the left.
        per_folder: Give only the best hit of each folder, such as one picture of each product.
        model: A zoo name, a folder or a Hub id; capsie-32 if left out. A saved gallery has its own.
        device: Such as cpu, cuda or auto.
        sheet: Draw the first 50 queries and their first 20 hits into this .png or .jpg file.
        csv: Write every hit into this file.
        save_gallery: Save the gallery into this folder, to search it again without indexing.
        reindex: Read the folder's images again, although a gallery is saved in it.
        crop: Find the object in each picture and crop to it. The model must have masks, as capsie-dino does.
        skip_unreadable: Report and skip files that are damaged or are not images, instead of stopping.
        overwrite: Replace outputs that exist.
    """
    from capsie_hub.commands.bulk import check_csv, encode_files, note
    from capsie_hub.commands.search.index import add_images, folders_of, open_gallery
    from capsie_hub.commands.search.report import print_hits, write_hits, write_sheet
    from capsie_hub.commands.search.turn import requested_turn
    from capsie_hub.store.storage import CONFIG_NAME, check_destination

    if k is not None and k < 1:
        raise CapsIEError(f"--k is {k}; choose at least 1.")
    if sheet and sheet.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise CapsIEError(f"--sheet is {sheet}; its name must end in .png or .jpg.")
    _refuse_shared_paths(
        {"--csv": csv, "--sheet": sheet, "--save-gallery": save_gallery and save_gallery / CONFIG_NAME},
        inputs=[*queries, gallery / CONFIG_NAME],
    )
    if sheet and not overwrite:
        refuse_existing(sheet)
    if csv:
        check_csv(csv, overwrite=overwrite)
    if save_gallery:
        check_destination(save_gallery, "gallery", overwrite=overwrite)
    turn = requested_turn(by, rotation, axis_angle)

    index, needs_images = open_gallery(gallery, model, device, reindex=reindex)
    if (rotation or axis_angle) and index.model.config.frame == "object":
        note("This model turns an object about the object's own axes, not the camera's.")
    names, encoding = encode_files(index.model, queries, skip_unreadable=skip_unreadable, crop=crop)
    if needs_images:
        # A gallery to be saved must find its files again from any working folder.
        add_images(index, gallery.absolute() if save_gallery else gallery, skip_unreadable=skip_unreadable, crop=crop)
    if save_gallery:
        index.save(save_gallery, overwrite=overwrite)

    groups = folders_of(index) if per_folder else None
    hits = index.search(encoding, rotation=turn, k=k or (len(groups) if groups else DEFAULT_HITS), groups=groups)
    if csv:
        write_hits(csv, names, hits, overwrite=overwrite)
    if sheet:
        write_sheet(sheet, names, hits, overwrite=overwrite)
    print_hits(names, hits)


def _refuse_shared_paths(outputs: Mapping[str, Path | None], inputs: Sequence[Path]) -> None:
    """Only a gallery may take the place of an input, which is the gallery that it was read from."""
    read = {os.path.realpath(path) for path in inputs}
    written: dict[str, str] = {}
    for flag, path in outputs.items():
        if path is None:
            continue
        real = os.path.realpath(path)
        if real in written:
            raise CapsIEError(f"{written[real]} and {flag} would both write {path}. Give each its own file.")
        if real in read and flag != "--save-gallery":
            raise CapsIEError(f"{flag} would replace {path}, which this search reads. Choose another file.")
        written[real] = flag
