"""The gallery that `search` and `orient` run on: a saved one that is up to date, or a folder's images."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from capsie_hub.commands.bulk import check_csv, check_picture, named_images, note, read_files
from capsie_hub.commands.gallery import Options
from capsie_hub.errors import CapsIEError
from capsie_hub.gallery import Gallery, Key
from capsie_hub.images.folders import SUFFIXES, list_images
from capsie_hub.model import CapsIE
from capsie_hub.store.storage import CONFIG_NAME, check_destination
from capsie_hub.store.zoo import DEFAULT_MODEL
from capsie_hub.viewpoints.folders import KnownViews, read_views
from capsie_hub.viewpoints.table import find_table

NO_ROTATIONS = "has no rotations. Put a views.csv or a transforms.json beside the pictures, or pass --turntable."
SHEET_QUERIES = 60


def open_gallery(
    source: Path, queries: Sequence[Path], options: Options, *, turntable: bool = False, needs_rotations: bool = False
) -> Gallery:
    """Its `crop` is the setting for the queries."""
    _check_outputs(source, queries, options)
    gallery = None
    if any(source.glob("gallery*.safetensors")):
        if (options.model or turntable) and not options.reindex:
            flag = "--model" if options.model else "--turntable"
            raise CapsIEError(f"{source} is a saved gallery. Leave out {flag}, or add --reindex.")
        gallery = Gallery.load(source, device=options.device)
        gallery.model.name = gallery.metadata.get("model", f"the model saved in {source}")
    if gallery is None or options.reindex:
        metadata = {} if gallery is None else gallery.metadata
        source = Path(metadata.get("source", source))
        turntable = turntable or metadata.get("turntable", False)
        # A gallery to be saved must find its files again from any working folder.
        folder = source.absolute() if options.save_gallery else source
        gallery = _index(folder, options, None if options.model else gallery, turntable, needs_rotations)
    else:
        _refuse_stale(gallery, source)
        if needs_rotations and gallery.rotations is None:
            raise CapsIEError(f"The gallery in {source} {NO_ROTATIONS} Then add --reindex.")
    note(f"Using {len(gallery)} pictures of {source} with {gallery.model.name}.")
    if options.save_gallery:
        gallery.save(options.save_gallery, overwrite=options.overwrite)
    gallery.crop = gallery.crop if options.crop is None else options.crop
    return gallery


def _check_outputs(source: Path, queries: Sequence[Path], options: Options) -> None:
    """Before the work. Only a gallery may take the place of an input, which is the gallery that it was read from."""
    files = [file for path in queries for file in named_images(path)]
    config = options.save_gallery and options.save_gallery / CONFIG_NAME
    outputs = [os.path.realpath(path) for path in (options.csv, options.sheet, config) if path]
    if len(set(outputs)) < len(outputs):
        raise CapsIEError("Two of --csv, --sheet and --save-gallery would both write one file. Give each its own.")
    if options.sheet:
        files += list_images(source) if source.is_dir() else []
        check_picture(options.sheet, "--sheet", files, overwrite=options.overwrite)
    if csv := options.csv:
        check_csv(csv, overwrite=options.overwrite)
        if csv.exists() and (table := find_table(source)) and csv.samefile(table):
            raise CapsIEError(f"{csv} holds the rotations of the gallery, so it is not replaced. Choose another --csv.")
    if options.save_gallery:
        check_destination(options.save_gallery, "gallery", overwrite=options.overwrite)


def names_an_image(key: Key) -> bool:
    return isinstance(key, str) and Path(key).suffix.lower() in SUFFIXES


def _views_in(source: Path, turntable: bool) -> KnownViews:
    return KnownViews(named_images(source)) if turntable else read_views(source)


def _index(source: Path, options: Options, saved: Gallery | None, turntable: bool, needs_rotations: bool) -> Gallery:
    """A `saved` gallery gives its model, and its cropping unless a flag decides that."""
    views = _views_in(source, turntable)
    has_rotations = turntable or views.rotations is not None
    if not has_rotations and (table := find_table(source)):
        note(f"Warning: {table} is not used, since it has no columns azimuth and elevation, or qx, qy, qz and qw.")
    if needs_rotations and not has_rotations:
        raise CapsIEError(f"{source} {NO_ROTATIONS}")
    if views.record:
        note(f"Reading the pictures that {views.record} lists, with their rotations.")
    name = options.model or DEFAULT_MODEL
    model = CapsIE.from_pretrained(name, device=options.device) if saved is None else saved.model
    if (crop := options.crop) is None:
        crop = (saved is not None and bool(saved.crop)) or (has_rotations and model.projector.finds_object)
    stamps = _stamps([*views.files, views.record])
    names, batches = read_files(model, views.files, skip_unreadable=options.skip_unreadable, crop=crop)
    if turntable:
        gallery = Gallery.from_turntable(model, batches, keys=names, crop=False)
        if len(gallery) < len(views.files):
            raise CapsIEError("Without the skipped pictures the turntable's steps are uneven. Replace them.")
    else:
        gallery = Gallery(model, crop=False)
        row_of = {str(file): row for row, file in enumerate(views.files)}
        for pixels in batches:
            keys = names[-len(pixels) :]
            rows = [row_of[key] for key in keys]
            rotations = None if views.rotations is None else views.rotations[rows]
            objects = views.objects and [views.objects[row] for row in rows]
            gallery.add(pixels, keys=keys, rotations=rotations, objects=objects)
    gallery.crop = crop  # it was given pictures that were cropped already
    gallery.metadata = {"model": model.name, "source": str(source), "turntable": turntable, "stamps": stamps}
    return gallery


def _stamps(files: Iterable[Path | None]) -> dict[str, Any]:
    """The size and the time of change of each file that exists."""
    found = ((file, file.stat()) for file in files if file and file.exists())
    return {str(file.resolve()): [stat.st_size, stat.st_mtime_ns] for file, stat in found}


def _refuse_stale(gallery: Gallery, folder: Path) -> None:
    """A gallery that has travelled without its pictures is taken as it is."""
    if then := gallery.metadata.get("stamps"):
        source = Path(gallery.metadata["source"])
        if not any(Path(file).exists() for file in then) and not (source.is_dir() and list_images(source)):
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
