"""Features on disk, under a key of the weights and the data: a .npy file for each array, filled by all ranks."""

import hashlib
import math
import shutil
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from torch import nn

from capsie_hub import CapsIE, CapsIEError, ModelConfig
from capsie_hub.config import EARLIER_DEFAULTS
from capsie_hub.layers.encoders import backbones
from capsie_hub.matching.running import in_eval_mode
from capsie_hub.probe.features import features_from
from capsie_hub.store.files import atomic_path, cache_folder, explained_write, sha256, write_text
from capsie_train.data.views.fingerprints import fingerprint_of
from capsie_train.data.views.view_set import ViewSet
from capsie_train.distributed import World
from capsie_train.evaluation.features.extraction import (
    Features,
    array_shapes,
    encode_objects,
    stored_dtype,
    stored_rows,
)

CACHE_VERSION = 1  # part of the key, so other versions' files are never read
ALWAYS_IN_KEY = """encoder image_size resize mean std projector projector_width capsules pose_size primary_kernel
    routing standardize_poses predictor transformation frame""".split()  # noqa: SIM905
MOST_SHARED_BYTES = 1e9  # of the encoder's maps of one set. The heads' features of it are held in memory
ENCODER_FIELDS = ("encoder", "blocks", "image_size", "full_positions", "map_size", "resize", "mean", "std")


def model_key(model: CapsIE) -> str:
    """Scores record it, so a setting that was added later counts only where it changes the network."""
    config = model.config
    is_routed = config.routed_activations and config.projector == "geometric"
    settings = config.to_dict() | {"full_positions": config.encoder_size is None, "routed_activations": is_routed}
    defaults = ModelConfig().to_dict() | EARLIER_DEFAULTS
    kept = {name: value for name, value in settings.items() if name in ALWAYS_IN_KEY or value != defaults[name]}
    return fingerprint_of(kept, weights_key(model))


def weights_key(network: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in network.state_dict().items():
        digest.update(name.encode() + tensor.float().cpu().numpy().tobytes())
    return digest.hexdigest()


def cached_features(
    model: CapsIE, views: ViewSet, names: Collection[str], world: World, *, workers: int = 0
) -> Features:
    """Every rank must call this. The encoder runs only if an array is missing or damaged."""
    folder = cache_folder() / "features" / fingerprint_of(CACHE_VERSION, model_key(model), views.fingerprint)
    shapes = {name: (int(views.view_counts.sum()), *shape) for name, shape in array_shapes(model, names).items()}
    paths = {name: folder / f"{name}.npy" for name in shapes}
    with ExitStack() as stack:
        partials = {}
        if world.is_first:
            missing = {name: shape for name, shape in shapes.items() if not _is_intact(paths[name], shape)}
            _check_space(folder, missing)
            for name, shape in sorted(missing.items()):  # every process takes the locks in one order
                partials[name] = stack.enter_context(atomic_path(paths[name]))
                np.lib.format.open_memmap(partials[name], "w+", stored_dtype(name), shape)
        if partials := world.from_first(partials):
            _write_share(model, views, partials, world, workers)
        world.barrier()
        if world.is_first:
            for name, partial in partials.items():
                write_text(paths[name].with_suffix(".sha256"), sha256(partial))
    world.barrier()  # the files now have their final names
    return Features(views, {name: np.load(path, mmap_mode="r") for name, path in paths.items() if world.is_first})


def shares_encoder(model: CapsIE, views: ViewSet) -> bool:
    return 4 * model.map_shape.numel() * int(views.view_counts.sum()) <= MOST_SHARED_BYTES


@torch.no_grad()
def from_shared_encoder(
    model: CapsIE, views: ViewSet, names: Collection[str], world: World, *, workers: int = 0
) -> Features:
    """As `cached_features`, but a frozen encoder runs once for all the models that share it."""
    # A model with no head, whose key in the cache is the same whatever head the encoder had.
    settings = {name: getattr(model.config, name) for name in ENCODER_FIELDS}
    with torch.device("meta"):
        bare = CapsIE(ModelConfig(projector="none", predictor="none", **settings))
    for part in ("encoder", "pixel_mean", "pixel_std"):
        setattr(bare, part, getattr(model, part))
    encoded = cached_features(bare, views, backbones.Features._fields, world, workers=workers)
    if not world.is_first:
        return encoded
    model = in_eval_mode(model)
    objects = []
    for index, owner in enumerate(views.names):
        parts = (encoded.take(name, encoded.rows_of(index)).to(model.device) for name in backbones.Features._fields)
        objects.append(stored_rows([features_from(model, backbones.Features._make(parts), names)], owner))
    arrays = {name: np.concatenate([rows[name] for rows in objects]) for name in objects[0]}
    return Features(views, arrays | {name: encoded.arrays[name] for name in ("rotations", "latents")})


def _is_intact(path: Path, shape: tuple[int, ...]) -> bool:
    try:
        is_unchanged = path.with_suffix(".sha256").read_bytes() == sha256(path).encode()
        return is_unchanged and np.load(path, mmap_mode="r").shape == shape
    except OSError:
        return False


def _check_space(folder: Path, shapes: dict[str, tuple[int, ...]]) -> None:
    with explained_write(folder, folder):
        folder.mkdir(parents=True, exist_ok=True)
    needed = sum(math.prod(shape) * stored_dtype(name).itemsize for name, shape in shapes.items())
    if needed > (free := shutil.disk_usage(folder).free):
        raise CapsIEError(
            f"The features need {needed / 1e9:.1f} GB in {folder.parent}, which has {free / 1e9:.1f} GB free. Point "
            "CAPSIE_CACHE at a larger disk, or leave out the largest with --skip classification/capsule-head."
        )


def _write_share(model: CapsIE, views: ViewSet, paths: dict[str, Path], world: World, workers: int) -> None:
    """Plain writes to a range of its own: unlike a shared mapping, that is safe on a network file system."""
    if not all(path.exists() for path in paths.values()):
        raise CapsIEError(f"Rank {world.rank} cannot see {cache_folder()}. Point CAPSIE_CACHE at a shared folder.")
    objects = world.share(len(views))
    first_row = int(views.view_counts[: objects.start].sum())
    with ExitStack() as stack:
        files = {name: stack.enter_context(path.open("r+b")) for name, path in paths.items()}
        for name, file in files.items():
            array = np.load(paths[name], mmap_mode="r")
            file.seek(array.offset + first_row * array[0].nbytes)
            del array
        for rows in encode_objects(model, views, objects, list(paths), workers=workers, progress=world.is_first):
            for name, file in files.items():
                file.write(rows[name].tobytes())
