"""`capsie embed`"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from capsie_hub.commands.bulk import encode_files
from capsie_hub.errors import CapsIEError
from capsie_hub.model import CapsIE
from capsie_hub.precision import Precision
from capsie_hub.store.files import atomic_path, refuse_existing

FORMAT_VERSION = 1


def embed(
    images: list[Path],
    /,
    *,
    out: Path,
    model: str = "capsie-32",
    device: str = "cpu",
    batch_size: int = 64,
    precision: Precision = "full",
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
        skip_unreadable: List damaged and non-image files and go on, instead of stopping.
        overwrite: Replace the output if it exists.
    """
    if out.suffix not in (".npz", ".safetensors") or out.is_dir():
        raise CapsIEError(f"--out is {out}; it must be a file whose name ends in .npz or .safetensors.")
    if not overwrite:
        refuse_existing(out)
    loaded = CapsIE.from_pretrained(model, device=device)
    with atomic_path(out) as partial:  # first, so that a place that cannot be written fails before the work
        names, encoding = encode_files(
            loaded, images, skip_unreadable=skip_unreadable, batch_size=batch_size, precision=precision
        )
        arrays = {
            name: values.contiguous().numpy() for name, values in encoding._asdict().items() if values is not None
        }
        _write(partial, arrays, {"format_version": FORMAT_VERSION, "model": model, "names": names})
    print(f"Wrote {out}: " + ", ".join(f"{name} {values.shape}" for name, values in arrays.items()))


def _write(path: Path, arrays: Mapping[str, np.ndarray], fields: Mapping[str, Any]) -> None:
    if path.suffix == ".npz":
        np.savez(path, **{**arrays, **fields})
        return
    try:
        save_file(dict(arrays), path, metadata={"capsie": json.dumps(fields)})
    except SafetensorError as error:
        raise OSError(
            f"Could not write in {path.parent} ({error}). Check the free space; for over 100 MB of names, use .npz."
        ) from None
