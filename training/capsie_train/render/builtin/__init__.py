"""Procedural objects, so that every task runs with no download."""

import zlib

import numpy as np

from capsie_train.render.builtin import animals, furniture, household, shapes, vehicles
from capsie_train.render.builtin.sketch import Sketch
from capsie_train.render.mesh import Mesh

_OBJECTS = (
    *(animals.bird, animals.cow, animals.dog, animals.elephant, animals.fish, animals.horse),
    *(furniture.bed, furniture.bookcase, furniture.chair, furniture.desk, furniture.lamp, furniture.piano),
    *(furniture.sofa, household.boot, household.camera, household.guitar, household.hammer, household.house),
    *(household.laptop, household.mug, household.teapot, household.watering_can, vehicles.airplane),
    *(vehicles.bicycle, vehicles.boat, vehicles.car, vehicles.helicopter, vehicles.locomotive, vehicles.truck),
)
_SHAPES = (shapes.bottle, shapes.box, shapes.can, shapes.lump)
_BUILDERS = {builder.__name__: builder for builder in (*_OBJECTS, *_SHAPES)}

CLASSES = tuple(sorted(builder.__name__ for builder in _OBJECTS))
SHAPES = tuple(builder.__name__ for builder in _SHAPES)


def build(name: str, seed: int) -> Mesh:
    """One object of a class or a shape. The seed decides its proportions, parts and colours."""
    sketch = Sketch(np.random.default_rng([zlib.crc32(name.encode()), seed]))
    _BUILDERS[name](sketch)
    return sketch.finish()
