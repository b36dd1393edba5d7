"""What `capsie pose` checks first, so that a mistake costs no work and leaves no file in the next try's way."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from capsie_hub.commands.bulk import note
from capsie_hub.commands.pose.footage import WRITTEN_VIDEOS, Frame, is_video
from capsie_hub.commands.pose.results import refuse_other_format
from capsie_hub.errors import CapsIEError
from capsie_hub.images.folders import SUFFIXES
from capsie_hub.images.read import read_image
from capsie_hub.pose.cameras.depth import aligned_depth
from capsie_hub.pose.cameras.geometry import Box
from capsie_hub.pose.inputs import checked_box, checked_camera, checked_mask
from capsie_hub.store.files import refuse_existing
from capsie_hub.store.storage import check_destination

EXCLUSIVE_FLAGS = ("box mask", "intrinsics camera", "all box", "all mask", "all track", "track mask", "track distance")


def check_flags(meshes: list[Path], **flags: Any) -> None:
    """Refuses every flag that would have no effect."""
    given = {name for name, value in flags.items() if value not in (None, False, ())}
    for first, second in map(str.split, EXCLUSIVE_FLAGS):
        if given >= {first, second}:
            raise CapsIEError(f"Both --{first} and --{second} were given. Give one of them.")
    if len(meshes) > 1 and (single := given & {"mask", "save"}):
        raise CapsIEError(f"--{min(single)} is for one mesh, and {len(meshes)} were given. Run the command for each.")
    if len(meshes) > 1 and len(flags["box"]) not in (0, len(meshes)):
        raise CapsIEError(f"The {len(meshes)} meshes need one --box each, in their order, or none.")
    if any(mesh.is_dir() for mesh in meshes) and (fixed := given & {"model", "up", "colour", "symmetries"}):
        raise CapsIEError(
            f"A saved estimator has its own model and up axis, colour and symmetries. Omit --{min(fixed)}."
        )
    if (scale := flags["depth_scale"]) is not None and not ("depth" in given and 0 < scale < float("inf")):
        raise CapsIEError("--depth-scale needs --depth, and a number above 0: the mesh's units in one of the files'.")


def check_outputs(
    inputs: set[Path], out: Path | None, overlay: Path | None, drawn: list[Path], save: Path | None, *, overwrite: bool
) -> None:
    resolved = {path.resolve() for path in inputs}
    for path in (*filter(None, [out]), *drawn):
        if path.resolve() in resolved or (path.exists() and not path.is_file()):
            raise CapsIEError(f"{path} is an input or a folder, and would be replaced. Write somewhere else.")
        if not overwrite:
            refuse_existing(path)
    if overlay and not overlay.is_dir() and overlay.suffix.lower() not in WRITTEN_VIDEOS:
        names_a_file = overlay.exists() or is_video(overlay) or overlay.suffix.lower() in SUFFIXES
        if names_a_file:
            raise CapsIEError(f"--overlay takes a folder or a {' or '.join(WRITTEN_VIDEOS)} file, and not {overlay}.")
    if out:
        if out.suffix.lower() not in (".json", ".csv"):
            raise CapsIEError(f"--out writes JSON or CSV, and {out} is named otherwise. End it with .json or .csv.")
        if out.exists() and not os.access(out, os.W_OK):
            raise CapsIEError(f"{out} is read-only. Write somewhere else.")
        refuse_other_format(out)
        is_in_the_way = any(folder.resolve().is_relative_to(out.resolve()) for folder in filter(None, [overlay, save]))
        if is_in_the_way or (save and out.resolve().is_relative_to(save.resolve())):
            raise CapsIEError(f"--out {out} clashes with the folder of --save or --overlay. Write it somewhere else.")
    if save:
        check_destination(save, "estimator", overwrite=overwrite)


def refuse_stale(journal: Path | None, outputs: list[Path]) -> None:
    for path in outputs:
        if journal and journal.exists() and path.exists():
            raise CapsIEError(
                f"{path} is from an interrupted run whose pictures, mesh, model or flags were different, so it cannot "
                "be resumed. Repeat that command as it was, write somewhere else, or start again with --overwrite."
            )
        refuse_existing(path)


def usable_frames(frames: list[Frame], boxes: Sequence[Box], lens: Any, *, skip_unreadable: bool) -> list[Frame]:
    usable = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the estimate gives them
        for frame in tqdm(frames, desc="Checking", unit="image", disable=None, leave=False):
            subject = ""
            try:
                size = read_image(frame.image).size
                subject = f"{frame.file}: "
                if frame.mask:
                    checked_mask(frame.mask, size)
                if frame.depth:
                    aligned_depth(frame.depth, size)
            except (CapsIEError, OSError) as error:
                if not skip_unreadable:
                    raise CapsIEError(f"{subject}{error} To pass over such files, add --skip-unreadable.") from None
                note(f"Skipped: {subject}{error}")
                continue
            try:
                for box in boxes:
                    checked_box(box, size)
                if lens:
                    checked_camera(lens, size, frame.image)
            except CapsIEError as error:
                raise CapsIEError(f"{frame.file}: {error}") from None
            usable.append(frame)
    if not usable:
        raise CapsIEError("No picture could be used. See the reasons above.")
    return usable
