"""`capsie-train render`."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Literal

from tqdm import tqdm

from capsie_hub.errors import CapsIEError
from capsie_hub.images.sheet import contact_sheet
from capsie_hub.store.files import atomic_path
from capsie_train.data.views.view_set import Up
from capsie_train.render import output
from capsie_train.render.live import Settings
from capsie_train.render.meshes.sources import collect, warn_if_up_is_unused
from capsie_train.render.workers import parallel_map

SHEET = "contact_sheet.png"
SHEET_OBJECTS = 24
SHEET_VIEWS = 4
SHEET_OBJECTS_A_ROW = 3

logger = logging.getLogger(__name__)


def render(
    *,
    meshes: Sequence[str],
    out: Path,
    views: int = 50,
    size: int = 128,
    scene: Literal["3diebench", "random"] = "3diebench",
    translation: bool = False,
    up: Up = "y",
    seed: int = 0,
    workers: int | None = None,
    overwrite: bool = False,
) -> None:
    """Draw meshes into a data set with known rotations, in 3DIEBench's layout. Run it again to resume.

    Args:
        meshes: Mesh files (OBJ, GLB, glTF, STL, PLY, OFF, 3MF, DAE, STEP), Sweet Home 3D libraries, folders of
            either, or "builtin".
        out: The folder to write the data set into.
        views: The number of views of each object.
        size: Width and height in pixels.
        scene: 3DIEBench's scene, or a randomised one for transfer to photographs.
        translation: Also move the object, and store ten latents as 3DIEBench-T does.
        up: The axis that points up in the mesh files; often z for CAD. Write a negative one as --up=-y.
        seed: The random seed of the views. It does not change which objects are held out.
        workers: Processes to use; by default one for each core, up to 32.
        overwrite: Replace objects in the folder that came from other settings, or from meshes that have changed.
    """
    if not meshes:
        raise CapsIEError("No meshes were given. Put a file, a folder or the word builtin after --meshes.")
    settings = Settings(size=size, scene=scene, views=views, seed=seed, translation=translation)
    output.check_folder(out, settings, up, overwrite=overwrite)  # before the meshes are read, which can take long
    with parallel_map(workers) as mapper:
        entries, unreadable, problems, other_formats = collect(meshes, image_size=size, up=up, mapper=mapper)
        if up != "y":
            warn_if_up_is_unused(meshes, up)
        for problem in problems:
            logger.warning("%s", problem)
        with output.claim(out):
            objects = output.begin(out, entries, settings, up, overwrite=overwrite)
            pending = [entry for entry in entries if not output.is_complete(out / entry.name, views)]
            total, done = len(entries), len(entries) - len(pending)
            written = mapper(partial(output.write_object, out=out, settings=settings), pending)
            for _ in tqdm(written, "Rendering", total, initial=done, unit="object", mininterval=1):
                pass
            sizes = output.write_splits(out, objects)
            _write_sheet(out, [entry.name for entry in entries], views)
    skipped = f"skipped {len(unreadable)} unreadable"
    if other_formats:
        skipped += f" and {len(other_formats)} of other formats"
    print(f"Rendered {len(pending)} objects, {done} were already there, {skipped}.")
    print(f"{out} has {sizes['train']} train and {sizes['val']} val objects of {views} views. Look at {out / SHEET}")


def _write_sheet(out: Path, names: list[str], views: int) -> None:
    count = min(len(names), SHEET_OBJECTS)
    shown = min(views, SHEET_VIEWS)
    cells = [
        (out / name / f"image_{view}.jpg", "" if view else name.replace("/", "\n"))
        for name in (names[index * len(names) // count] for index in range(count))
        for view in range(shown)
    ]
    width = shown * SHEET_OBJECTS_A_ROW
    with atomic_path(out / SHEET) as path:
        contact_sheet([cells[start : start + width] for start in range(0, len(cells), width)]).save(path)
