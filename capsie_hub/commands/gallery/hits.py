"""A search: the turn that its flags ask for, and its hits as text, as a table and as a picture."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from capsie_hub.commands.bulk import cell_text, note, printable, read_files, write_csv, write_picture
from capsie_hub.commands.gallery import Four, Options
from capsie_hub.commands.gallery.opening import SHEET_QUERIES, names_an_image, open_gallery
from capsie_hub.errors import CapsIEError
from capsie_hub.gallery import Hits, Key
from capsie_hub.images import read_image
from capsie_hub.images.sheet import Cell, contact_sheet
from capsie_hub.rotations import angle_between, as_quaternions
from capsie_hub.viewpoints.angles import about_axis
from capsie_hub.viewpoints.table import QUATERNION

NO_TURN = torch.tensor([[0.0, 0, 0, 1]])
LENGTH_TOLERANCE = 0.05  # admits a unit quaternion typed with one or two decimals
DEFAULT_HITS = 5
SHEET_HITS = 20
SHEET_SIZE = 128


def requested_turn(by: str | None, rotation: Four | None, axis_angle: Four | None) -> Tensor | None:
    """(1, 4) xyzw, or None for a search by object. What was understood goes to stderr."""
    if rotation and axis_angle:
        raise CapsIEError("--rotation and --axis-angle are two ways to give one turn. Use one of them.")
    if axis_angle:
        if not all(map(math.isfinite, axis_angle)) or not any(axis_angle[:3]):
            raise CapsIEError("--axis-angle takes an axis x y z that is not all zeros, then degrees, such as 0 1 0 30.")
        values = torch.tensor(axis_angle, dtype=torch.float64)
        rotation = tuple(about_axis(values[:3] / math.hypot(*axis_angle[:3]), values[3]).tolist())
    if rotation is None:
        return NO_TURN if by == "pose" else None
    if by == "object":
        raise CapsIEError("--by object finds the object at any angle, so it takes no turn. Leave one of them out.")
    turn = as_quaternions(rotation, name="--rotation")
    degrees = float(angle_between(turn, NO_TURN))
    x, y, z = torch.nn.functional.normalize(turn[0, :3], dim=0).tolist()
    wanted = f"after a turn of {degrees:.1f} degrees about the axis {x:.2f} {y:.2f} {z:.2f}" if degrees else "as it is"
    note(f"Searching for each query's pose {wanted}.")
    if abs((length := math.hypot(*rotation)) - 1) > LENGTH_TOLERANCE:
        note(
            f"Warning: --rotation is a quaternion x y z w, whose length is usually 1, and this one's is {length:.3g}. "
            "For an axis and degrees, use --axis-angle."
        )
    return turn


def report_hits(
    source: Path, queries: Sequence[Path], options: Options, turn: Tensor | None, k: int | None, *, per_folder: bool
) -> None:
    if k is not None and k < 1:
        raise CapsIEError(f"--k is {k}; choose at least 1.")
    gallery = open_gallery(source, queries, options)
    if turn is not None and turn[0, :3].any() and gallery.model.config.frame == "object":
        note("This model turns an object about the object's own axes, not the camera's.")
    names, pixels = read_files(gallery.model, queries, skip_unreadable=options.skip_unreadable, crop=bool(gallery.crop))
    # A key that is no image's path, such as a product's name, stands for itself.
    groups = [Path(str(key)).parent if names_an_image(key) else key for key in gallery.keys] if per_folder else None
    k = k or (len(groups) if groups else DEFAULT_HITS)
    hits = gallery.search(pixels, rotation=turn, k=k, groups=groups, crop=False)
    if options.sheet:
        _write_sheet(options.sheet, names, hits, overwrite=options.overwrite)
    table: list[list[object]] = [["query", "rank", "key", "score", *(() if hits.orientations is None else QUATERNION)]]
    lines = []
    for row, name in enumerate(names):
        lines.append(name)
        for rank, (key, score) in enumerate(zip(hits.keys[row], hits.scores[row].tolist(), strict=True)):
            xyzw = [] if hits.orientations is None else [f"{value:.4f}" for value in hits.orientations[row, rank]]
            table.append([cell_text(name), rank + 1, cell_text(key), f"{score:.6f}", *xyzw])
            lines.append(f"  {score:.3f}  {key}" + (f"  (query's orientation, xyzw: {' '.join(xyzw)})" if xyzw else ""))
    if options.csv:
        write_csv(options.csv, table, overwrite=options.overwrite)
    print("\n".join(map(printable, lines)))


def _write_sheet(path: Path, names: Sequence[str], hits: Hits, *, overwrite: bool) -> None:
    rows = []
    for name, keys, scores in zip(names[:SHEET_QUERIES], hits.keys, hits.scores, strict=False):
        found = [_cell(key, f"\n{score:.3f}") for key, score in zip(keys[:SHEET_HITS], scores, strict=False)]
        rows.append([_cell(name, ""), *found])
    headings = ["query", *(f"hit {rank}" for rank in range(1, len(rows[0])))]
    write_picture(path, contact_sheet(rows, size=SHEET_SIZE, headings=headings), overwrite=overwrite)
    if blank := [caption for row in rows for picture, caption in row if picture is None]:
        note(
            f"{len(blank)} tiles of {path} are blank: a gallery stores no pictures, and keys such as "
            f"{blank[0].splitlines()[0]!r} name no readable image file. Build it from files, and leave them in place."
        )


def _cell(key: Key, remark: str) -> Cell:
    """A key that names no readable image leaves a gap above its caption."""
    picture = None
    with suppress(CapsIEError, OSError):
        if isinstance(key, str) and Path(key).is_file():
            picture = read_image(key, min_size=SHEET_SIZE)
            picture.thumbnail((SHEET_SIZE, SHEET_SIZE))
    return picture, printable(str(key)) + remark
