"""STL, PLY and OFF."""

import io
import re
from typing import Any

import numpy as np
import trimesh

from capsie_hub.mesh.assets import Assets
from capsie_hub.mesh.limits import check_declared_faces
from capsie_hub.mesh.parts import Part


def read_other(content: bytes, assets: Assets, suffix: str) -> list[Part]:
    check_declared_faces(content, suffix)
    mesh: Any = trimesh.load(io.BytesIO(content), suffix[1:], force="mesh", process=False)
    if suffix == ".off" and content.lstrip().startswith(b"COFF"):
        lines = [line for line in re.sub(rb"#.*|COFF", b"", content).splitlines() if line.strip()]
        colours = np.array([line.split()[3:6] for line in lines[1 : len(mesh.vertices) + 1]], dtype=float)
        return [Part(mesh.vertices, mesh.faces, colours / (255 if colours.max() > 1 else 1))]
    if mesh.visual.kind == "vertex":
        return [Part(mesh.vertices, mesh.faces, mesh.visual.vertex_colors[:, :3] / 255)]
    if mesh.visual.kind == "face":
        colours = mesh.visual.face_colors[:, :3].repeat(3, axis=0) / 255
        return [Part(mesh.triangles.reshape(-1, 3), np.arange(len(colours)).reshape(-1, 3), colours)]
    return [Part(np.array(mesh.vertices), np.array(mesh.faces))]
