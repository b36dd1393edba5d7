"""The folder that holds a model, a gallery or a probe: `config.json`, and the safetensors files that it lists.

Replacing `config.json` is the one step that makes a save count, so a crash leaves the old contents or the new.
"""

import json
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from capsie_hub.errors import CapsIEError, refuse_newer_format
from capsie_hub.store.files import atomic_path, refuse_existing, sha256, write_text
from capsie_hub.store.zoo import Backbone

FORMAT_VERSION = 1
CONFIG_NAME = "config.json"
MAX_MODEL_CONFIG_BYTES = 1 << 20
MAX_CONFIG_BYTES = 1 << 30  # a gallery's config holds its keys, and a probe's its classes
SCALE_SUFFIX = ":scale"  # marks the factors that turn an int8 tensor back into floats
RESTORE = "Copy or download it again."

Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Manifest:
    path: Path
    fields: dict[str, Any]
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
    config, weights, spare = folder / CONFIG_NAME, folder / f"{kind}.safetensors", folder / f"{kind}.next.safetensors"
    if not overwrite:
        refuse_existing(config)
    json.dumps(fields)  # fail before anything is written
    tensors = {name.replace("._orig_mod.", "."): tensor for name, tensor in tensors.items()}  # parts that are compiled
    if not config.exists():
        with atomic_path(weights) as partial:
            checksum = write_tensors(partial, tensors)
            # Weights without a config are either what an interrupted save of this left, or somebody else's.
            if not overwrite and weights.exists() and sha256(weights) != checksum:
                refuse_existing(weights)
        write_manifest(config, kind, fields, {weights.name: checksum})
        return folder

    # The old config must stay valid until the new one replaces it, so the new weights first go by the unused name.
    first = weights if spare.name.encode() in config.read_bytes() else spare
    with atomic_path(first) as partial:
        checksum = write_tensors(partial, tensors)
    write_manifest(config, kind, fields, {first.name: checksum})
    if first == spare:
        weights.unlink(missing_ok=True)
        with atomic_path(weights) as partial:
            shutil.copyfile(spare, partial)
        write_manifest(config, kind, fields, {weights.name: checksum})
    spare.unlink(missing_ok=True)
    return folder


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> str:
    """Write a safetensors file and return its checksum."""
    try:
        save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, path)
    except SafetensorError as error:
        raise OSError(f"Could not write in {path.parent} ({error}). Check the free space.") from None
    return sha256(path)


def write_manifest(path: Path, kind: str, fields: Mapping[str, Any], checksums: Mapping[str, str]) -> None:
    manifest = {"format": f"capsie-{kind}", "format_version": FORMAT_VERSION, **fields, "files": checksums}
    write_text(path, json.dumps(manifest, indent=2) + "\n")


def read_manifest(folder: str | Path, kind: str, *, name: str = CONFIG_NAME) -> Manifest:
    path = Path(folder).expanduser() / name
    if not path.is_file():
        raise FileNotFoundError(f"{folder} holds no {name}, so it is no saved {kind}. Pass the folder that does.")
    _refuse_outside_link(path)
    if path.stat().st_size > (limit := MAX_MODEL_CONFIG_BYTES if kind == "model" else MAX_CONFIG_BYTES):
        raise CapsIEError(f"{path} is over {limit >> 20} MB, too large for a {kind}'s config. Check the folder.")
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CapsIEError(f"{path} is not valid JSON ({error}). {RESTORE}") from None
    found = fields.get("format") if isinstance(fields, dict) else None
    if found != f"capsie-{kind}":
        held = f"a {found}" if isinstance(found, str) and found.startswith("capsie-") else "something else"
        raise CapsIEError(f"{path} describes {held}, not a capsie-{kind}. Pass a folder that a {kind} was saved to.")
    manifest = Manifest(path, fields)
    refuse_newer_format(path, manifest.field("format_version", int), FORMAT_VERSION)
    for file in manifest.field("files", dict):
        if not re.fullmatch(r"\w[\w.-]*\.safetensors", file):
            raise CapsIEError(f"{path} lists {file!r}. Only .safetensors files in its own folder are allowed.")
    return manifest


def read_tensors(manifest: Manifest, expected: Shapes) -> dict[str, Tensor]:
    """Exactly the expected tensors, checked before any is loaded. int8 comes back as float32."""
    paths = [manifest.path.with_name(file) for file in manifest.fields["files"]]
    shapes = {name: shape for path in paths for name, shape in _stored_shapes(path).items()}
    scales = {name + SCALE_SUFFIX for name, shape in expected.items() if len(shape) >= 2}
    values = {name: shape for name, shape in shapes.items() if name not in scales}
    if problems := describe_mismatch(values, expected):
        raise CapsIEError(f"The tensors in {manifest.path.parent} do not fit its config: {problems}. {RESTORE}")
    tensors = {}
    for path in paths:
        if sha256(path) != manifest.checksums[path.name]:
            raise CapsIEError(f"{path} does not match its checksum: it changed after it was saved. {RESTORE}")
        with safe_open(path, "pt") as file:
            tensors.update({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
    for name in expected:
        if (scale := tensors.pop(name + SCALE_SUFFIX, None)) is not None:
            if scale.shape != (len(tensors[name]),) + (1,) * (tensors[name].ndim - 1):
                raise CapsIEError(f"The scale of {name} in {manifest.path.parent} has the wrong shape. {RESTORE}")
            tensors[name] = tensors[name].float() * scale
        elif tensors[name].dtype == torch.int8:
            raise CapsIEError(f"{name} in {manifest.path.parent} is int8, and its scale is missing. {RESTORE}")
    return tensors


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
            stored[name], stored[name + SCALE_SUFFIX] = (tensor / scale).round().to(torch.int8), scale
        else:
            stored[name] = tensor.to(getattr(torch, dtype))
    return stored


def _stored_shapes(path: Path) -> dict[str, list[int]]:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing, though the config lists it. Copy the whole folder again.")
    _refuse_outside_link(path)
    with path.open("rb") as start:
        if start.read(32).startswith(b"version https://git-lfs"):
            raise CapsIEError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository.")
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise CapsIEError(f"{path} is truncated or is no safetensors file ({error}). {RESTORE}") from None


def _refuse_outside_link(path: Path) -> None:
    folder = path.parent.resolve()
    allowed = [folder]
    if folder.parent.name == "snapshots":  # the Hub's cache links each file of a snapshot to a blob
        allowed += [folder.parents[1] / "blobs", *(root / "blobs" for root in folder.parents[2:3])]
    if not any(path.resolve().is_relative_to(root) for root in allowed):
        raise CapsIEError(f"{path} links to a file outside its folder. Replace the link with a copy of the file.")
