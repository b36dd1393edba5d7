"""A BOP data set as views: each instance that is well visible, cropped by a camera that is turned to look at it."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from capsie_hub.errors import CapsIEError
from capsie_hub.images import Resize
from capsie_hub.pose.cameras.geometry import Box
from capsie_train.data.readers.bop_files import WELL_VISIBLE, Frame, read_frames, scene_folders
from capsie_train.data.readers.photographs import ends_of
from capsie_train.data.stored import Catalogue, StoredViews
from capsie_train.data.views.fingerprints import digest_of_files, fingerprint_of
from capsie_train.data.views.splits import held_out
from capsie_train.data.views.view_set import Views


class BopViews(StoredViews):
    def __init__(self, source: Path, image_size: int, resize: Resize) -> None:
        seen: dict[int, list[tuple[Frame, Box, np.ndarray]]] = {}
        content = hashlib.sha256()
        for frame in (frame for scene in scene_folders(source.absolute()) for frame in read_frames(scene)):
            content.update(ends_of(frame.path) + frame.intrinsics.tobytes())
            for instance in frame.instances:
                if instance.box and instance.visibility >= WELL_VISIBLE:
                    seen.setdefault(instance.object_id, []).append((frame, instance.box, instance.pose[:3, :3]))
                    as_stored = np.subtract(instance.box, (0, 0, 1, 1))
                    content.update(np.array([instance.object_id, *as_stored, *instance.pose.ravel()]).tobytes())
        if not seen:
            raise CapsIEError(f"No object in {source} is at least {WELL_VISIBLE:.0%} visible. Give another split.")
        self._views = [seen[object_id] for object_id in sorted(seen)]
        names = [f"obj_{object_id:06}" for object_id in sorted(seen)]
        catalogue = Catalogue(names, [], [-1] * len(names), held_out(names).tolist())
        super().__init__(catalogue, [len(views) for views in self._views], image_size, resize)
        sampled = fingerprint_of("bop", content.hexdigest(), image_size)
        files = dict.fromkeys(frame.path for views in self._views for frame, _, _ in views)
        self.fingerprint = fingerprint_of(sampled, digest_of_files(files))

    def read(self, index: int, views: Sequence[int] | None = None) -> Views:
        images = []
        rotations = []
        for view in range(len(self._views[index])) if views is None else views:
            frame, box, rotation = self._views[index][view]
            photograph = frame.photograph()
            window = photograph.place(box).window
            images.append(photograph.crop(window, self.image_size))
            rotations.append(window.turn @ rotation)
        return Views(np.stack(images), Rotation.from_matrix(np.stack(rotations)).as_quat().astype(np.float32))
