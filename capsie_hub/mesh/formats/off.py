"""Geomview's OFF, with its variants such as COFF and NOFF."""

import re

import numpy as np

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh.assets import Assets
from capsie_hub.mesh.formats.common.polygons import ranks, triangulate
from capsie_hub.mesh.formats.common.text import plain_text, read_rows
from capsie_hub.mesh.limits import check_faces
from capsie_hub.mesh.parts import Part, from_corners, miscounted, truncated, unit_range
from capsie_hub.mesh.triangle_mesh import GREY

# ModelNet's files have no space between the keyword and the counts.
HEADER = re.compile(rb"\s*(?:([A-Z4n]*)OFF\s*)?(BINARY|(\d{1,18})\s+(\d{1,18}))[^\n]*\n")


def read_off(content: bytes, assets: Assets) -> list[Part]:
    text = re.sub(rb"#.*", b"", plain_text(content))
    header = HEADER.match(text)
    if header is None:
        raise CapsIEError("it is not a readable OFF file. Export it again.")
    prefix = header[1] or b""
    if header[2] == b"BINARY" or b"4" in prefix or b"n" in prefix:
        raise CapsIEError("binary OFF, 4OFF and nOFF are not read. Export it as plain OFF.")
    vertex_count = int(header[3])
    face_count = int(header[4])
    check_faces(face_count)
    rows = read_rows(text[header.end() :].rstrip(b"-+.e \n") + b"\n")  # a cut may leave half a number
    if len(rows.lengths) < vertex_count + face_count:
        raise truncated()
    if (rows.lengths[vertex_count + face_count :] > 3).any():  # shorter rows may be edges
        raise miscounted()
    points = rows.take(slice(vertex_count))
    polygons = rows.take(slice(vertex_count, vertex_count + face_count))
    sizes = polygons.values[polygons.starts].astype(np.int64)
    if (sizes >= polygons.lengths).any():
        raise truncated()
    vertices = points.columns(0, 3)
    corners = polygons.values[np.repeat(polygons.starts + 1, sizes) + ranks(sizes)].astype(np.int64)
    triangles, owners = triangulate(vertices, corners, sizes)

    painted = polygons._replace(starts=polygons.starts + 1 + sizes, lengths=polygons.lengths - 1 - sizes)
    if (painted.lengths >= 3).any():
        return [from_corners(vertices, corners[triangles], _colours(painted.columns(0, 3))[owners, None])]
    if (painted.lengths == 1).any():
        assets.warn("its colours are indices into a colour map that it does not hold, so grey stands in")
    colours = _colours(points.columns(6 if b"N" in prefix else 3, 3)) if b"C" in prefix else GREY
    return [Part(vertices, corners[triangles], colours)]


def _colours(values: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(values).any(axis=1, keepdims=True), GREY, unit_range(values))
