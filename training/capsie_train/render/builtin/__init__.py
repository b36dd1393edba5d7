"""Procedural objects, so that every task runs with no download."""

import zlib

import numpy as np

from capsie_hub.errors import CapsIEError
from capsie_train.render.builtin import animals, furniture, household, vehicles
from capsie_train.render.builtin.sketch import Sketch
from capsie_train.render.mesh import Mesh

_BUILDERS = {
    builder.__name__: builder
    for group in (
        (animals.bird, animals.cow, animals.dog, animals.elephant, animals.fish, animals.horse),
        (furniture.bed, furniture.bookcase, furniture.chair, furniture.desk, furniture.lamp, furniture.piano),
        (furniture.sofa, household.boot, household.camera, household.guitar, household.hammer, household.house),
        (household.laptop, household.mug, household.teapot, household.watering_can, vehicles.airplane),
        (vehicles.bicycle, vehicles.boat, vehicles.car, vehicles.helicopter, vehicles.locomotive, vehicles.truck),
    )
    for builder in group
}

CLASSES: tuple[str, ...] = tuple(sorted(_BUILDERS))


def build(class_name: str, seed: int) -> Mesh:
    """One object of a class. The seed decides its proportions, parts and colours."""
    if class_name not in _BUILDERS:
        raise CapsIEError(f"There is no built-in class {class_name!r}. Choose from: {', '.join(CLASSES)}.")
    if seed < 0:
        raise CapsIEError(f"The seed of a built-in object is {seed}. Give 0 or more.")
    sketch = Sketch(np.random.default_rng([zlib.crc32(class_name.encode()), seed]))
    _BUILDERS[class_name](sketch)
    return sketch.finish()
