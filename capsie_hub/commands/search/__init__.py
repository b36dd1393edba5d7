"""`capsie search`"""

from pathlib import Path
from typing import Literal

from tyro.conf import DisallowNone

from capsie_hub.errors import CapsIEError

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
    crop: DisallowNone[bool | None] = None,
    skip_unreadable: bool = False,
    overwrite: bool = False,
) -> None:
    """Find each query's object or its pose among the gallery's images, or that object turned by a rotation.

    Args:
        gallery: A folder of images, or a saved gallery. A views.csv or a transforms.json there gives rotations.
        queries: Image files or folders.
        k: The number of hits for each query. By default 5, or with --per-folder one for every folder.
        by: Look for the same object at any angle, which is the default, or for views at the same angle as the query.
        rotation: Look for the query's pose after this turn, given as a quaternion x y z w.
        axis_angle: The same turn as an axis x y z and degrees. In the camera frame, 0 1 0 30 turns the object's front
            30 degrees to the left.
        per_folder: Give only the best hit of each folder, such as one picture of each product.
        model: A zoo name, a folder or a Hub id; capsie-dino-224 if left out. A saved gallery has its own.
        device: Such as cpu, cuda or auto.
        sheet: Draw the first 50 queries and their first 20 hits into this image file.
        csv: Write every hit into this file.
        save_gallery: Save the gallery into this folder, to search it again without indexing.
        reindex: Read a saved gallery's pictures again.
        crop: Crop each picture to its object. By default if the gallery has rotations, or as a saved one was built.
        skip_unreadable: Report and skip files that are damaged or are not images, instead of stopping.
        overwrite: Replace outputs that exist.
    """
    from capsie_hub.commands.bulk import note, stream_files
    from capsie_hub.commands.galleries import Indexing, check_outputs, names_an_image, open_gallery
    from capsie_hub.commands.search.report import print_hits, write_hits, write_sheet
    from capsie_hub.commands.search.turn import requested_turn

    if k is not None and k < 1:
        raise CapsIEError(f"--k is {k}; choose at least 1.")
    check_outputs(gallery, queries, csv, sheet, save_gallery, overwrite=overwrite)
    turn = requested_turn(by, rotation, axis_angle)
    indexing = Indexing(model, crop, skip_unreadable)
    index = open_gallery(gallery, indexing, device, reindex=reindex, save=save_gallery, overwrite=overwrite)
    if (rotation or axis_angle) and index.model.config.frame == "object":
        note("This model turns an object about the object's own axes, not the camera's.")

    crop = bool(index.crop) if crop is None else crop
    names, pixels = stream_files(index.model, queries, skip_unreadable=skip_unreadable, crop=crop)
    # A key that is no image's path, such as a product's name, stands for itself.
    groups = [Path(str(key)).parent if names_an_image(key) else key for key in index.keys] if per_folder else None
    k = k or (len(groups) if groups else DEFAULT_HITS)
    hits = index.search(pixels, rotation=turn, k=k, groups=groups, crop=False)
    if csv:
        write_hits(csv, names, hits, overwrite=overwrite)
    if sheet:
        write_sheet(sheet, names, hits, overwrite=overwrite)
    print_hits(names, hits)
