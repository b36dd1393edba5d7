"""Meshes as a `ViewSet` that draws each view when it is asked for."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

import numpy as np

from capsie_hub.errors import CapsIEError
from capsie_train.data.views.view_set import (
    CLUTTERED_SCENES,
    EULER_ANGLES,
    SHAPES,
    UNLABELLED,
    Scene,
    Split,
    Up,
    Views,
    ViewSet,
)
from capsie_train.render import random_scene, studio_scene
from capsie_train.render.cluttered import scene as cluttered
from capsie_train.render.cluttered.photographs import PhotographPool
from capsie_train.render.cluttered.styles import STYLES, Style
from capsie_train.render.mesh import Mesh
from capsie_train.render.meshes.cache import read_mesh
from capsie_train.render.meshes.entry import MeshEntry
from capsie_train.render.meshes.sources import Collection, collect, is_mesh_source

__all__ = ["MeshViews", "is_mesh_source", "open_meshes"]


LOOK_VERSION = 1  # goes up whenever the same settings would give other pictures
STUDIO_SHARE = 1 / 2  # of the samples of the mixed scene
ALL_ROUND_SHARE = 1 / 4  # of the samples of the random scene; the views of the others lie near each other
SHAPES_PRINT_SHARE = 0.75  # of the plain shapes in a cluttered scene
SIZES = range(8, 2049)

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """With a mesh and its name, these decide every fixed view. Stored fingerprints hash their `repr`."""

    size: int
    scene: Scene
    views: int
    seed: int
    translation: bool = False

    def __post_init__(self) -> None:
        if self.scene not in get_args(Scene):
            raise CapsIEError(f"scene is {self.scene!r}. Choose from: {', '.join(get_args(Scene))}.")
        if self.size not in SIZES:
            raise CapsIEError(f"The image size is {self.size}. Choose one from {SIZES[0]} to {SIZES[-1]}.")
        if self.views < 1:
            raise CapsIEError(f"views is {self.views}. Ask for at least one.")
        if self.seed < 0:
            raise CapsIEError(f"seed is {self.seed}. Choose 0 or more.")
        if self.translation and self.scene in ("random", *CLUTTERED_SCENES):
            raise CapsIEError("Only the 3diebench scene has a translation. Choose that scene, or leave it out.")


@dataclass(frozen=True)
class Clutter:
    """What the cluttered scene puts on and around an object."""

    neighbours: Sequence[MeshEntry]
    photographs: PhotographPool
    style: Style

    def subject(self, entry: MeshEntry, mesh: Mesh, size: int, rng: np.random.Generator) -> cluttered.Subject:
        picks = (self.neighbours[index] for index in rng.integers(len(self.neighbours), size=cluttered.NEIGHBOURS))
        others = [read_mesh(other, size) for other in picks if other.name != entry.name]
        style = self.style._replace(printed=SHAPES_PRINT_SHARE) if _is_plain_shape(entry) else self.style
        return cluttered.random_subject(mesh, others, self.photographs, style, rng)


def _is_plain_shape(entry: MeshEntry) -> bool:
    return entry.origin.startswith(f"{SHAPES} ")


def fixed_views(
    entry: MeshEntry,
    settings: Settings,
    views: Sequence[int],
    rotation_range: float = 90,
    clutter: Clutter | None = None,
) -> Views:
    """Each view has its own seed, so it does not depend on the other views. Only clutter shows other objects."""
    mesh = read_mesh(entry, settings.size)
    name = int.from_bytes(hashlib.sha256(entry.name.encode()).digest()[:8], "big")
    rngs = [np.random.default_rng([settings.seed, name, 1 + view]) for view in views]
    if clutter is not None:
        among = clutter.subject(entry, mesh, settings.size, np.random.default_rng([settings.seed, name, 0]))
        rotations = [cluttered.random_rotations(among, 1, rng)[0] for rng in rngs]
        return replace(cluttered.views(among, rotations, settings.size, rngs), geometry=None)
    if settings.scene == "random":
        subject = random_scene.random_subject(np.random.default_rng([settings.seed, name, 0]))
        rotations = [random_scene.any_rotation(subject, rng) for rng in rngs]
        return random_scene.views(mesh, subject, rotations, settings.size, rngs)
    latents = np.stack(
        [
            studio_scene.random_latent(rng, translation=settings.translation, rotation_range=rotation_range)
            for rng in rngs
        ]
    )
    return studio_scene.views(mesh, latents, settings.size)


def _hashed(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


class MeshViews(ViewSet):
    """`entries[i].credit` names the creator, library and licence of a Sweet Home 3D object."""

    def __init__(
        self,
        collection: Collection,
        split: Split,
        settings: Settings,
        rotation_range: float = 90,
        backgrounds: Path | None = None,
    ) -> None:
        if split not in get_args(Split):
            raise CapsIEError(f"split is {split!r}. Choose from: {', '.join(get_args(Split))}.")
        chosen = [i for i, entry in enumerate(collection.entries) if split == "all" or entry.is_val == (split == "val")]
        self.settings, self.rotation_range = settings, rotation_range
        self.entries = [collection.entries[index] for index in chosen]
        self.names = [entry.name for entry in self.entries]
        self.classes = sorted({entry.label for entry in collection.entries} - {UNLABELLED})
        ranks = {label: rank for rank, label in enumerate(self.classes)}
        self.labels = np.array([ranks.get(entry.label, -1) for entry in self.entries], dtype=np.int64)
        self.view_counts = np.full(len(chosen), settings.views, dtype=np.int64)
        content = (LOOK_VERSION, settings, self.names, [collection.digests[index] for index in chosen])
        narrowed = () if rotation_range == 90 else (float(rotation_range),)  # saved runs predate the range
        self.clutter = None
        if settings.scene in CLUTTERED_SCENES:
            self.clutter = Clutter(self.entries, PhotographPool(backgrounds, split), STYLES[settings.scene])
        pools = [] if self.clutter is None else [self.clutter.photographs]
        self.fingerprint = _hashed(*content, *narrowed, *(pool.fingerprint for pool in pools))

    def read(self, index: int, views: Sequence[int] | None = None) -> Views:
        available = range(self.settings.views)
        chosen = available if views is None else [available[view] for view in views]
        return fixed_views(self.entries[index], self.settings, chosen, self.rotation_range, self.clutter)

    def draws_afresh(self, index: int) -> bool:
        return True

    def sample(self, index: int, count: int, rng: np.random.Generator, *, same_rotation: bool = False) -> Views:
        """Fresh views, all in one scene. With `same_rotation` they differ in everything but the rotation."""
        size, scene = self.settings.size, self.settings.scene
        mesh = read_mesh(self.entries[index], size)
        if self.clutter is not None and (
            rng.random() >= self.clutter.style.studio or _is_plain_shape(self.entries[index])
        ):
            among = self.clutter.subject(self.entries[index], mesh, size, rng)
            drawn = cluttered.random_rotations(among, count, rng)
            if same_rotation:
                return cluttered.views(among, [drawn[0]] * count, size, [rng] * count)
            views = cluttered.views(among, drawn, size, cluttered.view_generators(among, count, rng))
            return cluttered.sometimes_missed(views, among.style, rng)
        if scene == "random" or (scene == "mixed" and rng.random() >= STUDIO_SHARE):
            subject = random_scene.random_subject(rng)
            if rng.random() < ALL_ROUND_SHARE:
                drawn = [random_scene.any_rotation(subject, rng) for _ in range(count)]
            else:
                drawn = list(random_scene.nearby_rotations(subject, count, rng))
            rotations = [drawn[0]] * count if same_rotation else drawn
            return random_scene.views(mesh, subject, rotations, size, [rng] * count)
        latents = np.stack([studio_scene.random_latent(rng, rotation_range=self.rotation_range) for _ in range(count)])
        if same_rotation:
            latents[:, EULER_ANGLES] = latents[0, EULER_ANGLES]
        return studio_scene.views(mesh, latents, size, geometry=self.clutter is not None)


def open_meshes(
    source: str | Path,
    split: Split,
    *,
    image_size: int,
    scene: Scene = "3diebench",
    views: int = 50,
    seed: int = 0,
    up: Up = "y",
    rotation_range: float = 90,
    backgrounds: Path | None = None,
) -> MeshViews:
    """Open a mesh file, a folder of them, or "builtin".

    `read` gives the `views` fixed views that `capsie-train render` would write, and `sample` draws fresh ones.
    The mixed scene samples from both scenes, and reads as "3diebench". In the 3diebench scene each Euler angle lies
    within `rotation_range` degrees of zero. The cluttered scene takes its photographs from the folder `backgrounds`.
    """
    if not 0 < rotation_range <= 90:
        raise CapsIEError(f"rotation_range is {rotation_range}. Give degrees above 0, and at most 90.")
    if rotation_range != 90 and scene != "3diebench":
        raise CapsIEError("Only the 3diebench scene has a rotation_range. Choose that scene, or set the range to 90.")
    settings = Settings(size=image_size, scene=scene, views=views, seed=seed)
    collection = collect([source], image_size=image_size, up=up)
    if collection.problems:
        logger.warning(
            "Meshes drawn with a warning: %d. The first is %s", len(collection.problems), collection.problems[0]
        )
    if collection.skipped:
        logger.warning("Unreadable meshes skipped in %s: %d.", source, len(collection.skipped))
    return MeshViews(collection, split, settings, rotation_range, backgrounds)
