"""`capsie search` and `capsie orient`"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import DisallowNone, arg

Four = tuple[float, float, float, float]


@dataclass(frozen=True, kw_only=True)
class Options:
    model: str | None = None
    """A zoo name, a folder or a Hub id; capsie-dino-224 if left out. A saved gallery has its own."""
    csv: Path | None = None
    """Write all the results into this file."""
    sheet: Path | None = None
    """Draw the results for the first 60 pictures into this image file."""
    save_gallery: Path | None = None
    """Save the gallery into this folder, to use it again without reading its pictures."""
    reindex: bool = False
    """Read a saved gallery's pictures again."""
    crop: DisallowNone[bool | None] = None
    """Crop each picture to its object. By default if the gallery has rotations, or as a saved one was built."""
    device: str = "cpu"
    """Such as cpu, cuda or auto."""
    skip_unreadable: bool = False
    """Report and skip files that are damaged or are not images, instead of stopping."""
    overwrite: bool = False
    """Replace outputs that exist."""


Flags = Annotated[Options, arg(name="")]


def search(
    gallery: Path,
    queries: list[Path],
    /,
    *,
    k: int | None = None,
    by: Literal["object", "pose"] | None = None,
    rotation: Four | None = None,
    axis_angle: Four | None = None,
    per_folder: bool = False,
    options: Flags,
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
    """
    from capsie_hub.commands.gallery.hits import report_hits, requested_turn

    report_hits(gallery, queries, options, requested_turn(by, rotation, axis_angle), k, per_folder=per_folder)


def orient(references: Path, images: list[Path], /, *, turntable: bool = False, options: Flags) -> None:
    """Estimate how an object is turned in new pictures, from reference pictures of it.

    The table has the quaternions from object to camera, the angles in degrees and the uncertainty. The sheet shows
    each picture's axes, beside its nearest reference.

    Args:
        references: A folder with a views.csv or a transforms.json, a folder of renders, or a saved gallery.
        images: The new image files or folders.
        turntable: The references are one full turn in even steps, in the order of their names, and need no angles.
    """
    from capsie_hub.commands.gallery.orientations import report_orientations

    report_orientations(references, images, options, turntable=turntable)
