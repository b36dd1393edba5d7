"""`capsie pose`"""

import json
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

from capsie_hub.errors import CapsIEError
from capsie_hub.store.files import atomic_path, refuse_existing, refuse_other_kind, write_text

if TYPE_CHECKING:
    from capsie_hub.pose.estimator import PoseEstimator
    from capsie_hub.pose.found import Pose

POSE_MODEL = "capsie-dino"
FORMAT_VERSION = 1
Four = tuple[float, float, float, float] | None


def pose(
    mesh: Path,
    images: list[Path],
    /,
    *,
    box: Annotated[Four, tyro.conf.arg(metavar="X0 Y0 X1 Y1")] = None,
    mask: Path | None = None,
    intrinsics: Annotated[Four, tyro.conf.arg(metavar="FX FY CX CY")] = None,
    up: str | None = None,
    out: Path | None = None,
    overlay: Path | None = None,
    save: Path | None = None,
    model: str | None = None,
    device: str = "cpu",
    skip_unreadable: bool = False,
    overwrite: bool = False,
) -> None:
    """Estimate the rotation and translation of a mesh in photographs, in the mesh file's own frame and units.

    Args:
        mesh: A mesh or CAD file, or the folder of a saved estimator.
        images: Image files or folders.
        box: Left, top, right and bottom of the object in every picture. Without a box or a mask, it is searched for.
        mask: An image that is white on the object, or a folder of them, named as the pictures are.
        intrinsics: The camera, in pixels. Without it the EXIF focal length or a guess gives an approximate distance.
        up: The mesh's axis that points up, if the object always stands that way: such as z, or --up=-y.
        out: A JSON file for the poses.
        overlay: A folder for copies of the pictures with the mesh's outline and axes.
        save: A folder in which to keep the prepared estimator, to give in place of the mesh next time.
        model: A zoo name, a folder or a Hub id. By default capsie-dino.
        device: Such as cpu, cuda or auto.
        skip_unreadable: Report unreadable pictures, and those whose own mask is empty or unreadable, and go on.
        overwrite: Replace files that exist.
    """
    from tqdm import tqdm

    from capsie_hub.commands.bulk import named_images, note, printable

    files = list(dict.fromkeys(file for path in images for file in named_images(path)))
    if overlay and not any(overlay.resolve() == path.resolve() for path in images):  # earlier overlays are no frames
        inner = [path for path in images if path.resolve() in overlay.resolve().parents]
        files = [file for file in files if not inner or overlay.resolve() not in file.resolve().parents]
    if not files:
        raise CapsIEError("No images were named. Give the mesh, and then at least one image or folder.")
    if box and mask:
        raise CapsIEError("Both --box and --mask were given. Give one of them.")
    masks = _masks(mask, files)
    overlays = _overlay_paths(overlay, files) if overlay else {}
    _check_outputs({mesh, *files, *masks.values()}, out, overlay, list(overlays.values()), save, overwrite=overwrite)
    files = _usable(files, masks, box, intrinsics, skip_unreadable=skip_unreadable)

    estimator = _estimator(mesh, model, up, device)
    if save:
        estimator.save(save, overwrite=overwrite)
    results = []
    for file in tqdm(files, unit="image", disable=None, leave=False):
        found = estimator.estimate(file, box=box, mask=masks.get(file), intrinsics=intrinsics)
        results.append({"image": str(file), **found.to_dict()})
        tqdm.write(printable(f"{file}: {describe(found)}"))
        if overlay:
            with atomic_path(overlays[file], overwrite=overwrite) as partial:
                estimator.overlay(file, found).save(partial, quality=92)
    for remark in _remarks({str(result["intrinsics_from"]) for result in results}):
        note(remark)
    if out:
        content = {"format": "capsie-poses", "format_version": FORMAT_VERSION, "mesh": str(mesh), "poses": results}
        write_text(out, json.dumps(content, indent=2) + "\n", overwrite=overwrite)
    if written := [str(path) for path in (out, overlay, save) if path]:
        print(printable(f"Wrote {', '.join(written)}"))


def describe(found: "Pose") -> str:
    from capsie_hub.pose.found import CONFIDENT

    rotation = " ".join(f"{value:+.4f}" for value in found.rotation)
    translation = " ".join(f"{value:+.5g}" for value in found.translation)
    text = f"rotation xyzw {rotation}, translation {translation}, confidence {found.confidence:.2f}"
    if found.confidence < CONFIDENT:
        return f"{text} (low: the object may be absent, or the pose wrong)"
    return f"{text} (other poses that fit about as well: {len(found.alternatives)})" if found.alternatives else text


def _check_outputs(
    inputs: set[Path], out: Path | None, overlay: Path | None, drawn: list[Path], save: Path | None, *, overwrite: bool
) -> None:
    from capsie_hub.images.folders import SUFFIXES
    from capsie_hub.store.storage import check_destination

    resolved = {path.resolve() for path in inputs}
    for path in (*drawn, *filter(None, [out])):
        if path.resolve() in resolved or path.is_dir():
            raise CapsIEError(f"{path} is an input or a folder, and would be replaced. Write somewhere else.")
        if not overwrite:
            refuse_existing(path)
    if overlay and not overlay.is_dir() and (overlay.exists() or overlay.suffix.lower() in SUFFIXES):
        raise CapsIEError(f"--overlay takes a folder, and {overlay} names a file. Give a folder for the pictures.")
    if out:
        refuse_other_kind(out, "poses")
        if out.suffix.lower() != ".json":
            raise CapsIEError(f"--out writes JSON, and {out} is named otherwise. End its name with .json.")
        is_in_the_way = any(folder.resolve().is_relative_to(out.resolve()) for folder in filter(None, [overlay, save]))
        if is_in_the_way or (save and out.resolve().is_relative_to(save.resolve())):
            raise CapsIEError(f"--out {out} clashes with the folder of --save or --overlay. Write it somewhere else.")
    if save:
        check_destination(save, "estimator", overwrite=overwrite)


def _usable(
    files: list[Path], masks: dict[Path, Path], box: Four, camera: Four, *, skip_unreadable: bool
) -> list[Path]:
    """Every picture is checked first, so that a mistake costs no work and leaves no file in the way of the next try."""
    from tqdm import tqdm

    from capsie_hub.commands.bulk import note
    from capsie_hub.images import read_image
    from capsie_hub.pose.inputs import checked_box, checked_camera, checked_mask

    usable = []
    for file in tqdm(files, desc="Checking", unit="image", disable=None, leave=False):
        subject = ""
        try:
            size = read_image(file).size
            subject = f"{file}: "
            if file in masks:
                checked_mask(masks[file], size)
        except (CapsIEError, OSError) as error:
            if not skip_unreadable:
                raise CapsIEError(f"{subject}{error} To pass over such files, add --skip-unreadable.") from None
            note(f"Skipped: {subject}{error}")
            continue
        try:
            if box:
                checked_box(box, size)
            if camera:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # the estimate gives them
                    checked_camera(camera, size)
        except CapsIEError as error:
            raise CapsIEError(f"{file}: {error}") from None
        usable.append(file)
    if not usable:
        raise CapsIEError("No picture could be used. See the reasons above.")
    return usable


def _estimator(mesh: Path, model: str | None, up: str | None, device: str) -> "PoseEstimator":
    from capsie_hub.mesh import load_mesh
    from capsie_hub.model import CapsIE
    from capsie_hub.pose.estimator import PoseEstimator

    if not mesh.is_dir():
        loaded = load_mesh(mesh)  # a mistake in it shows before any download
        return PoseEstimator(CapsIE.from_pretrained(model or POSE_MODEL, device=device), loaded, up=up)
    if model or up:
        raise CapsIEError("A saved estimator has its own model and up axis. Leave out --model and --up.")
    return PoseEstimator.load(mesh, device=device)


def _masks(mask: Path | None, files: list[Path]) -> dict[Path, Path]:
    from capsie_hub.images.folders import image_files

    if mask is None:
        return {}
    available = image_files(mask)
    if not mask.is_dir():
        return dict.fromkeys(files, mask)
    by_stem: dict[str, list[Path]] = {}
    for path in available:
        by_stem.setdefault(path.stem, []).append(path)
    for file in files:
        if (count := len(by_stem.get(file.stem, []))) != 1:
            raise CapsIEError(f"{mask} holds {count} masks named {file.stem}, for {file}. Give each picture one.")
    if len({file.stem for file in files}) < len(files):
        raise CapsIEError("Some pictures share a name, so they would share a mask. Give one folder at a time.")
    return {file: by_stem[file.stem][0] for file in files}


def _overlay_paths(folder: Path, files: list[Path]) -> dict[Path, Path]:
    """NAME-pose.jpg, with a number where pictures share a name."""
    counts: dict[str, int] = {}
    paths = {}
    for file in files:
        count = counts[file.stem.casefold()] = counts.get(file.stem.casefold(), 0) + 1
        paths[file] = folder / f"{file.stem}-pose{f'-{count}' if count > 1 else ''}.jpg"
    return paths


def _remarks(sources: set[str]) -> list[str]:
    from capsie_hub.pose.inputs import GUESSED_LENS

    causes = {
        "exif": "The focal length was read from EXIF",
        "guess": f"The focal length was guessed ({GUESSED_LENS} mm on 35 mm film)",
    }
    fix = "so the distance is approximate. For a true one, give --intrinsics."
    return [f"{cause}, {fix}" for source, cause in causes.items() if source in sources]
