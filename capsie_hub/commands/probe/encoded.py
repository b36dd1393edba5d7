"""Features from a file of `capsie embed`, in place of images."""

from collections.abc import Sequence
from pathlib import Path

import torch

from capsie_hub.commands.bulk import note
from capsie_hub.commands.embed import read_embedded
from capsie_hub.errors import CapsIEError
from capsie_hub.model import CapsIE, Encoding
from capsie_hub.store.registry import find_model
from capsie_hub.store.zoo import ZOO

TOLERANCE = 0.1  # of an output's length: more than --precision fast changes it


def stored_encoding(
    path: Path, model: CapsIE, *, crop: bool, files: Sequence[Path] | None = None
) -> tuple[list[str], Encoding]:
    """The names and rows of `files`, or else all of them. One image is encoded again, to check the model."""
    names, source, arrays = read_embedded(path)
    rows = range(len(names)) if files is None else _rows_of(files, names, path)
    names = [names[row] for row in rows]
    encoding = Encoding._make(
        torch.tensor(arrays[name][list(rows)]) if name in arrays else None for name in Encoding._fields
    )
    pictures = enumerate(map(Path, names) if files is None else files)
    if (found := next(((row, file) for row, file in pictures if file.is_file()), None)) is None:
        if source not in ZOO:
            note(f"Warning: no image of {path} is here, so nothing checks that its model, {source}, is the probe's.")
        elif not _has_weights_of(model, source):
            raise CapsIEError(f"{path} was written with --model {source}, which is not this model. Use it for both.")
        return names, encoding
    row, file = found
    for stored, fresh in zip(encoding, model.encode(file, crop=crop), strict=True):
        if not _are_alike(stored if stored is None else stored[row], fresh if fresh is None else fresh[0]):
            raise CapsIEError(
                f"{path} was written with --model {source}, and its features of {file} are not those of this model. "
                "Use the same model and --crop for both, or run `capsie embed` again if the image has changed."
            )
    return names, encoding


def _has_weights_of(model: CapsIE, zoo_name: str) -> bool:
    state = model.state_dict()
    own = find_model(zoo_name).files[-1].read()
    return all(name in state and _are_alike(own[name].float(), state[name].float().cpu()) for name in own)


def _rows_of(files: Sequence[Path], names: list[str], path: Path) -> list[int]:
    """The names count from where `capsie embed` ran, which is most likely here or beside its output."""
    rows = {(folder / name).resolve(): row for folder in (path.parent, Path()) for row, name in enumerate(names)}
    if missing := [file for file in files if file.resolve() not in rows]:
        raise CapsIEError(
            f"{path} lacks {len(missing)} of the images, such as {missing[0]}. "
            "Run `capsie embed` on all of them, from this folder."
        )
    return [rows[file.resolve()] for file in files]


def _are_alike(stored: torch.Tensor | None, fresh: torch.Tensor | None) -> bool:
    if stored is None or fresh is None:
        return stored is fresh
    return stored.shape == fresh.shape and bool((stored - fresh).norm() <= TOLERANCE * fresh.norm())
