"""Sample views that ship with the package, of objects that the bundled models were never trained on.

They are the renderer's held-out views of the CC0 models that objects.json names, chosen before any was scored.
"""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from capsie_hub.images import read_image

SAMPLES_FOLDER = Path(__file__).with_name("sample_views")


class Sample(NamedTuple):
    images: np.ndarray  # (views, S, S, 3) uint8
    rotations: np.ndarray  # (views, 4) float32 xyzw, object to camera


def load_samples() -> dict[str, Sample]:
    """The views of each sample object, by its name."""
    samples = {}
    for name, entry in json.loads((SAMPLES_FOLDER / "objects.json").read_text(encoding="utf-8")).items():
        strip = np.array(read_image(SAMPLES_FOLDER / f"{name}.jpg"))  # the views, one below the other
        size = strip.shape[1]
        samples[name] = Sample(strip.reshape(-1, size, size, 3), np.array(entry["rotations"], dtype=np.float32))
    return samples
