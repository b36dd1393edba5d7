"""The gallery that `search` and `orient` run on: a saved one that is up to date, or a folder's images."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from capsie_hub.commands.bulk import check_csv, check_picture, named_images, note, read_files, stream_files
from capsie_hub.errors import CapsIEError
from capsie_hub.gallery import Gallery, Key
from capsie_hub.images.folders import SUFFIXES, list_images
from capsie_hub.model import CapsIE
from capsie_hub.store.storage import CONFIG_NAME, check_destination
from capsie_hub.store.zoo import DEFAULT_MODEL
from capsie_hub.viewpoints.folders import KnownViews, read_views
from capsie_hub.viewpoints.table import find_table

NO_ROTATIONS = "has no rotations. Put a views.csv or a transforms.json beside the pictures, or pass --turntable."


class Indexing(NamedTuple):
    """How a folder's pictures become a gallery. None leaves a setting to the default, or to a saved gallery."""

    model: str | None
    crop: bool | None
    skip_unreadable: bool
    turntable: bool = False
    needs_rotations: bool = False


def check_outputs(
    source: Path, queries: Sequence[Path], csv: Path | None, sheet: Path | None, save: Path | None, *, overwrite: bool
) -> None:
    """Before the work. Only a gallery may take the place of an input, which is the gallery that it was read from."""
    files = [file for path in queries for file in named_images(path)]
    outputs = [os.path.realpath(path) for path in (csv, sheet, save and save / CONFIG_NAME) if path]
    if len(set(outputs)) < len(outputs):
        raise CapsIEError("Two of --csv, --sheet and --save-gallery would both write one file. Give each its own.")
    if sheet:
        check_picture(
            sheet, "--sheet", [*files, *(list_images(source) if source.is_dir() else [])], overwrite=overwrite
        )
    if csv:
        check_csv(csv, overwrite=overwrite)
        if csv.exists() and (table := find_table(source)) and csv.samefile(table):
            raise CapsIEError(f"{csv} holds the rotations of the gallery, so it is not replaced. Choose another --csv.")
    if save:
        check_destination(save, "gallery", overwrite=overwrite)


def open_gallery(
    source: Path, indexing: Indexing, device: str, *, reindex: bool, save: Path | None, overwrite: bool
) -> Gallery:
    saved = None
    if any(source.glob("gallery*.safetensors")):
        if (indexing.model or indexing.turntable) and not reindex:
            flag = "--model" if indexing.model else "--turntable"
            raise CapsIEError(f"{source} is a saved gallery. Leave out {flag}, or add --reindex.")
        saved = Gallery.load(source, device=device)
        saved.model.name = saved.metadata.get("model", f"the model saved in {source}")
    if saved is not None and not reindex:
        gallery = saved
        _refuse_stale(gallery, source)
        if indexing.needs_rotations and saved.rotations is None:
            raise CapsIEError(f"The gallery in {source} {NO_ROTATIONS} Then add --reindex.")
    else:
        model = None
        if saved is not None:
            source = Path(saved.metadata.get("source", source))
            indexing = indexing._replace(turntable=indexing.turntable or saved.metadata.get("turntable", False))
            model = None if indexing.model else saved.model
            if model is not None and indexing.crop is None and saved.crop:
                indexing = indexing._replace(crop=True)
        # A gallery to be saved must find its files again from any working folder.
        gallery = _index(source.absolute() if save else source, indexing, model, device)
    note(f"Using {len(gallery)} pictures of {source} with {gallery.model.name}.")
    if save:
        gallery.save(save, overwrite=overwrite)
    return gallery


def names_an_image(key: Key) -> bool:
    return isinstance(key, str) and Path(key).suffix.lower() in SUFFIXES


def _views_in(source: Path, turntable: bool) -> KnownViews:
    return KnownViews(named_images(source)) if turntable else read_views(source)


def _index(source: Path, indexing: Indexing, model: CapsIE | None, device: str) -> Gallery:
    views = _views_in(source, indexing.turntable)
    has_rotations = indexing.turntable or views.rotations is not None
    if not has_rotations and (table := find_table(source)):
        note(f"Warning: {table} is not used, since it has no columns azimuth and elevation, or qx, qy, qz and qw.")
    if indexing.needs_rotations and not has_rotations:
        raise CapsIEError(f"{source} {NO_ROTATIONS}")
    if views.record:
        note(f"Reading the pictures that {views.record} lists, with their rotations.")
    model = model or CapsIE.from_pretrained(indexing.model or DEFAULT_MODEL, device=device)
    crop = has_rotations and model.projector.finds_object if indexing.crop is None else indexing.crop
    stamps = _stamps([*views.files, views.record])
    if indexing.turntable:
        names, batches = stream_files(model, views.files, skip_unreadable=indexing.skip_unreadable, crop=crop)
        gallery = Gallery.from_turntable(model, batches, keys=names, crop=False)
        if len(gallery) < len(views.files):
            raise CapsIEError("Without the skipped pictures the turntable's steps are uneven. Replace them.")
    else:
        gallery = Gallery(model, crop=False)
        row_of = {str(file): row for row, file in enumerate(views.files)}
        for keys, pixels in read_files(model, views.files, skip_unreadable=indexing.skip_unreadable, crop=crop):
            rows = [row_of[key] for key in keys]
            rotations = None if views.rotations is None else views.rotations[rows]
            objects = views.objects and [views.objects[row] for row in rows]
            gallery.add(pixels, keys=keys, rotations=rotations, objects=objects)
    gallery.crop = crop  # it was given pictures that were cropped already
    gallery.metadata = {"model": model.name, "source": str(source), "turntable": indexing.turntable, "stamps": stamps}
    return gallery


def _stamps(files: Iterable[Path | None]) -> dict[str, Any]:
    """The size and the time of change of each file that exists."""
    found = ((file, file.stat()) for file in files if file and file.exists())
    return {str(file.resolve()): [stat.st_size, stat.st_mtime_ns] for file, stat in found}


def _refuse_stale(gallery: Gallery, folder: Path) -> None:
    """A gallery that has travelled without its pictures is taken as it is."""
    if then := gallery.metadata.get("stamps"):
        source = Path(gallery.metadata["source"])
        if not any(Path(file).exists() for file in then):
            return
        views = _views_in(source, gallery.metadata["turntable"])
        now = _stamps([*views.files, views.record])
        advice = f"Renew it with --reindex --save-gallery {folder} --overwrite."
    else:  # it was saved from Python or by an earlier release, so only the time of the save is known
        files = [Path(str(key)).resolve() for key in gallery.keys if names_an_image(key)]
        if not (now := _stamps(files)):
            return
        saved_at = (folder / CONFIG_NAME).stat().st_mtime_ns
        then = dict.fromkeys(map(str, files)) | {file: stamp for file, stamp in now.items() if stamp[1] <= saved_at}
        now |= _stamps(named_images(folder) if list_images(folder) else [])
        advice = "Build it again from its pictures."
    changes = {
        "new": now.keys() - then.keys(),
        "changed": {file for file in now.keys() & then.keys() if now[file] != then[file]},
        "gone": then.keys() - now.keys(),
    }
    if counts := [f"{len(files)} {change} ({min(files)})" for change, files in changes.items() if files]:
        raise CapsIEError(f"The gallery in {folder} is out of date. Its files: {', '.join(counts)}. {advice}")
