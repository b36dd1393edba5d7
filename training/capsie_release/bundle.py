"""From a finished run to the files that ship inside capsie_hub."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from capsie_hub import CapsIE, CapsIEError
from capsie_hub.images.fit import fit_image
from capsie_hub.samples import load_samples
from capsie_hub.store.backbones import backbone_weights
from capsie_hub.store.checkpoint import ENCODER
from capsie_hub.store.files import atomic_path, refuse_existing, sha256
from capsie_hub.store.storage import reduce_precision, write_manifest, write_tensors
from capsie_hub.store.tensor_file import TensorFile
from capsie_hub.store.zoo import WEIGHTS_FOLDER, ZOO, Weights
from capsie_release.cards import read_results, write_results
from capsie_train.recipes import RECIPES
from capsie_train.run.export import models_in
from capsie_train.run.state import read_state

SMALLEST_REDUCED = 1 << 14  # values; smaller tensors stay float32, since they take little space
OF_ONE_RUN = ("steps", "warmup", "seed", "precision", "int8_encoder", "grows_from", "encoder_weights")
GOLDEN_FOLDER = Path(__file__).parents[2] / "tests/fixtures"


def bundle(run: Path, recipe: str, /, *, continued: bool = False, overwrite: bool = False) -> None:
    """Bundle the models of a finished run in this checkout, with their golden outputs for the tests.

    Args:
        run: The run's folder.
        recipe: The recipe that it followed, which the models' records in capsie_hub/store/zoo.py name.
        continued: The run is the last of several that took the recipe's steps between them. Say so in the card.
        overwrite: Replace the bundled weights, and drop their scores.
    """
    records = [weights for weights in ZOO.values() if weights.recipe == recipe]
    state = read_state(run)
    if not records or state["step"] < state["steps"]:
        raise CapsIEError(f"{run} must be finished, and a record of the zoo must name the recipe {recipe!r}.")
    settings = RECIPES[recipe].to_dict()
    excused = {key: settings[key] for key in OF_ONE_RUN if continued}
    if differences := RECIPES[recipe].differences(state["recipe"] | excused):
        raise CapsIEError(f"{run} did not follow `{recipe}` ({'; '.join(differences)}). Bring the two in line.")
    if not overwrite:
        refuse_existing(WEIGHTS_FOLDER / f"{records[0].name}.json")
    write_weights(dict(zip(records, models_in(state), strict=True)), WEIGHTS_FOLDER)
    write_golden(records, GOLDEN_FOLDER / f"{recipe}-golden.npz")
    write_results(read_results() | {weights.name: {"recipe": settings} for weights in records})
    inputs = state["inputs"]
    print(f"For the card: {state['seconds'] / 60:.0f} minutes on {inputs['objects']:,} objects of {inputs['data']}.")


def write_weights(models: Mapping[Weights, CapsIE], folder: Path) -> None:
    """The configs and files of one run's models, which have the same bases. An own file holds what those do not."""
    first = next(iter(models))
    states = {weights: _bundled_tensors(weights, model) for weights, model in models.items()}
    inherited: dict[str, Tensor] = {}

    def write(file: str, tensors: Mapping[str, Tensor]) -> None:
        large = {name: tensor for name, tensor in tensors.items() if tensor.numel() >= SMALLEST_REDUCED}
        with atomic_path(folder / file) as partial:
            write_tensors(partial, {**tensors, **reduce_precision(large, first.dtype)})

    for base in first.files[:-1]:
        if base.endswith(f".{first.tag}.safetensors"):
            unshared = {name for state in states.values() for name in _changed(states[first], state)}
            held = {name: tensor for name, tensor in _changed(states[first], inherited).items() if name not in unshared}
            write(base, held)
        else:
            held = TensorFile(folder / base, sha256(folder / base)).read()
        inherited |= held
    for weights, model in models.items():
        write(weights.files[-1], _changed(states[weights], inherited))
        checksums = {file: sha256(folder / file) for file in weights.files}
        write_manifest(folder / f"{weights.name}.json", "model", {"model": model.config.to_dict()}, checksums)


def _bundled_tensors(weights: Weights, model: CapsIE) -> dict[str, Tensor]:
    """All but those of an encoder that is downloaded."""
    state = model.state_dict()
    if weights.backbone:
        for name, tensor in backbone_weights(weights.backbone, model.config.encoder_size).items():
            if not torch.allclose(state.pop(ENCODER + name), tensor, atol=1e-5):
                raise CapsIEError(f"{name} is not {weights.backbone.repo_id}'s. Train with the whole encoder frozen.")
    return state


def _changed(tensors: Mapping[str, Tensor], base: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors that `base` lacks, or holds with other values."""
    return {
        name: tensor
        for name, tensor in tensors.items()
        if name not in base or not torch.equal(tensor, base[name].to(tensor.dtype))
    }


def write_golden(records: list[Weights], path: Path) -> None:
    """Zoo models' outputs on a few pictures. These are stored as pixels, since JPEG decoders differ."""
    arrays = {}
    for name in (weights.name for weights in records):
        model = CapsIE.from_pretrained(name)
        pictures = [Image.fromarray(sample.images[0]) for sample in load_samples().values()]
        arrays["images"] = np.stack([fit_image(picture, model.config.image_size) for picture in pictures])
        arrays |= {f"{name}/{key}": value.numpy() for key, value in model.encode(arrays["images"])._asdict().items()}
    with atomic_path(path) as partial, partial.open("wb") as file:
        np.savez_compressed(file, **arrays)  # type: ignore[arg-type]
