"""An estimator's folder: the model, the mesh and the templates, so that it needs no other file."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from capsie_hub.errors import CapsIEError
from capsie_hub.layers.precision import resolve_device
from capsie_hub.mesh.triangle_mesh import Paint, TriangleMesh
from capsie_hub.model import CapsIE
from capsie_hub.pose.cameras.geometry import transform
from capsie_hub.pose.settings import SearchSettings
from capsie_hub.pose.target.network import Network
from capsie_hub.pose.target.prepared import Target
from capsie_hub.pose.target.shape import Shape
from capsie_hub.pose.target.templates import Templates
from capsie_hub.store.checkpoint import load_model
from capsie_hub.store.storage import RESTORE, read_manifest, write_folder

KIND = "estimator"
PREFIX = "estimator."


def save_target(target: Target, folder: str | Path, *, overwrite: bool) -> Path:
    mesh = target.shape.mesh
    arrays = {"vertices": mesh.vertices, "faces": mesh.faces, "colours": mesh.colours, **vars(mesh.paint)}
    arrays |= {"axes": target.shape.axes, "up": target.up}
    arrays["symmetries"] = target.symmetries if len(target.symmetries) > 1 else None
    own = {name: torch.from_numpy(np.array(array)) for name, array in arrays.items() if array is not None}
    own |= target.templates._asdict()
    model = target.network.model
    shapes = {name: list(tensor.shape) for name, tensor in own.items()}
    defaults = asdict(SearchSettings())  # left out, so that a saved estimator gains from better ones
    settings = {name: value for name, value in asdict(target.settings).items() if value != defaults[name]}
    fields: dict[str, object] = {"model": model.config.to_dict(), "shapes": shapes, "settings": settings}
    fields |= {"unit": mesh.unit, "radius": target.shape.radius}
    tensors = model.state_dict() | {PREFIX + name: tensor for name, tensor in own.items()}
    return write_folder(folder, KIND, fields, tensors, overwrite=overwrite)


def load_target(folder: str | Path, device: str | torch.device, settings: SearchSettings | None) -> Target:
    resolved = resolve_device(device)
    manifest = read_manifest(folder, KIND)
    try:
        shapes = {PREFIX + name: tuple(shape) for name, shape in manifest.field("shapes", dict).items()}
        model, tensors = load_model(CapsIE, manifest, shapes)
        own = {name.removeprefix(PREFIX): tensor.clone() for name, tensor in tensors.items()}
        templates = Templates._make(own.pop(name) for name in Templates._fields)
        arrays = {name: tensor.numpy() for name, tensor in own.items()}
        paint = Paint(arrays["uv"], arrays.get("textures"), arrays["face_textures"], arrays["opacity"])
        unit = manifest.fields.get("unit")  # earlier releases saved none
        mesh = TriangleMesh(arrays["vertices"], arrays["faces"], arrays["colours"], paint=paint, unit=unit)
        textures = 0 if paint.textures is None else len(paint.textures)
        if paint.face_textures.shape != (len(mesh.faces),) or paint.face_textures.max() >= textures:
            raise CapsIEError(f"The textures in {folder} do not fit its mesh. {RESTORE}")
        shape = Shape(mesh, arrays["axes"])
        if "radius" not in manifest.fields:
            templates = _without_stray_faces(templates, shape)
        settings = settings or SearchSettings(**manifest.fields.get("settings", {}))
        target = Target(Network(model.to(resolved)), shape, templates, settings, arrays.get("up"))
        target.symmetries = arrays.get("symmetries", target.symmetries)
        return target
    except (KeyError, TypeError) as error:
        raise CapsIEError(f"{manifest.path} does not describe a whole estimator ({error}). {RESTORE}") from None


def _without_stray_faces(templates: Templates, shape: Shape) -> Templates:
    """Version 0.2.0 measured the templates' points in a radius that held every face."""
    vertices = shape.mesh.vertices[np.unique(shape.mesh.faces)]
    ratio = float(np.linalg.norm(transform(shape.shape_from_mesh, vertices), axis=1).max())
    return templates._replace(part_points=ratio * templates.part_points, token_points=ratio * templates.token_points)
