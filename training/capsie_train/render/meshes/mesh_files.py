"""Mesh files in folders, ShapeNet's layout among them."""

import re
from functools import partial
from pathlib import Path

import numpy as np

from capsie_hub.mesh.assets import Assets, Folder, read_file
from capsie_hub.mesh.parse import parse_mesh
from capsie_train.data.views.view_set import UNLABELLED, Up
from capsie_train.render.meshes.cache import stamp
from capsie_train.render.meshes.entry import ORIENTATIONS, Loaded, MeshEntry
from capsie_train.render.meshes.fitting import fit
from capsie_train.render.meshes.naming import folder_name, variant_group

GENERIC_STEMS = ("model", "model_normalized", "scene", "mesh", "textured", "untitled")  # the folder names the object
SHAPENET = re.compile(r"/(\d{8})/([^/]+)/(models/model_normalized|model)\.obj$")

# ShapeNet is Y up. Its second version faces -Z, and its first +X.
SHAPENET_ORIENTATIONS = {
    "models/model_normalized": np.array([[1, 0, 0], [0, 0, -1], [0, 1, 0]]),
    "model": np.array([[0, 0, 1], [1, 0, 0], [0, 1, 0]]),
}


def mesh_file(path: Path, root: Path, up: Up) -> MeshEntry:
    """The first folder below `root` is the class, unless it is the object's own."""
    absolute = path.absolute()
    parts = list(path.relative_to(root).with_suffix("").parts)
    orientation = ORIENTATIONS[up]
    if shapenet := SHAPENET.search(absolute.as_posix()):
        parts = [shapenet[1], shapenet[2]]
        group = shapenet[2]
        orientation = SHAPENET_ORIENTATIONS[shapenet[3]]
    else:
        if len(parts) > 1 and parts[-1].lower() in (*GENERIC_STEMS, parts[-2].lower()):
            parts.pop()
        group = variant_group(parts[-1])
    return MeshEntry(
        label=folder_name(parts.pop(0)) if len(parts) > 1 else UNLABELLED,
        identifier=folder_name("-".join(parts)),
        group=group,
        origin=str(path),
        key=f"{absolute} {stamp(path)} {orientation.tolist()}",
        load=partial(_load, absolute, orientation),
    )


def _load(path: Path, orientation: np.ndarray, texture_side: int) -> Loaded:
    folder = Folder(path.parent)
    assets = Assets(folder, path.name)
    mesh = parse_mesh(read_file(path), assets, texture_side)
    if assets.up_axis and np.array_equal(orientation, ORIENTATIONS["y"]):
        orientation = ORIENTATIONS[assets.up_axis]
    return Loaded(fit(mesh, orientation), list(assets.problems), [str(tried) for tried in folder.tried])
