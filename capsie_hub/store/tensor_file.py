"""One safetensors file, held open so that a later save cannot change what is read from it."""

import weakref
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from capsie_hub.errors import CapsIEError
from capsie_hub.store.files import sha256_of_open

RESTORE = "Copy or download it again."
SCALE_SUFFIX = ":scale"  # marks the factors that turn an int8 tensor back into floats


class TensorFile:
    def __init__(self, path: Path, checksum: str) -> None:
        if not path.is_file():
            raise FileNotFoundError(f"{path} is missing, though the config lists it. Copy the whole folder again.")
        refuse_outside_link(path)
        self._path = path
        self._checksum = checksum
        self._bytes = path.open("rb")
        weakref.finalize(self, self._bytes.close)
        if self._bytes.read(32).startswith(b"version https://git-lfs"):
            raise CapsIEError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository.")
        try:
            self._tensors = safe_open(path, "pt")
        except SafetensorError as error:
            raise CapsIEError(f"{path} is truncated or is no safetensors file ({error}). {RESTORE}") from None
        self.shapes = {name: self._tensors.get_slice(name).get_shape() for name in self._tensors.keys()}  # noqa: SIM118

    def read(self) -> dict[str, Tensor]:
        """The tensors, with those in int8 as float32."""
        if sha256_of_open(self._bytes) != self._checksum:
            raise CapsIEError(f"{self._path} does not match its checksum: it changed after it was saved. {RESTORE}")
        return {name: self._tensor(name) for name in self.shapes if not name.endswith(SCALE_SUFFIX)}

    def _tensor(self, name: str) -> Tensor:
        tensor = self._tensors.get_tensor(name)
        if (scale_shape := self.shapes.get(name + SCALE_SUFFIX)) is None:
            if tensor.dtype == torch.int8:
                raise CapsIEError(f"{name} in {self._path} is int8, and its scale is missing. {RESTORE}")
            return tensor
        if scale_shape != [*tensor.shape[:1], *[1] * (tensor.ndim - 1)]:
            raise CapsIEError(f"The scale of {name} in {self._path} has the wrong shape. {RESTORE}")
        return tensor.float() * self._tensors.get_tensor(name + SCALE_SUFFIX)


def refuse_outside_link(path: Path) -> None:
    folder = path.parent.resolve()
    allowed = [folder]
    if folder.parent.name == "snapshots":  # the Hub's cache links each file of a snapshot to a blob
        allowed += [folder.parents[1] / "blobs", *(root / "blobs" for root in folder.parents[2:3])]
    if not any(path.resolve().is_relative_to(root) for root in allowed):
        raise CapsIEError(f"{path} links to a file outside its folder. Replace the link with a copy of the file.")
