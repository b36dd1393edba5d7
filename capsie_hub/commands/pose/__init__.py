"""`capsie pose`"""

from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import tyro

from capsie_hub.errors import CapsIEError
from capsie_hub.store.files import locked

POSE_MODEL = "capsie-dino"
Four = tuple[float, float, float, float]


def pose(
    mesh: Path,
    images: list[Path],
    /,
    *,
    box: Annotated[tuple[Four, ...], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="X0 Y0 X1 Y1")] = (),
    mask: Path | None = None,
    intrinsics: Annotated[Four | None, tyro.conf.arg(metavar="FX FY CX CY")] = None,
    camera: Path | None = None,
    depth: Path | None = None,
    depth_scale: float | None = None,
    track: bool = False,
    all: bool = False,
    fast: bool = False,
    distance: Annotated[tuple[float, float] | None, tyro.conf.arg(metavar="NEAR FAR")] = None,
    colour: str | None = None,
    up: str | None = None,
    symmetries: Path | None = None,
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
        mesh: A mesh or CAD file, or the folder of a saved estimator. More of them may follow.
        images: Image files or folders, or one video.
        box: Left, top, right and bottom of the object in every picture. Repeat it for several instances, or once for
            each mesh. Without a box or a mask, the object is searched for.
        mask: An image that is white on the object, or a folder of them, named as the pictures are.
        intrinsics: The camera, in pixels. Without it the EXIF focal length or a guess gives an approximate distance.
        camera: In place of --intrinsics, a calibration file of OpenCV, ROS, Kalibr or BOP, or a 3x3 matrix as text.
        depth: A 16-bit PNG, TIFF, EXR or .npy file aligned with the picture, or a folder with one for each picture.
            These pair by name, as 7_depth with 7_rgb; by the nearest time if names are times; or in a video's order.
        depth_scale: The mesh's units in one unit of the depth files, such as 0.001 for millimetres and a mesh in
            metres. By default the depth_scale of --camera, or else 1.
        track: Follow the object from frame to frame, starting from --box or a search. This is far faster.
        all: Find every instance in each picture, and not only the best.
        fast: Trade some accuracy for speed, with SearchSettings.fast().
        distance: The nearest and the furthest that the object can be, in the mesh's units.
        colour: The object's one colour, in place of the mesh's own: a name, or a code such as '#e0a020'.
        up: The mesh's axis that points up, if the object always stands that way: such as z, or --up=-y.
        symmetries: BOP's models_info.json, for meshes named as in obj_000007.ply, or a file with one such entry.
        out: A JSON or CSV file for the poses. If the command is interrupted, repeating it resumes the work.
        overlay: A folder or an MP4 file, for copies of the pictures with the mesh's outline and axes.
        save: A folder in which to keep the prepared estimator, to give in place of the mesh next time.
        model: A zoo name, a folder or a Hub id. By default capsie-dino.
        device: Such as cpu, cuda or auto.
        skip_unreadable: Report unreadable pictures, and those whose own mask or depth is unusable, and go on.
        overwrite: Replace files that exist.
    """
    from tqdm import tqdm

    from capsie_hub.commands.bulk import note, printable
    from capsie_hub.commands.pose import checks, footage
    from capsie_hub.commands.pose.results import Record, Results, journal_path
    from capsie_hub.commands.pose.search import Search, split_meshes

    meshes, images = split_meshes(mesh, images)
    flags: dict[str, Any] = {"box": box, "mask": mask, "intrinsics": intrinsics, "camera": camera, "track": track}
    flags |= {"all": all, "depth": depth, "depth_scale": depth_scale, "distance": distance}
    flags |= {"colour": colour, "up": up, "symmetries": symmetries, "fast": fast}
    checks.check_flags(meshes, **flags, model=model, save=save)
    files = footage.named_files(images, overlay, mask, depth)
    is_video = footage.is_video(files[0])
    if is_video and skip_unreadable:
        raise CapsIEError("--skip-unreadable passes over pictures, and cannot mend a video. Leave it out.")
    frames = footage.listed_frames(files, mask, depth)
    checked = [next(footage.video_frames(frames))] if is_video else frames
    inputs = {*meshes, camera, symmetries, *(path for one in frames for path in (one.file, one.mask, one.depth))}
    drawn = footage.overlay_targets(overlay, files) if overlay else []
    journal = journal_path(output) if (output := out or overlay) else None
    may_resume = bool(journal and journal.exists())
    checks.check_outputs(set(filter(None, inputs)), out, overlay, drawn, save, overwrite=overwrite or may_resume)

    # Taking the lock also shows that the folder can be written to.
    with locked(journal, output) if journal and output else nullcontext():
        checked = checks.usable_frames(checked, box, camera or intrinsics, skip_unreadable=skip_unreadable)
        frames = frames if is_video else checked
        search = Search(meshes, flags, model or POSE_MODEL, device)
        results = Results(out, journal, str(mesh), search.fingerprint(), frames, [overlay, save])
        if not overwrite and not results.earlier:
            checks.refuse_stale(journal, [*filter(None, [out]), *drawn])
        elif not overwrite and str(overlay) not in results.replaceable:
            checks.refuse_stale(None, drawn)
        if results.earlier:
            note(f"Resuming an interrupted run, with the poses of its first {len(results.earlier)} frames.")

        def finished(source: Iterator[footage.Frame]) -> Iterator[tuple[footage.Frame, list[Record]]]:
            were_found = None
            for number, (frame, records) in enumerate(search.results(source, results.earlier)):
                are_found = [record["found"] for record in records]
                if number >= len(results.earlier):
                    results.add(frame, records)
                    for record in records if are_found != were_found or not (track and out) else ():
                        tqdm.write(printable(f"{frame.label}{search.label(record)}: {describe(record)}"))
                were_found = are_found
                yield frame, records

        with tqdm(footage.video_frames(frames) if is_video else frames, unit="frame", disable=None, leave=False) as bar:
            done = finished(frame for frame in bar)
            if overlay:
                footage.write_overlays(overlay, files, ((frame, search.overlay(frame, own)) for frame, own in done))
            else:
                deque(done, maxlen=0)
        if save:  # last, or a run that fails at its first frame would leave it in the way
            search.estimators[mesh].save(save, overwrite=overwrite or str(save) in results.replaceable)
        results.finish()
    for remark in results.remarks():
        note(remark)
    if written := [str(path) for path in (out, overlay, save) if path]:
        print(printable(f"Wrote {', '.join(written)}"))


def describe(record: dict[str, Any]) -> str:
    if "matrix" not in record:
        return "not found"
    rotation = " ".join(f"{value:+.4f}" for value in record["rotation"])
    translation = " ".join([*(f"{value:+.5g}" for value in record["translation"]), *filter(None, [record["unit"]])])
    text = f"rotation xyzw {rotation}, translation {translation}, confidence {record['confidence']:.2f}"
    if not record["found"]:
        return f"not found: the object is absent, or the best guess is probably wrong ({text})"
    others = len(record["alternatives"])
    return f"{text} (other poses that fit about as well: {others})" if others else text
