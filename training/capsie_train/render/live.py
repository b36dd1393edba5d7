"""Meshes as a `ViewSet` that draws each view when it is asked for."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from capsie_hub.errors import CapsIEError
from capsie_train.data.views import view_set
from capsie_train.data.views.view_set import Scene, Split, Up, Views, ViewSet, check_choices
from capsie_train.render import studio_scene
from capsie_train.render.cluttered.photographs import PhotographPool
from capsie_train.render.cluttered.scene import NEIGHBOURS, ClutteredScene
from capsie_train.render.cluttered.styles import STYLES
from capsie_train.render.mesh import Mesh
from capsie_train.render.meshes.cache import read_mesh
from capsie_train.render.meshes.entry import MeshEntry
from capsie_train.render.meshes.sources import collect
from capsie_train.render.random_scene import RandomScene

LOOK_VERSION = 1  # goes up whenever the same settings would give other pictures
STUDIO_SHARE = 1 / 2  # of the samples of the mixed scene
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
        if self.size not in SIZES:
            raise CapsIEError(f"The image size is {self.size}. Choose one from {SIZES[0]} to {SIZES[-1]}.")
        if self.views < 1:
            raise CapsIEError(f"views is {self.views}. Ask for at least one.")
        if self.seed < 0:
            raise CapsIEError(f"seed is {self.seed}. Choose 0 or more.")
        if self.translation and self.scene in ("random", *STYLES):
            raise CapsIEError("Only the 3diebench scene has a translation. Choose that scene, or leave it out.")


class MeshViews(ViewSet):
    """`entries[i].credit` names the creator, library and licence of a Sweet Home 3D object."""

    def __init__(
        self,
        entries: Sequence[MeshEntry],
        split: Split,
        settings: Settings,
        rotation_range: float = 90,
        backgrounds: Path | None = None,
    ) -> None:
        self.settings, self.rotation_range = settings, rotation_range
        self.entries = [entry for entry in entries if split == "all" or entry.is_val == (split == "val")]
        self.names = [entry.name for entry in self.entries]
        self.classes = sorted({entry.label for entry in entries} - {view_set.UNLABELLED})
        ranks = {label: rank for rank, label in enumerate(self.classes)}
        self.labels = np.array([ranks.get(entry.label, -1) for entry in self.entries], dtype=np.int64)
        self.view_counts = np.full(len(self.entries), settings.views, dtype=np.int64)
        content: list[object] = [LOOK_VERSION, settings, self.names, [entry.digest for entry in self.entries]]
        if rotation_range != 90:  # saved runs predate the range
            content.append(float(rotation_range))
        if settings.scene in STYLES:
            self.photographs = PhotographPool(backgrounds, split)
            content.append(self.photographs.fingerprint)
        self.fingerprint = hashlib.sha256(repr(tuple(content)).encode()).hexdigest()

    def read(self, index: int, views: Sequence[int] | None = None) -> Views:
        """Each view has its own seed, so it does not depend on the other views. Only clutter shows other objects."""
        entry, settings = self.entries[index], self.settings
        mesh = read_mesh(entry, settings.size)
        name = int.from_bytes(hashlib.sha256(entry.name.encode()).digest()[:8], "big")
        numbers = range(1, 1 + settings.views)  # 0 seeds what all the views share
        chosen = numbers if views is None else [numbers[view] for view in views]
        shared, *rngs = (np.random.default_rng([settings.seed, name, number]) for number in (0, *chosen))
        if settings.scene in STYLES:
            cluttered = self._cluttered_scene(entry, mesh, shared)
            rotations = [cluttered.rotations(1, rng)[0] for rng in rngs]
            return replace(cluttered.views(rotations, settings.size, rngs), geometry=None)
        if settings.scene == "random":
            scene = RandomScene(mesh, shared)
            return scene.views([scene.any_rotation(rng) for rng in rngs], settings.size, rngs)
        latents = studio_scene.random_latents(rngs, self.rotation_range, translation=settings.translation)
        return studio_scene.views(mesh, latents, settings.size)

    def draws_afresh(self, index: int) -> bool:
        return True

    def sample(self, index: int, count: int, rng: np.random.Generator, *, same_rotation: bool = False) -> Views:
        """Fresh views, all in one scene. With `same_rotation` they differ in everything but the rotation."""
        entry, size, scene = self.entries[index], self.settings.size, self.settings.scene
        mesh = read_mesh(entry, size)
        if scene in STYLES and (rng.random() >= STYLES[scene].studio or _is_plain_shape(entry)):
            return self._cluttered_scene(entry, mesh, rng).sample(count, size, rng, same_rotation=same_rotation)
        if scene == "random" or (scene == "mixed" and rng.random() >= STUDIO_SHARE):
            return RandomScene(mesh, rng).sample(count, size, rng, same_rotation=same_rotation)
        latents = studio_scene.random_latents([rng] * count, self.rotation_range)
        if same_rotation:
            latents[:, view_set.EULER_ANGLES] = latents[0, view_set.EULER_ANGLES]
        return studio_scene.views(mesh, latents, size, geometry=scene in STYLES)

    def _cluttered_scene(self, entry: MeshEntry, mesh: Mesh, rng: np.random.Generator) -> ClutteredScene:
        picks = (self.entries[index] for index in rng.integers(len(self), size=NEIGHBOURS))
        others = [read_mesh(other, self.settings.size) for other in picks if other.name != entry.name]
        style = STYLES[self.settings.scene]
        if _is_plain_shape(entry):
            style = style._replace(printed=SHAPES_PRINT_SHARE)
        return ClutteredScene(mesh, others, self.photographs, style, rng)


def _is_plain_shape(entry: MeshEntry) -> bool:
    return entry.origin.startswith(f"{view_set.SHAPES} ")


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
    check_choices(split=split, scene=scene, up=up)
    if not 0 < rotation_range <= 90:
        raise CapsIEError(f"rotation_range is {rotation_range}. Give degrees above 0, and at most 90.")
    if rotation_range != 90 and scene != "3diebench":
        raise CapsIEError("Only the 3diebench scene has a rotation_range. Choose that scene, or set the range to 90.")
    settings = Settings(size=image_size, scene=scene, views=views, seed=seed)
    entries, skipped, problems, _ = collect([source], image_size=image_size, up=up)
    if problems:
        logger.warning("Meshes drawn with a warning: %d. The first is %s", len(problems), problems[0])
    if skipped:
        logger.warning("Unreadable meshes skipped in %s: %d.", source, len(skipped))
    return MeshViews(entries, split, settings, rotation_range, backgrounds)
