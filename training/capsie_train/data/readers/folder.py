"""A folder in 3DIEBench's layout."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from capsie_hub.errors import CapsIEError
from capsie_hub.images import Resize
from capsie_train.data.readers import layout
from capsie_train.data.stored import StoredViews, decode, missing, read_file
from capsie_train.data.views.file_digests import digest_of_files
from capsie_train.data.views.fingerprints import fingerprint_of
from capsie_train.data.views.latents import rotations_from_latents
from capsie_train.data.views.view_set import Views

# A folder of more objects has its views counted in a sample, since 3DIEBench is five million files.
LISTED_IN_FULL = 2000
SAMPLED = 64


def find_layout(root: Path) -> Path | None:
    sample = _evenly_spaced(object_folders(root), SAMPLED) if root.is_dir() else []
    return root if any(_count_views(_files_in(root / name)) for name in sample) else None


def object_folders(root: Path) -> list[str]:
    return sorted(f"{group}/{name}" for group in _folders_in(root) for name in _folders_in(root / group))


class FolderViews(StoredViews):
    def __init__(self, root: Path, image_size: int, resize: Resize) -> None:
        self._root = root.absolute()
        counts = _view_counts(root)
        catalogue = layout.catalogue_of(counts, layout.split_files_in(root), root)
        super().__init__(catalogue, [counts[name] for name in catalogue.names], image_size, resize)
        content = hashlib.sha256()
        for name in _evenly_spaced(catalogue.names, SAMPLED):
            for view in range(counts[name]):
                content.update(read_file(root / name / f"image_{view}.jpg"))
                content.update(read_file(root / name / f"latent_{view}.npy"))
        sampled = fingerprint_of(vars(catalogue), self.view_counts.tolist(), content.hexdigest(), image_size, resize)
        files = (
            f"{self._root}/{name}/{file}"
            for name in catalogue.names
            for view in range(counts[name])
            for file in (f"image_{view}.jpg", f"latent_{view}.npy")
        )
        self.fingerprint = fingerprint_of(sampled, digest_of_files(files))

    def read(self, index: int, views: Sequence[int] | None = None) -> Views:
        folder = self._root / self.names[index]
        available = range(self.view_counts[index])
        images: list[np.ndarray] = []
        latents: list[np.ndarray] = []
        for view in available if views is None else [available[view] for view in views]:
            image = folder / f"image_{view}.jpg"
            latent = folder / f"latent_{view}.npy"
            images.append(decode(read_file(image), str(image), self.image_size, self.resize))
            latents.append(layout.parse_latent(read_file(latent), str(latent)))
            layout.check_same_length(latents[-1], latents[0], str(latent))
        stacked = np.stack(latents)
        return Views(np.stack(images), rotations_from_latents(stacked), None if np.isnan(stacked).any() else stacked)


def _view_counts(root: Path) -> dict[str, int]:
    names = object_folders(root)
    if len(names) > LISTED_IN_FULL:
        one_of_each_class = {name.partition("/")[0]: name for name in names}.values()
        seen = {_checked_count(root / name) for name in (*_evenly_spaced(names, SAMPLED), *one_of_each_class)}
        if len(seen) == 1 and 0 not in seen:
            return dict.fromkeys(names, seen.pop())
    counts = {name: count for name in names if (count := _checked_count(root / name))}
    if not counts:
        raise CapsIEError(f"{root} holds no CLASS/OBJECT/image_0.jpg. Check the path.")
    return counts


def _checked_count(folder: Path) -> int:
    files = _files_in(folder)
    count = _count_views(files)
    for view in range(count):
        for name in (f"image_{view}.jpg", f"latent_{view}.npy"):
            if name not in files:
                raise missing(str(folder / name))
    return count


def _count_views(files: set[str]) -> int:
    return max((view + 1 for view in map(layout.view_number, files) if view is not None), default=0)


def _evenly_spaced(names: list[str], count: int) -> list[str]:
    return names if len(names) <= count else [names[k * (len(names) - 1) // (count - 1)] for k in range(count)]


def _files_in(folder: Path) -> set[str]:
    with os.scandir(folder) as entries:
        return {entry.name for entry in entries}


def _folders_in(folder: Path) -> list[str]:
    with os.scandir(folder) as entries:
        return [e.name for e in entries if e.is_dir() and e.name[0] != "." and e.name not in ("__MACOSX", "lost+found")]
