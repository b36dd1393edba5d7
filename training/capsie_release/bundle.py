"""The files that ship inside capsie_hub."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from capsie_hub import CapsIE, list_models
from capsie_hub.images.fit import fit_image
from capsie_hub.samples import load_samples
from capsie_hub.store.files import atomic_path, write_text
from capsie_hub.store.storage import reduce_precision, write_manifest, write_tensors
from capsie_train.render.live import open_meshes

ENCODER_FILE = "encoder.safetensors"
SAMPLE_SIZE = 128

# Held-out CC0 models, chosen for being easy to recognise and before any was scored.
SAMPLE_OBJECTS = {
    "chair": "Living_room/blendswap-cc-0-antiqueChair",
    "football-table": "Miscellaneous/blendswap-cc-0-table_football",
    "fan": "Miscellaneous/blendswap-cc-0-tableFan",
    "scissors": "Office/blendswap-cc-0-cissors_swap",
}


def write_weights(models: Sequence[CapsIE], folder: Path) -> None:
    """Models that share an encoder, as int8: one file for the encoder, and a config and a head for each."""

    def write(name: str, model: CapsIE, *, encoder: bool) -> dict[str, str]:
        part = {key: value for key, value in model.state_dict().items() if key.startswith("encoder.") == encoder}
        with atomic_path(folder / name) as partial:
            return {name: write_tensors(partial, reduce_precision(part, "int8"))}

    shared = write(ENCODER_FILE, models[0], encoder=True)
    for model in models:
        name = f"capsie-{model.config.capsules}"
        head = write(f"{name}.safetensors", model, encoder=False)
        write_manifest(folder / f"{name}.json", "model", {"model": model.config.to_dict()}, shared | head)


def write_golden(path: Path) -> None:
    """The bundled models' outputs on a few pictures. These are stored as pixels, since JPEG decoders differ."""
    arrays = {}
    for name in list_models():
        model = CapsIE.from_pretrained(name)
        pictures = [Image.fromarray(sample.images[0]) for sample in load_samples().values()]
        arrays["images"] = np.stack([fit_image(picture, model.config.image_size) for picture in pictures])
        arrays |= {f"{name}/{key}": value.numpy() for key, value in model.encode(arrays["images"])._asdict().items()}
    with atomic_path(path) as partial, partial.open("wb") as file:
        np.savez_compressed(file, **arrays)  # type: ignore[arg-type]


def write_samples(furniture: Path, folder: Path) -> None:
    held_out, described = open_meshes(furniture, "val", image_size=SAMPLE_SIZE), {}
    for name, source in SAMPLE_OBJECTS.items():
        index = list(held_out.names).index(source)
        views, credit = held_out.read(index), held_out.entries[index].credit
        with atomic_path(folder / f"{name}.jpg") as partial:
            Image.fromarray(views.images.reshape(-1, SAMPLE_SIZE, 3)).save(partial, quality=88, optimize=True)
        rotations = views.rotations.astype(float).round(6).tolist()
        described[name] = {"source": source, "credit": credit and vars(credit), "rotations": rotations}
    write_text(folder / "objects.json", json.dumps(described) + "\n")
