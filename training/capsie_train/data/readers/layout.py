"""3DIEBench's layout, in a folder or an archive: CLASS/OBJECT/image_K.jpg and latent_K.npy, and the split files."""

import io
import logging
import re
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from capsie_hub.errors import CapsIEError
from capsie_train.data.stored import Catalogue
from capsie_train.data.views.splits import RENDER_RECORD, SPLIT_FILES, held_out
from capsie_train.data.views.view_set import UNLABELLED

VIEW_FILE = re.compile(r"image_([0-9]{1,6})\.jpg|latent_([0-9]{1,6})\.npy")

logger = logging.getLogger(__name__)


def view_number(file_name: str) -> int | None:
    match = VIEW_FILE.fullmatch(file_name)
    return int(match[1] or match[2]) if match else None


def view_files(folder: str, count: int) -> list[tuple[str, str]]:
    return [(f"{folder}/image_{view}.jpg", f"{folder}/latent_{view}.npy") for view in range(count)]


def parse_latent(content: bytes, name: str, length_of_others: int) -> np.ndarray:
    """7 or 10 float32 values. The angles are finite; the rest are NaN where the scene is not 3DIEBench's."""
    latent = _parse_array(content, name).squeeze()
    if latent.shape not in ((7,), (10,)) or latent.dtype.kind not in "fiu":
        raise CapsIEError(
            f"{name} holds {latent.dtype} values of shape {latent.shape}, but a latent is 7 or 10 numbers. Replace it."
        )
    if not np.isfinite(latent[:3]).all() or np.isinf(latent).any():
        raise CapsIEError(f"{name} holds infinity, or NaN in its rotation. Replace it.")
    if length_of_others and len(latent) != length_of_others:
        raise CapsIEError(f"{name} holds {len(latent)} values, and others here hold {length_of_others}. Replace it.")
    return latent.astype(np.float32)


def split_files_in(folder: Path) -> dict[str, bytes]:
    # A render writes its split last. Without it, the objects would be split anew, with variants on both sides.
    if (folder / RENDER_RECORD).is_file() and not (folder / "val_images.npy").is_file():
        raise CapsIEError(f"{folder} is an unfinished render. Repeat the `capsie-train render` command to finish it.")
    return {name: (folder / name).read_bytes() for name in SPLIT_FILES if (folder / name).is_file()}


def listed_objects(split_files: Mapping[str, bytes], source: Path) -> dict[str, tuple[bool, int | None]]:
    """For each object that the split files name: whether it is for validation, and its label if they give one."""
    listed: dict[str, tuple[bool, int | None]] = {}
    for split in ("train", "val"):
        images = f"{split}_images.npy"
        labels = f"{split}_labels.npy"
        if images not in split_files:
            continue
        paths = _parse_array(split_files[images], f"{images} of {source}")
        if paths.ndim != 1 or (paths.size and paths.dtype.kind not in "US"):
            raise CapsIEError(f"{images} of {source} must list strings such as '/CLASS/OBJECT/'. Replace it.")
        numbers: list[int | None] = [None] * len(paths)
        if labels in split_files:
            given = _parse_array(split_files[labels], f"{labels} of {source}")
            if given.shape != paths.shape or (given.size and given.dtype.kind not in "iu"):
                raise CapsIEError(f"{labels} of {source} must hold one integer for each entry of {images}. Replace it.")
            numbers = given.tolist()
        for path, label in zip(paths.astype(str).tolist(), numbers, strict=True):
            name = path.replace("\\", "/").strip("/")
            if name in listed:
                raise CapsIEError(f"The split files of {source} list {name} twice. Keep it in one place.")
            listed[name] = (split == "val", label)
    return listed


def catalogue_of(present: Collection[str], split_files: Mapping[str, bytes], source: Path) -> Catalogue:
    """The objects among those `present`, each named CLASS/OBJECT, in sorted order."""
    listed = listed_objects(split_files, source)
    splits = [split for split in ("train", "val") if f"{split}_images.npy" in split_files]
    absent = sorted(set(listed).difference(present))
    if absent and len(absent) == len(listed):
        raise CapsIEError(
            f"{source} holds none of the objects that its split files list, such as {absent[0]}. "
            "Remove the split files, or put the right ones there."
        )
    if absent:
        logger.warning(
            f"{source} lacks {len(absent):,} of the {len(listed):,} objects in its split files, such as {absent[0]}. "
            "They are left out, so scores will not be those of the whole set."
        )
    names = sorted(name for name in present if name in listed or len(splits) < 2)
    if splits:  # with one split file, the other split is everything else
        validation = [listed[name][0] if name in listed else splits == ["train"] for name in names]
    else:
        validation = held_out(names).tolist()
        logger.warning(
            f"{source} has no split files, so it is split by object with a fixed seed: "
            f"{sum(validation):,} of {len(names):,} objects are for validation."
        )
    class_of = {name: name.partition("/")[0] for name in (*names, *listed)}
    label_of: dict[str, int] = {}
    folder_of: dict[int, str] = {}
    for name, label in ((name, label) for name, (_, label) in listed.items() if label is not None):
        folder = class_of[name]
        if label_of.setdefault(folder, label) != label or folder_of.setdefault(label, folder) != folder:
            raise CapsIEError(
                f"The split files of {source} give {name} the label {label}, which does not go with its folder. "
                "Keep one folder for each class, or remove the *_labels.npy files."
            )
    classes = sorted(set(class_of.values()) - {UNLABELLED})
    rank = {name: label for label, name in enumerate(classes)}
    return Catalogue(names, classes, [rank.get(class_of[name], -1) for name in names], validation)


def _parse_array(content: bytes, name: str) -> np.ndarray:
    try:
        return np.asarray(np.lib.format.read_array(io.BytesIO(content), allow_pickle=False))
    except Exception as error:  # a damaged header raises anything from SyntaxError to MemoryError
        raise CapsIEError(f"{name} is truncated, or is no plain .npy array ({error}). Copy it again.") from None
