"""Print on a mesh: a photograph or a label, projected along the object's axes."""

import colorsys
import functools
import string
from dataclasses import replace

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from capsie_hub.mesh.drawing.texture import full_side, pyramid
from capsie_train.render.cluttered.photographs import PhotographPool
from capsie_train.render.mesh import Mesh

PRINT_SIDE = 256
MAX_FACES = 30_000  # printing gives every face its own vertices, which slows the drawing of a larger mesh
LETTERS = np.array(list(string.ascii_letters + string.digits))

_font = functools.cache(ImageFont.load_default)


def printed(mesh: Mesh, photographs: PhotographPool, rng: np.random.Generator) -> Mesh:
    """Print in place of the mesh's colours: all over, or on the sides with a plain top and bottom."""
    picture = _label(photographs, rng) if rng.random() < 0.55 else photographs.crop(PRINT_SIDE, rng)
    chosen = np.ones(len(mesh.faces), bool)
    if rng.random() < 0.45:
        chosen = abs(mesh.normals[mesh.faces[:, 0], 2]) < 0.6
    return _projected(mesh, picture, chosen, rng.uniform(0.28, 0.7), rng, keeps_colours=False)


def weathered(mesh: Mesh, photographs: PhotographPool, rng: np.random.Generator) -> Mesh:
    """Faint, fine marks on the untextured faces, since real surfaces are never one flat colour."""
    grey = np.asarray(photographs.crop(PRINT_SIDE, rng).convert("L"), dtype=np.float32)
    marks = 225 + rng.uniform(10, 45) * (grey - grey.mean()) / (grey.std() + 5)
    picture = Image.fromarray(marks.clip(0, 255).astype(np.uint8))
    chosen = np.ones(len(mesh.faces), bool) if mesh.face_textures is None else mesh.face_textures < 0
    return _projected(mesh, picture, chosen, rng.uniform(0.4, 1.5), rng, keeps_colours=True)


def _projected(
    mesh: Mesh, picture: Image.Image, chosen: np.ndarray, scale: float, rng: np.random.Generator, *, keeps_colours: bool
) -> Mesh:
    """Each chosen face takes the picture along the axis that it faces most. `scale` is picture widths a radius."""
    if len(mesh.faces) > MAX_FACES or not chosen.any():
        return mesh
    corners = mesh.vertices[mesh.faces]  # (F, 3 corners, 3)
    normals = mesh.normals[mesh.faces]
    axes = abs(normals.sum(1)).argmax(1)
    is_far_side = corners[np.arange(len(axes)), 0, axes] < 0
    across = np.array([[1, 2], [0, 2], [0, 1]])[axes]
    uv = scale * np.take_along_axis(corners, across[:, None, :], axis=2)
    uv += rng.random((3, 2, 2))[axes, is_far_side.astype(int)][:, None]  # each of the six sides shows another part
    if mesh.uv is not None:
        uv[~chosen] = mesh.uv[mesh.faces[~chosen]]
    colours = mesh.colours[mesh.faces]
    if not keeps_colours:
        colours[chosen] = 1

    kept = [] if mesh.textures is None or chosen.all() else list(mesh.textures)
    texture = pyramid(picture, PRINT_SIDE if mesh.textures is None or not kept else full_side(mesh.textures))
    before = -1 if mesh.face_textures is None else mesh.face_textures
    return replace(
        mesh,
        vertices=corners.reshape(-1, 3),
        faces=np.arange(3 * len(corners), dtype=np.int32).reshape(-1, 3),
        normals=normals.reshape(-1, 3),
        colours=colours.reshape(-1, 3),
        uv=uv.reshape(-1, 2).astype(np.float32),
        textures=np.stack([*kept, texture]),
        face_textures=np.where(chosen, len(kept), before).astype(np.int32),
    )


def _label(photographs: PhotographPool, rng: np.random.Generator) -> Image.Image:
    """As on packaging: a few inks, bands and badges, inset photographs and lettering."""
    inks = [
        tuple(round(255 * value) for value in colorsys.hsv_to_rgb(*rng.uniform((0, 0.2, 0.4), 1))) for _ in range(4)
    ]
    inks += [(245, 245, 240), (20, 20, 25)]

    def ink() -> tuple[int, ...]:
        return inks[rng.integers(len(inks))]

    size = (PRINT_SIDE, PRINT_SIDE)
    label = photographs.crop(PRINT_SIDE, rng) if rng.random() < 0.3 else Image.new("RGB", size, ink())
    pen = ImageDraw.Draw(label)
    for _ in range(rng.integers(5, 16)):
        x, y = rng.integers(-20, PRINT_SIDE - 20, 2).tolist()
        width, height = rng.integers(15, 100, 2).tolist()
        kind = rng.random()
        if kind < 0.2:
            pen.rectangle((0, y, PRINT_SIDE, y + height // 2), ink())
        elif kind < 0.65:
            (pen.ellipse if kind < 0.45 else pen.rectangle)((x, y, x + width, y + height), ink())
        else:
            label.paste(photographs.crop(width + 20, rng), (x, y))
    for _ in range(rng.integers(5, 14)):
        height = int(7 * 6 ** rng.random())
        lines = ["".join(rng.choice(LETTERS, rng.integers(3, 11))) for _ in range(1 + (height < 12) * rng.integers(5))]
        colour = ink()
        place = rng.integers(-10, PRINT_SIDE - 30, 2).tolist()
        pen.text(
            place, "\n".join(lines), colour, _font(height), spacing=1, stroke_width=height // 22, stroke_fill=colour
        )
    return label
