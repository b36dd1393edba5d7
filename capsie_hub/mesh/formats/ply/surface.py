"""The faces, colours and textures in the tables of a PLY file."""

import re

import numpy as np

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh.assets import Assets
from capsie_hub.mesh.formats.common.polygons import split_runs, triangulate
from capsie_hub.mesh.formats.common.text import Rows
from capsie_hub.mesh.formats.ply.elements import Element, read_elements, read_header
from capsie_hub.mesh.limits import check_faces
from capsie_hub.mesh.parts import Part, check_indices, eight_bit, from_corners, groups, miscounted, unit_range
from capsie_hub.mesh.pictures import Texture
from capsie_hub.mesh.triangle_mesh import GREY

CORNER_NAMES = ("vertex_indices", "vertex_index", "vertex_ids", "vertices")
COLOUR_NAMES = (
    "red green blue",
    "r g b",
    "diffuse_red diffuse_green diffuse_blue",
    "diffuse_r diffuse_g diffuse_b",
    "ambient_red ambient_green ambient_blue",
)
COLOUR_LIKE = re.compile(r"(^|_)(red|colou?r|col|f_dc)($|_)")
UV_NAMES = ("s t", "u v", "texture_u texture_v", "texture_s texture_t")


def read_ply(content: bytes, assets: Assets) -> list[Part]:
    header = read_header(content)
    points = header.elements.get("vertex", Element(0))
    polygons = header.elements.get("face", Element(0))
    strips = header.elements.get("tristrips", Element(0))
    check_faces(polygons.count)
    if not polygons.count and not strips.count:
        raise CapsIEError("it holds no faces, only a point cloud. Reconstruct a surface from it first.")
    if read_elements(content, header) > 3:  # fewer cannot be a face
        assets.warn("it holds more numbers than its header declares, so faces may be missing or wrong")
    vertices = _columns(points, ("x y z",))
    if vertices is None:
        raise CapsIEError("its vertices have no x, y and z. Export it again.")
    if polygons.count:
        corners = _corners(polygons)
        # With too high a count, the first faces become vertices that no face uses, and the next are read out of step.
        if (corners.lengths < 3).any() and len(vertices) - 1 not in corners.values:
            raise miscounted()
        triangles, owners = triangulate(vertices, corners.values, corners.lengths)
        faces = corners.values[triangles]
    else:
        faces = _strip_faces(_corners(strips))
        triangles = faces
        owners = np.zeros(len(faces), np.int64)
    check_indices(faces, len(vertices))

    materials = _colours(header.elements.get("material", Element(0)), None)
    vertex_colours = _colours(points, materials)
    face_colours = _colours(polygons, materials)
    # Of the two kinds, one that was never painted is all of one colour.
    if face_colours is not None and (vertex_colours is None or (vertex_colours == vertex_colours[0]).all()):
        colours = face_colours[owners, None]
    else:
        colours = GREY if vertex_colours is None else vertex_colours[faces]

    names = [comment.split(None, 1)[-1] for comment in header.comments if comment.lower().startswith("texturefile")]
    uv = _uv(points, polygons, faces, triangles, owners) if names else None
    if uv is None:
        if names:
            assets.warn("it names a texture but has no texture coordinates, so a plain colour stands in")
        unread = [each.name for each in points.properties + polygons.properties if COLOUR_LIKE.search(each.name)]
        if unread and colours is GREY:
            assets.warn(f"the colours in its property {unread[0]} are not read, so grey stands in")
        return [from_corners(vertices, faces, colours)]
    numbers = polygons.scalars.get("texnumber", np.zeros(max(polygons.count, 1)))[owners].astype(np.int64)
    parts = []
    for number, members in groups(np.where(np.isnan(uv).any(axis=(1, 2)), -1, numbers)):
        if number >= len(names):
            assets.warn(f"it names no file for its texture {number}, so a plain colour stands in")
        picture = assets.picture(names[number]) if 0 <= number < len(names) else None
        own_colours = colours if colours.ndim == 1 else colours[members]
        texture = None if picture is None else Texture(picture)
        parts.append(from_corners(vertices, faces[members], own_colours, uv[members], texture))
    return parts


def _corners(element: Element) -> Rows:
    rows = next((element.lists[name] for name in CORNER_NAMES if name in element.lists), None)
    if rows is None:
        raise CapsIEError("its faces have no list of vertex_indices. Export it again.")
    return rows._replace(values=rows.values.astype(np.int64))


def _strip_faces(rows: Rows) -> np.ndarray:
    """A strip ends with its row, or at an index of -1."""
    corners = np.insert(rows.values, rows.starts, -1)
    breaks = np.flatnonzero(corners < 0)
    lengths = np.diff(breaks, append=len(corners)) - 1
    return corners[corners >= 0][split_runs(lengths, as_strips=True)]


def _columns(element: Element, choices: tuple[str, ...]) -> np.ndarray | None:
    for names in map(str.split, choices):
        if all(name in element.scalars for name in names):
            return np.stack([element.scalars[name].astype(np.float64) for name in names], axis=1)
    return None


def _colours(element: Element, materials: np.ndarray | None) -> np.ndarray | None:
    """Alpha is left out: many writers set it to 0 for an opaque surface."""
    types = {each.name: each.type for each in element.properties}
    for names in COLOUR_NAMES:
        if (values := _columns(element, (names,))) is not None:
            if types[names.split()[0]] in "efd":
                return unit_range(values)
            return eight_bit(values / (255 if values.max() <= 255 else 65535))
    for name in {"rgb", "rgba"} & element.scalars.keys():  # the Point Cloud Library packs them into four bytes
        packed = element.scalars[name].astype(np.float32 if types[name] == "f" else np.int64)
        return (packed.view(f"i{packed.itemsize}")[:, None] >> np.array([16, 8, 0]) & 255) / 255
    if materials is not None and "material_index" in element.scalars:
        indices = element.scalars["material_index"].astype(np.int64)
        check_indices(indices, len(materials), "materials")
        return materials[indices]
    return None


def _uv(
    points: Element, polygons: Element, faces: np.ndarray, triangles: np.ndarray, owners: np.ndarray
) -> np.ndarray | None:
    """(F, 3, 2), with NaN for a face that has none."""
    if (rows := polygons.lists.get("texcoord")) is None or not len(rows.values):
        uv = _columns(points, UV_NAMES)
        return None if uv is None else uv[faces]
    corners = _corners(polygons)
    places = rows.starts[owners, None] + 2 * (triangles - corners.starts[owners, None])
    uv = rows.values.take(places[..., None] + (0, 1), mode="clip").astype(np.float32)
    uv[(rows.lengths < 2 * corners.lengths)[owners]] = np.nan
    return uv
