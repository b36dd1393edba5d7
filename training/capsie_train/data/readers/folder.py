"""A folder in 3DIEBench's layout."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from capsie_hub.errors import CapsIEError
from capsie_hub.images import Resize
from capsie_train.data.readers import layout
from capsie_train.data.stored import StoredViews, decode
from capsie_train.data.views.fingerprints import digest_of_files, fingerprint_of
from capsie_train.data.views.latents import rotations_from_latents
from capsie_train.data.views.view_set import Views

SAMPLED = 64  # objects; stored fingerprints depend on it


def has_layout(root: Path) -> bool:
    return root.is_dir() and any(_count_views(root / name) for name in _sample(object_folders(root)))


def object_folders(root: Path) -> list[str]:
    return sorted(f"{group}/{name}" for group in _folders_in(root) for name in _folders_in(root / group))


@contextmanager
def _missing_files_explained() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise CapsIEError(
            f"{error.filename} is missing. Restore it, or skip its view with `capsie-train pack --skip-broken`."
        ) from None


class FolderViews(StoredViews):
    def __init__(self, root: Path, image_size: int, resize: Resize) -> None:
        self._root = root.absolute()
        counts = {name: count for name in object_folders(root) if (count := _count_views(root / name))}
        catalogue = layout.catalogue_of(counts, layout.split_files_in(root), root)
        super().__init__(catalogue, [counts[name] for name in catalogue.names], image_size, resize)

        def files(names: list[str]) -> Iterator[str]:
            folders = ((f"{self._root}/{name}", counts[name]) for name in names)
            return (file for folder, count in folders for pair in layout.view_files(folder, count) for file in pair)

        with _missing_files_explained():
            every_file = digest_of_files(files(catalogue.names))
        content = hashlib.sha256()
        for file in files(_sample(catalogue.names)):
            content.update(Path(file).read_bytes())
        sampled = fingerprint_of(vars(catalogue), self.view_counts.tolist(), content.hexdigest(), image_size, resize)
        self.fingerprint = fingerprint_of(sampled, every_file)

    @_missing_files_explained()
    def read(self, index: int, views: Sequence[int] | None = None) -> Views:
        files = layout.view_files(f"{self._root}/{self.names[index]}", self.view_counts[index])
        images = []
        latents: list[np.ndarray] = []
        for image, latent in files if views is None else [files[view] for view in views]:
            images.append(decode(Path(image).read_bytes(), image, self.image_size, self.resize))
            latents.append(layout.parse_latent(Path(latent).read_bytes(), latent, len(latents[0]) if latents else 0))
        stacked = np.stack(latents)
        return Views(np.stack(images), rotations_from_latents(stacked), None if np.isnan(stacked).any() else stacked)


def _count_views(folder: Path) -> int:
    numbers = (layout.view_number(file.name) for file in folder.iterdir())
    return max((view + 1 for view in numbers if view is not None), default=0)


def _sample(names: list[str]) -> list[str]:
    return names if len(names) <= SAMPLED else [names[k * (len(names) - 1) // (SAMPLED - 1)] for k in range(SAMPLED)]


def _folders_in(folder: Path) -> list[str]:
    with os.scandir(folder) as entries:
        return [e.name for e in entries if e.is_dir() and e.name[0] != "." and e.name not in ("__MACOSX", "lost+found")]
