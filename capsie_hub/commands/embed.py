"""`capsie embed`"""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from capsie_hub.errors import CapsIEError, refuse_newer_format
from capsie_hub.store.files import atomic_path, refuse_existing
from capsie_hub.store.zoo import DEFAULT_MODEL, stored_name

FORMAT_VERSION = 1
SUFFIXES = (".npz", ".safetensors")
MAX_HEADER_BYTES = 99_000_000  # of a safetensors file, less room for the arrays' shapes


def embed(
    images: list[Path],
    /,
    *,
    out: Path,
    model: str = DEFAULT_MODEL,
    device: str = "cpu",
    batch_size: int = 64,
    precision: Literal["full", "fast"] = "full",
    crop: bool = False,
    skip_unreadable: bool = False,
    overwrite: bool = False,
) -> None:
    """Write the embedding, activations and poses of images, with their file names.

    Args:
        images: Image files, or folders to read with their subfolders.
        out: The file to write: .npz or .safetensors.
        model: A zoo name, a folder or a Hub id.
        device: Such as cpu, cuda or auto.
        batch_size: Images in one pass of the model.
        precision: fast uses bf16 or fp16 where the hardware has it.
        crop: Find the object in each picture and crop to it. The model must have geometric votes.
        skip_unreadable: Report and skip files that are damaged or are not images, instead of stopping.
        overwrite: Replace an earlier output of this command.
    """
    from capsie_hub.commands.bulk import read_files
    from capsie_hub.model import CapsIE

    if out.suffix not in SUFFIXES or out.is_dir():
        raise CapsIEError(f"--out is {out}; it must be a file whose name ends in .npz or .safetensors.")
    if not overwrite:
        refuse_existing(out)
    elif _holds_other_arrays(out):
        raise FileExistsError(f"{out} holds arrays that `capsie embed` did not write. Choose another --out.")
    loaded = CapsIE.from_pretrained(model, device=device)
    with atomic_path(out, overwrite=overwrite) as partial:  # first, so that an unwritable place fails before the work
        names, pixels = read_files(loaded, images, skip_unreadable=skip_unreadable, crop=crop, batch_size=batch_size)
        encoding = loaded.encode(pixels, batch_size=batch_size, precision=precision)
        arrays = {name: rows.contiguous().numpy() for name, rows in encoding._asdict().items() if rows is not None}
        _write(partial, arrays, {"format_version": FORMAT_VERSION, "model": loaded.name, "names": names})
    shapes = ", ".join(f"{name} {values.shape}" for name, values in arrays.items())
    print(f"Wrote {out} with {loaded.name}: {shapes}")


def read_embedded(path: Path) -> tuple[list[str], str, dict[str, np.ndarray]]:
    """The images' names, the model's name and the arrays that `embed` wrote."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. Give one that `capsie embed` wrote.")
    try:
        if path.suffix == ".npz":
            with np.load(path) as archive:
                arrays = dict(archive)
            fields = {name: arrays.pop(name).tolist() for name in ("format_version", "model", "names")}
        else:
            with safe_open(path, "np") as file:
                fields = json.loads(file.metadata()["capsie"])
            arrays = load_file(path)
        version, model, names = int(fields["format_version"]), str(fields["model"]), [*map(str, fields["names"])]
        is_whole = "embedding" in arrays and all(len(values) == len(names) for values in arrays.values())
    except (ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile, SafetensorError):
        version, is_whole = FORMAT_VERSION, False
    refuse_newer_format(path, version, FORMAT_VERSION)
    if not is_whole:
        raise CapsIEError(f"{path} is damaged, or `capsie embed` did not write it. Run that command again.")
    return names, stored_name(model), arrays


def _write(path: Path, arrays: Mapping[str, np.ndarray], fields: Mapping[str, Any]) -> None:
    if path.suffix == ".npz":
        np.savez(path, **{**arrays, **fields})
        return
    metadata = {"capsie": json.dumps(fields)}
    if len(json.dumps(metadata)) > MAX_HEADER_BYTES:
        raise CapsIEError("The file names take more than the 100 MB that a .safetensors file has for them. Use .npz.")
    save_file(dict(arrays), path, metadata=metadata)


def _holds_other_arrays(path: Path) -> bool:
    """Such as a model's weights. A damaged or empty file holds none."""
    try:
        if path.suffix == ".npz":
            with zipfile.ZipFile(path) as archive:
                return not {"format_version.npy", "names.npy"} <= set(archive.namelist())
        with safe_open(path, "np") as file:
            return "capsie" not in (file.metadata() or {})
    except (OSError, zipfile.BadZipFile, SafetensorError):
        return False
