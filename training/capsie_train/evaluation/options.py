"""What an evaluation scores, and how much data and training it uses."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
from tyro.conf import DisallowNone

from capsie_train.data.views.combine import subset
from capsie_train.data.views.view_set import Split, Up, ViewSet


@dataclass(frozen=True, kw_only=True)
class Options:
    data: tuple[str, ...] = ()
    """Any of: a 3DIEBench folder, a pack, a folder with views.csv, meshes, or builtin."""
    up: Up = "y"
    """The axis that points up in the mesh files of the data, as in training."""
    preset: Literal["quick", "light", "paper"] = "quick"
    """quick limits the numbers of objects, views and epochs, and light more so; paper follows the paper's protocol."""
    tasks: tuple[str, ...] = ()
    """Run only these, such as retrieval, rotation or rotation/embedding."""
    skip: tuple[str, ...] = ()
    """Leave these tasks out."""
    photographs: Path | None = None
    """A folder with views.csv, or ETH-80, for the tasks on photographs. By default the first in --data."""
    photograph_split: Split | None = None
    """Which photographed objects to score. By default those that the model did not train on."""
    gallery_view: str | None = None
    """The file name of each object's reference view in the identity task. By default its first."""
    references: int | None = None
    """Where views.csv has a column role, orient its queries by only this many references of each object."""
    crop: DisallowNone[bool | None] = None
    """Crop each photograph to the object that the model finds in it. By default where the model can."""
    rivals: bool = False
    """Also score frozen DINOv2, which is downloaded, and raw pixels on the photographs."""
    print_photographs: Path | None = None
    """A folder of pictures to print on rendered cans and boxes, for the task printed."""
    image_size: int | None = None
    """The input size of a timm encoder. By default the size it was trained at."""


@dataclass(frozen=True, kw_only=True)
class BopOptions:
    bop: Path | None = None
    """A data set in BOP's layout, or one of its splits. Poses are scored on it, in place of the other tasks."""
    bop_task: Literal["boxes", "search", "proposals"] | None = None
    """Estimate poses from the true boxes, or search each frame, or orient by a few templates alone.
    By default boxes, or search where the true poses are withheld."""
    bop_every: int = 1
    """Use every n-th frame."""
    bop_templates: int | None = None
    """Templates of each mesh. By default the estimator's number, and 42 for proposals."""
    bop_colourless: bool = False
    """Remove the meshes' colours, as most CAD files have none."""
    bop_fast: bool = False
    """Estimate with SearchSettings.fast()."""


@dataclass(frozen=True, kw_only=True)
class Preset:
    """The defaults are the paper's. An epoch draws one view, or one pair of views, of each object. None is no cap."""

    train_objects: int | None = None
    train_views: int | None = None
    val_objects: int | None = None
    classification_epochs: int = 300
    rotation_epochs: int = 300
    colour_epochs: int = 50
    mlp_width: int = 1024
    learning_rate: float = 1e-3
    capsule_learning_rate: float = 1e-3


QUICK = Preset(
    train_objects=1000,
    train_views=12,
    val_objects=200,
    classification_epochs=50,
    rotation_epochs=100,
    mlp_width=256,
    capsule_learning_rate=3e-2,
)
# On a CPU nearly all of an evaluation is the encoder, so light has fewer training views for the probes.
PRESETS = {"quick": QUICK, "light": replace(QUICK, train_objects=800, train_views=6), "paper": Preset()}


def choose(views: ViewSet, objects: int | None, views_each: int | None = None) -> ViewSet:
    """The same random objects on every call, in their stored order. A smaller choice is part of a larger one."""
    return subset(views, np.sort(np.random.default_rng(0).permutation(len(views))[:objects]), views_each)
