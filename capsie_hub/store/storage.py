"""The folder that holds a model, a gallery or a probe: `config.json`, and the safetensors files that it lists.

Replacing `config.json` is the one step that makes a save count, so a crash leaves the old contents or the new.
Writers take turns. Readers take no lock and write nothing: no file changes while the current config lists it, so
files that were opened while one config was in place belong together.
"""

import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from capsie_hub.errors import CapsIEError, refuse_newer_format
from capsie_hub.store.files import atomic_path, locked, refuse_existing, refuse_other_kind, sha256, write_text
from capsie_hub.store.tensor_file import RESTORE, SCALE_SUFFIX, TensorFile, refuse_outside_link
from capsie_hub.store.zoo import Backbone

FORMAT_VERSION = 1
LATER_VERSIONS = {"gallery": 2, "probe": 3}
CONFIG_NAME = "config.json"
MAX_MODEL_CONFIG_BYTES = 1 << 20
MAX_CONFIG_BYTES = 1 << 30  # a gallery's config holds its keys, and a probe's its classes

Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Manifest:
    path: Path
    fields: dict[str, Any]
    files: Sequence[TensorFile] = ()
    backbone: Backbone | None = None  # only the zoo's records set this, so no stored config can start a download

    @property
    def checksums(self) -> dict[str, str]:
        """Of all the weights, whether stored or downloaded."""
        return self.fields["files"] | ({self.backbone.repo_id: self.backbone.sha256} if self.backbone else {})

    def field(self, name: str, kind: type) -> Any:
        if not isinstance(self.fields.get(name), kind):
            raise CapsIEError(f"{self.path} is damaged: {name!r} is missing or is no {kind.__name__}. {RESTORE}")
        return self.fields[name]


def write_folder(
    folder: str | Path, kind: str, fields: Mapping[str, Any], tensors: Mapping[str, Tensor], *, overwrite: bool = False
) -> Path:
    folder = Path(folder).expanduser()
    json.dumps(fields)  # fail before anything is written
    tensors = {name.replace("._orig_mod.", "."): tensor for name, tensor in tensors.items()}  # parts that are compiled
    with locked(folder / ".folder", folder):
        check_destination(folder, kind, overwrite=overwrite)
        if (folder / CONFIG_NAME).exists():
            _replace_contents(folder, kind, fields, tensors)
            return folder
        config, weights, _ = _members(folder, kind)
        with atomic_path(weights) as partial:
            checksum = write_tensors(partial, tensors)
            # Weights without a config are either what an interrupted save of this left, or somebody else's.
            if not overwrite and weights.exists() and sha256(weights) != checksum:
                refuse_existing(weights)
        write_manifest(config, kind, fields, {weights.name: checksum})
    return folder


def check_destination(folder: Path, kind: str, *, overwrite: bool) -> None:
    """Refuse a folder that `write_folder` would refuse, so that a command can do so before its work."""
    members = _members(folder.expanduser(), kind)
    config = members[0]
    if link := next((path for path in members if path.is_symlink()), None):
        raise FileExistsError(f"{link} is a link to a file that may be shared. Remove it, or choose another folder.")
    if not overwrite:
        refuse_existing(config)
    refuse_other_kind(config, kind)


def _members(folder: Path, kind: str) -> tuple[Path, Path, Path]:
    """The config, the weights, and the spare name that the weights have during a save."""
    return folder / CONFIG_NAME, folder / f"{kind}.safetensors", folder / f"{kind}.next.safetensors"


def _replace_contents(folder: Path, kind: str, fields: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """The old config must stay valid until the new one replaces it, so the new weights first go by the unused name."""
    config, weights, spare = _members(folder, kind)
    was_interrupted = spare.exists() and spare.name.encode() in config.read_bytes()
    used, unused = (spare, weights) if was_interrupted else (weights, spare)
    with atomic_path(unused, mode_of=used) as partial:
        checksum = write_tensors(partial, tensors)
    write_manifest(config, kind, fields, {unused.name: checksum})
    if unused == spare:
        weights.unlink(missing_ok=True)
        with atomic_path(weights, mode_of=spare) as partial:
            shutil.copyfile(spare, partial)
        write_manifest(config, kind, fields, {weights.name: checksum})
    spare.unlink()


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> str:
    """Write a safetensors file, at a path from `atomic_path`, and return its checksum."""
    save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, path)
    return sha256(path)


def write_manifest(path: Path, kind: str, fields: Mapping[str, Any], checksums: Mapping[str, str]) -> None:
    version = LATER_VERSIONS.get(kind, FORMAT_VERSION)
    manifest = {"format": f"capsie-{kind}", "format_version": version, **fields, "files": checksums}
    write_text(path, json.dumps(manifest, indent=2) + "\n")


def read_manifest(folder: str | Path, kind: str, *, name: str = CONFIG_NAME) -> Manifest:
    """The config with its files open: those of one save, even while another is under way."""
    path = Path(folder).expanduser() / name
    if not path.is_file():
        raise FileNotFoundError(f"{folder} holds no {name}, so it is no saved {kind}. Pass the folder that does.")
    refuse_outside_link(path)
    while True:
        with path.open("rb") as config:  # held open, so that no later config can take its place on the disk
            try:
                manifest = read_config(path, kind)
                files = [TensorFile(path.with_name(file), checksum) for file, checksum in manifest.checksums.items()]
            except (CapsIEError, OSError, RuntimeError):
                if os.path.samestat(os.fstat(config.fileno()), path.stat()):
                    raise
            else:
                if os.path.samestat(os.fstat(config.fileno()), path.stat()):
                    return Manifest(path, manifest.fields, files)


def read_config(path: Path, kind: str) -> Manifest:
    """The checked config alone, without its files."""
    if path.stat().st_size > (limit := MAX_MODEL_CONFIG_BYTES if kind == "model" else MAX_CONFIG_BYTES):
        raise CapsIEError(f"{path} is over {limit >> 20} MB, too large for a {kind}'s config. Check the folder.")
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CapsIEError(f"{path} is not valid JSON ({error}). {RESTORE}") from None
    found = fields.get("format") if isinstance(fields, dict) else None
    if found != f"capsie-{kind}":
        held = f"a {found}" if isinstance(found, str) and found.startswith("capsie-") else "something else"
        raise CapsIEError(
            f"{path} describes {held}, not a capsie-{kind}. Pass the folder that the {kind} was saved to."
        )
    manifest = Manifest(path, fields)
    refuse_newer_format(path, manifest.field("format_version", int), LATER_VERSIONS.get(kind, FORMAT_VERSION))
    for file in manifest.field("files", dict):
        if not re.fullmatch(r"\w[\w.-]*\.safetensors", file):
            raise CapsIEError(f"{path} lists {file!r}. Only .safetensors files in its own folder are allowed.")
    return manifest


def read_tensors(manifest: Manifest, expected: Shapes) -> dict[str, Tensor]:
    """Exactly the expected tensors, checked before any is loaded. A later file overrides an earlier one.

    Only an earlier file may hold others too, which are those of layers that the last one has replaced.
    """
    scales = {name + SCALE_SUFFIX for name, shape in expected.items() if len(shape) >= 2}
    shapes = {
        name: shape
        for file in manifest.files
        for name, shape in file.shapes.items()
        if name in expected or (file is manifest.files[-1] and name not in scales)
    }
    if problems := describe_mismatch(shapes, expected):
        raise CapsIEError(f"The tensors in {manifest.path.parent} do not fit its config: {problems}. {RESTORE}")
    return {name: tensor for file in manifest.files for name, tensor in file.read().items() if name in expected}


def describe_mismatch(found: Shapes, expected: Shapes) -> str:
    """What is missing, extra or of the wrong shape; empty if nothing is."""
    problems = {
        "missing": [name for name in expected if name not in found],
        "extra": [name for name in found if name not in expected],
        "wrong shape": [
            f"{name} {tuple(found[name])} for {tuple(shape)}"
            for name, shape in expected.items()
            if name in found and tuple(found[name]) != tuple(shape)
        ],
    }
    return "; ".join(
        f"{problem}: {', '.join(names[:4])}" + (f" and {len(names) - 4} more" if len(names) > 4 else "")
        for problem, names in problems.items()
        if names
    )


def reduce_precision(tensors: Mapping[str, Tensor], dtype: str) -> dict[str, Tensor]:
    """Weight matrices as "float16", or as "int8" with a scale for each row. Vectors are small and stay as they are."""
    if dtype not in ("float32", "float16", "int8"):
        raise CapsIEError(f"dtype is {dtype!r}; choose 'float32', 'float16' or 'int8'.")
    stored = dict(tensors)
    for name, tensor in tensors.items():
        if tensor.ndim < 2 or not tensor.is_floating_point():
            continue
        if dtype == "int8":
            scale = tensor.float().abs().amax(tuple(range(1, tensor.ndim)), keepdim=True).clamp_min(1e-30) / 127
            stored[name] = (tensor / scale).round().to(torch.int8)
            stored[name + SCALE_SUFFIX] = scale
        else:
            stored[name] = tensor.to(getattr(torch, dtype))
    return stored
