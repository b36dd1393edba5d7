"""The gallery that a search runs on: a saved one, or a folder's images."""

import os
from pathlib import Path

from capsie_hub.commands.bulk import named_images, note, read_files
from capsie_hub.errors import CapsIEError
from capsie_hub.gallery import Gallery, Key
from capsie_hub.images.folders import SUFFIXES, list_images
from capsie_hub.images.rendered import is_contact_sheet, rendered_rotations
from capsie_hub.model import CapsIE
from capsie_hub.store.storage import CONFIG_NAME


def open_gallery(folder: Path, model: str | None, device: str, *, reindex: bool) -> tuple[Gallery, bool]:
    """The gallery, and whether the folder's images are still to be added to it."""
    is_saved = any(folder.glob("gallery*.safetensors"))
    if not is_saved or (reindex and model):
        return Gallery(CapsIE.from_pretrained(model or "capsie-32", device=device)), True
    if model is not None:
        raise CapsIEError(
            f"{folder} is a saved gallery, which holds its own model. Leave out --model, or add --reindex."
        )
    saved = Gallery.load(folder, device=device)
    if reindex:
        return Gallery(saved.model), True
    _note_images_beside(saved, folder)
    return saved, False


def add_images(gallery: Gallery, folder: Path, *, skip_unreadable: bool, crop: bool) -> None:
    """With their rotations, if they are rendered views."""
    files = named_images(folder)
    rotations = rendered_rotations(files) if files else None
    rows = {str(file): row for row, file in enumerate(files)}
    for keys, pixels in read_files(gallery.model, [folder], skip_unreadable=skip_unreadable, crop=crop):
        gallery.add(pixels, keys=keys, rotations=None if rotations is None else rotations[[rows[key] for key in keys]])


def folders_of(gallery: Gallery) -> list[Key]:
    """The folder of each entry's file. A key that is no image's path, such as a product's name, stands for itself."""
    return [str(Path(str(key)).parent) if _names_an_image(key) else key for key in gallery.keys]


def _names_an_image(key: Key) -> bool:
    return isinstance(key, str) and Path(key).suffix.lower() in SUFFIXES


def _note_images_beside(gallery: Gallery, folder: Path) -> None:
    files = {os.path.realpath(file) for file in list_images(folder) if not is_contact_sheet(file)}
    if not files:
        return
    note(f"Searching the gallery of {len(gallery)} entries that is saved in {folder}, not the images there.")
    indexed = {os.path.realpath(str(key)) for key in gallery.keys if _names_an_image(key)}
    saved_at = (folder / CONFIG_NAME).stat().st_mtime
    changes = {
        "new": len(files - indexed),
        "changed": sum(Path(file).stat().st_mtime > saved_at for file in files & indexed if Path(file).exists()),
        "gone": sum(not Path(file).exists() for file in indexed),
    }
    if counts := ", ".join(f"{count} {change}" for change, count in changes.items() if count):
        note(f"Warning: it is stale (images: {counts}). Renew it with --reindex --save-gallery {folder} --overwrite.")
