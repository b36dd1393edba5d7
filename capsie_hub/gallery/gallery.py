"""An index of images, searched for the same object, for that object turned, or for its orientation."""

import threading
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from capsie_hub.errors import CapsIEError
from capsie_hub.gallery.columns import SEARCHED, from_columns, to_columns
from capsie_hub.gallery.keys import Key, as_keys, numbered, one_for_each
from capsie_hub.gallery.orientation import estimates_from, orient_queries
from capsie_hub.gallery.turntable import turntable_rotations
from capsie_hub.gallery.vector_blocks import BLOCK_ROWS, Block, append_rows, join_rows, largest_products, merge_batches
from capsie_hub.layers.precision import resolve_device
from capsie_hub.matching.features import ViewFeatures, extract_features
from capsie_hub.matching.provenance import WeightSample, check_origin, was_cropped
from capsie_hub.matching.running import model_batches
from capsie_hub.model import CapsIE, Encoding, Views, checked_model
from capsie_hub.rotations import RotationLike, as_quaternions
from capsie_hub.store.checkpoint import load_model
from capsie_hub.store.storage import RESTORE, read_manifest, write_folder

# Held only while entries are appended or merged. It is shared by all galleries so that they can be pickled.
_changing = threading.RLock()


class Hits(NamedTuple):
    """For each query, its best entries first."""

    indices: Tensor  # (N, k): places in the gallery, in order of adding
    scores: Tensor  # (N, k): cosines
    keys: list[list[Key]]
    orientations: Tensor | None  # (N, k, 4) xyzw, object to camera: the query's, as judged from each hit


class Orientations(NamedTuple):
    """One answer for each image."""

    rotations: Tensor  # (N, 4) xyzw, object to camera
    uncertainty: Tensor  # (N,): degrees that the error should stay below. Above 30, do not rely on the answer
    keys: list[Key]  # of the nearest reference
    objects: list[Key | None]  # the object that was recognised, or None if the references name none
    indices: Tensor  # (N,): the nearest reference's place in the gallery


class Gallery:
    """Exact search among images and, if their rotations are known, the orientation of new ones.

    Wherever a gallery takes images, it also takes what `model.extract` or `model.encode` returned for them.
    Threads may add to, search and save one gallery at the same time.

    Args:
        model: The model that describes the images. Once its weights change, the gallery refuses to work.
        images: The first entries. `add` describes them, and `keys`, `rotations` and `objects`.
        crop: Whether entries and queries are cropped to their object. By default they are if the entries have
            rotations and the model can crop. The first entries fix the setting, and it is saved with them.

    Example:
        >>> from capsie_hub.samples import load_samples
        >>> model = CapsIE.from_pretrained("capsie-16")
        >>> chair, fan = (load_samples()[name].images for name in ("chair", "fan"))
        >>> gallery = Gallery(model, chair[1:5], keys="chair")
        >>> gallery.add(fan[1:5], keys="fan")
        >>> Gallery.load(gallery.save("saved")).search([fan[0], chair[0]], k=1).keys
        [['fan'], ['chair']]
    """

    def __init__(
        self,
        model: CapsIE,
        images: Views = (),
        *,
        keys: Iterable[Any] | None = None,
        rotations: RotationLike | None = None,
        objects: Iterable[Any] | None = None,
        crop: bool | None = None,
    ) -> None:
        self.model = model = checked_model(model)
        self.crop = crop
        self.keys: list[Key] = []
        self.metadata: dict[str, Any] = {}  # saved with the gallery, as JSON
        self._objects: list[Key] = []
        self._rotations: list[Tensor] = []
        self._blocks: list[Block] = []
        self._unmerged: deque[Block] = deque()  # added since the blocks were last read
        self._weights = WeightSample(model)
        self._blank = to_columns(model, model.extract([]), for_matching=True)  # all that the model can give, no rows
        self._columns = [name for name in SEARCHED if name in self._blank]
        self.add(images, keys=keys, rotations=rotations, objects=objects)

    @classmethod
    def from_turntable(
        cls, model: CapsIE, images: Views, *, keys: Iterable[Any] | None = None, crop: bool | None = None
    ) -> "Gallery":
        """References for `orient` from one full turn of an object, with no known angles.

        Args:
            model: A model that predicts rotations in the camera's frame.
            images: Six pictures or more, in even steps and in order. The turn may go either way.
            keys: As for `add`.
            crop: As for `Gallery`.

        Returns:
            A gallery whose first picture has azimuth 0, and whose object has the turntable's axis as Z, pointing up.

        Raises:
            CapsIEError: If the pictures are plainly no such turn. The message names those that do not fit.
        """
        gallery = cls(model, crop=crop)
        gallery.crop = gallery._first_crop(images, crop, has_rotations=True)
        parts, names = zip(*gallery._batches(images, None, for_matching=True), strict=True)
        views = from_columns(gallery.model, join_rows(parts))
        places = [name or index for index, name in enumerate(name for batch in names for name in batch)]
        keys = places if keys is None else one_for_each(keys, len(places), "keys")
        rotations = turntable_rotations(gallery.model, views, keys if len(set(keys)) > 1 else places)
        gallery.add(views, keys=keys, rotations=rotations)
        return gallery

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def rotations(self) -> Tensor | None:
        """(len, 4) xyzw: each entry's object-to-camera rotation, if they were given."""
        return self._snapshot()[1]

    def add(
        self,
        images: Views,
        *,
        keys: Iterable[Any] | None = None,
        rotations: RotationLike | None = None,
        objects: Iterable[Any] | None = None,
        crop: bool | None = None,
    ) -> None:
        """Add all of the images or, after an error, none.

        Args:
            images: The new entries.
            keys: A string, number, path or tuple for each image, or one string for all. By default a file's path,
                or else the entry's index.
            rotations: The views' object-to-camera rotations, which a gallery has for every entry or for none.
            objects: Which object each image shows, in the form of `keys`, for every entry or for none. Without
                them, a key that several entries share names their object.
            crop: Overrides the gallery's setting, for example for pictures that are cropped already.
        """
        keys = keys if keys is None or isinstance(keys, str) else as_keys(keys)
        quaternions = None if rotations is None else as_quaternions(rotations, name="rotations")
        self._check_alike(quaternions, objects)  # before the work, and again after it in case another thread came first
        if not len(self):
            crop = self._first_crop(images, crop, has_rotations=quaternions is not None)

        blocks: list[Block] = []
        names: list[str | None] = []
        for columns, batch_names in self._batches(images, crop, for_matching=quaternions is not None):
            append_rows(blocks, columns)
            names += batch_names
        given = None if keys is None else one_for_each(keys, len(names), "keys")
        owners = [] if objects is None else one_for_each(objects, len(names), "objects")
        if not names:
            return
        if quaternions is not None:
            quaternions = as_quaternions(quaternions, len(names), name="rotations")
        with _changing:
            self._check_alike(quaternions, objects)
            if not len(self):
                self._columns = list(blocks[0])
                self.crop = crop if self.crop is None else self.crop
            if not set(self._columns) <= set(blocks[0]):
                raise CapsIEError("This gallery keeps the parts of each view. Add images, or what model.extract gave.")
            self.keys += given or [name or index for index, name in enumerate(names, len(self))]
            self._objects += owners
            self._unmerged += ({name: block[name] for name in self._columns} for block in blocks)
            self._rotations += [] if quaternions is None else [quaternions]

    def search(
        self,
        queries: Views,
        *,
        rotation: RotationLike | None = None,
        k: int = 5,
        groups: Iterable[Any] | None = None,
        crop: bool | None = None,
    ) -> Hits:
        """Find the entries whose embeddings are most like each query's.

        Args:
            queries: The images to look for.
            rotation: Rank by pose instead, looking for the query after this turn, as `model.predict` takes it.
            k: The number of hits for each query. A smaller gallery gives all of its entries.
            groups: A label for each entry. Only the best entry of each label is then ranked.
            crop: Overrides the gallery's setting.

        Returns:
            The `indices`, `scores` and `keys` of the hits. If the entries have rotations, `orientations` holds the
            query's as judged from each hit alone.
        """
        if not isinstance(k, Integral) or k < 1:
            raise CapsIEError(f"k is {k!r}; choose a whole number of at least 1.")
        if not len(self):
            raise CapsIEError("The gallery is empty. Add images before searching.")
        blocks, rotations, size = self._snapshot()
        asked = join_rows([columns for columns, _ in self._batches(queries, crop, for_matching=rotations is not None)])
        if rotation is None:
            column, targets = "embedding", asked["embedding"]
        else:
            poses: Any = from_columns(self.model, asked).poses if "poses" in asked else None
            column, targets = "poses", normalize(self.model.predict(poses, rotation).flatten(1))
        labels = None if groups is None else numbered(one_for_each(as_keys(groups, "groups"), size, "groups"))
        scores, indices = largest_products(blocks, column, targets, int(k), labels)
        keys = [[self.keys[index] for index in row] for row in indices.tolist()]
        orientations = None if rotations is None else rotations[indices]
        if rotations is not None and self.model.predictor is not None:
            asked = {name: rows.expand(len(indices), -1) for name, rows in asked.items()}  # one query, many rotations
            orientations, _ = estimates_from(self.model, blocks, rotations, asked, indices)
        return Hits(indices, scores, keys, orientations)

    def orient(self, images: Views, *, crop: bool | None = None) -> Orientations:
        """Estimate how the object in each image is turned, from the entries that are nearest to it in pose.

        Args:
            images: New pictures of the gallery's objects.
            crop: Overrides the gallery's setting.

        Returns:
            The `rotations` from object to camera, their `uncertainty` in degrees, the `keys` and `indices` of the
            nearest references, and the `objects` that were recognised.

        Example:
            >>> from capsie_hub.rotations import angle_between
            >>> from capsie_hub.samples import load_samples
            >>> chair = load_samples()["chair"]
            >>> model = CapsIE.from_pretrained("capsie-16")
            >>> found = Gallery(model, chair.images[1:], rotations=chair.rotations[1:]).orient(chair.images[0])
            >>> bool(angle_between(found.rotations, torch.tensor(chair.rotations[0])) < 30)
            True
        """
        blocks, rotations, size = self._snapshot()
        if rotations is None:
            raise CapsIEError("This gallery has no rotations. Build it with rotations=, or with from_turntable.")
        if self.model.predictor is None:
            raise CapsIEError("This model predicts no rotations, so it cannot orient. Use one like capsie-dino-224.")
        uses = Counter(self.keys[:size])
        objects: list[Key | None] = [key if uses[key] > 1 else None for key in self.keys[:size]]
        objects[: len(self._objects)] = self._objects[:size]
        labels = numbered(objects)
        batches = self._batches(images, crop, for_matching=True)
        parts = [orient_queries(self.model, blocks, rotations, labels, columns) for columns, _ in batches]
        found, uncertainty, indices = map(torch.cat, zip(*parts, strict=True))
        nearest = indices.tolist()
        return Orientations(found, uncertainty, [self.keys[n] for n in nearest], [objects[n] for n in nearest], indices)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> Path:
        """Write the entries together with the model, so that they outlive any change of its weights elsewhere.

        Args:
            folder: Where to write. It is made if need be.
            overwrite: Replace a gallery that is already there.

        Returns:
            The folder, for `Gallery.load`.
        """
        self._weights.check(self.model, "gallery")
        blocks, rotations, size = self._snapshot()
        tensors = self.model.state_dict()
        for number, block in enumerate(blocks):
            tensors |= {f"gallery.{name}.{number}": rows for name, rows in block.items()}
        if rotations is not None:
            tensors["gallery.rotations"] = rotations
        fields = {
            "model": self.model.config.to_dict(),
            "widths": {name: self._blank[name].shape[1] for name in self._columns},
            "has_rotations": rotations is not None,
            "crop": self.crop,
            "keys": self.keys[:size],
            "objects": self._objects[:size],
            "metadata": self.metadata,
        }
        return write_folder(folder, "gallery", fields, tensors, overwrite=overwrite)

    @classmethod
    def load(cls, folder: str | Path, *, device: str | torch.device = "cpu") -> "Gallery":
        """Open a gallery that any release saved.

        Args:
            folder: The folder that `save` wrote.
            device: Where its model runs. The search itself runs on the CPU.

        Returns:
            The gallery, with its own copy of the model.
        """
        target = resolve_device(device)
        manifest = read_manifest(folder, "gallery")
        if manifest.field("format_version", int) == 1:
            manifest.fields.update(objects=[], metadata={})
        keys, objects = (as_keys(manifest.field(name, list), str(manifest.path)) for name in ("keys", "objects"))
        widths = manifest.field("widths", dict)
        sizes = [min(BLOCK_ROWS, len(keys) - start) for start in range(0, len(keys), BLOCK_ROWS)]
        shapes = {f"gallery.{name}.{n}": (size, widths[name]) for n, size in enumerate(sizes) for name in widths}
        if manifest.field("has_rotations", bool):
            shapes["gallery.rotations"] = (len(keys), 4)
        model, tensors = load_model(CapsIE, manifest, shapes)
        gallery = cls(model.to(target), crop=manifest.fields.get("crop"))
        blocks = [{name: tensors[f"gallery.{name}.{n}"] for name in widths} for n in range(len(sizes))]
        if not all(map(gallery._fits, blocks)) or len(objects) not in (0, len(keys)):
            raise CapsIEError(f"The entries in {folder} do not fit the model saved with them. {RESTORE}")
        gallery.keys = keys
        gallery.metadata = manifest.field("metadata", dict)
        gallery._objects = objects
        gallery._rotations = [tensors["gallery.rotations"]] if "gallery.rotations" in tensors else []
        gallery._blocks = blocks
        gallery._columns = list(widths)
        return gallery

    def _snapshot(self) -> tuple[list[Block], Tensor | None, int]:
        """The blocks, the rotations and their length at one moment. Later additions do not change them."""
        with _changing:
            merge_batches(self._blocks, self._unmerged)
            if len(self._rotations) > 1:
                self._rotations = [torch.cat(self._rotations)]
            return list(self._blocks), self._rotations[0] if self._rotations else None, len(self)

    def _check_alike(self, rotations: object, objects: object) -> None:
        with _changing:
            for name, given, stored in (("rotations", rotations, self._rotations), ("objects", objects, self._objects)):
                if len(self) and (given is not None) != bool(stored):
                    have, fix = ("have", f"Pass {name}=") if given is None else ("have no", f"Leave {name} out")
                    raise CapsIEError(f"The entries of this gallery {have} {name}, and new ones must match. {fix}.")

    def _first_crop(self, images: Views, asked: bool | None, *, has_rotations: bool) -> bool:
        """The first that is known of: the call's setting, the gallery's, the features' own and the default."""
        of_features = was_cropped(images.embedding) if isinstance(images, ViewFeatures | Encoding) else None
        choices = (asked, self.crop, of_features, has_rotations and self.model.projector.finds_object)
        return next(choice for choice in choices if choice is not None)

    def _batches(
        self, images: Views, crop: bool | None, *, for_matching: bool
    ) -> Iterator[tuple[Block, list[str | None]]]:
        """The columns and file names of each batch. There is at least one, which may be empty."""
        self._weights.check(self.model, "gallery")
        crop = self.crop if crop is None else crop
        parts: Iterable[tuple[ViewFeatures, list[str | None]]]
        if isinstance(images, ViewFeatures | Encoding):
            check_origin(images.embedding, self.model, crop, "gallery")
            if images.embedding.ndim != 2:
                raise CapsIEError("The features have no batch axis. Pass what the gallery's model.extract returns.")
            views = ViewFeatures(*images) if isinstance(images, Encoding) else images
            parts = ((chunk, [None] * len(chunk)) for chunk in views.split(BLOCK_ROWS))
        else:
            batches = model_batches(self.model, images, crop=bool(crop))
            parts = ((extract_features(self.model, [batch]), batch.names) for batch in batches)
        columns = None
        for views, names in parts:
            columns = to_columns(self.model, views, for_matching=for_matching)
            if not self._fits(columns):
                raise CapsIEError("The features have other shapes than this model's. Use the gallery's model.extract.")
            if not all(rows.sum().isfinite() for rows in columns.values()):
                raise CapsIEError("The features hold NaN or infinity. Check the model's weights and dtype.")
            yield columns, names
        if columns is None:
            yield self._blank, []

    def _fits(self, columns: Block) -> bool:
        count = len(columns.get("embedding", ()))
        expected = {name: ((count, rows.shape[1]), rows.dtype) for name, rows in self._blank.items()}
        found = {name: (tuple(rows.shape), rows.dtype) for name, rows in columns.items()}
        return found.items() <= expected.items() and all(name in found for name in SEARCHED if name in expected)
