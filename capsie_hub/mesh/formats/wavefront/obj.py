"""Wavefront OBJ."""

import io
import re
from array import array

import numpy as np

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh.assets import Assets
from capsie_hub.mesh.formats.common.polygons import triangulate
from capsie_hub.mesh.formats.common.text import Rows, joined_lines, plain_text, read_rows, word_starts
from capsie_hub.mesh.formats.wavefront.mtl import Library
from capsie_hub.mesh.limits import check_faces
from capsie_hub.mesh.parts import NO_MATERIAL, Material, Part, groups, truncated, unit_range


def read_obj(content: bytes, assets: Assets) -> list[Part]:
    text = plain_text(content)
    check_faces(text.count(b"\nf ") + text.count(b"\nf\t"))
    _check_last_line(text)
    lines, states, names = _sort_lines(text)
    if lines[b"surf"]:
        if not lines[b"f"]:
            raise CapsIEError("it holds only free-form (NURBS) surfaces, which are not read. Export it as polygons.")
        assets.warn("its free-form (NURBS) surfaces are left out")
    if not lines[b"f"]:
        return []
    rows = read_rows(bytes(lines[b"v"]))
    if (rows.lengths < 3).any():
        raise CapsIEError("some of its vertices have fewer than three coordinates. Export it again.")
    vertices = rows.columns(0, 3)
    colours = _vertex_colours(rows, text)
    uv = read_rows(bytes(lines[b"vt"])).columns(0, 2, default=0.0)
    corners, sizes = _corners(bytes(lines[b"f"]), states)
    triangles, polygons = triangulate(vertices, corners[:, 0], sizes)
    if len(uv) and corners[:, 1].max() >= len(uv):
        assets.warn("some faces name texture coordinates that it does not have, so a plain colour stands in")
    has_uv = ((corners[:, 1] >= 0) & (corners[:, 1] < len(uv)))[triangles].all(axis=1)

    library = Library([line.strip().decode() for line in lines[b"mtllib"].splitlines()], assets)
    parts = []
    by_key = dict(groups(2 * states[polygons, 2] + has_uv))
    for key, members in by_key.items():
        material = library.material(names[key // 2], is_alone=len(names) == 1) or NO_MATERIAL
        if material.texture is not None and key | 1 not in by_key:
            assets.warn("a textured part has no texture coordinates, so a plain colour stands in")
        own_uv = uv if key % 2 and material.texture is not None else None
        parts.append(_part(corners[triangles[members].ravel()], vertices, colours, own_uv, material))
    return parts[::-1]  # of two coincident faces the first is drawn, and a later material is the one painted on top


def _check_last_line(text: bytes) -> None:
    """OBJ states no length, so a cut shows only where it leaves half a statement."""
    keyword, *words = text[text.rfind(b"\n", 0, -1) + 1 :].partition(b"#")[0].split() or [b""]
    is_short = len(words) < {b"v": 3, b"vn": 3, b"vt": 1, b"f": 3}.get(keyword, 0)
    if is_short or (keyword == b"f" and _shape(words[-1]) != _shape(words[-2])):
        raise truncated()


def _shape(corner: bytes) -> list[bool]:
    return [bool(index.strip(b"-")) for index in corner.split(b"/")]


def _sort_lines(text: bytes) -> tuple[dict[bytes, bytearray], np.ndarray, list[str | None]]:
    """The lines by keyword, each face's (vertices so far, UVs so far, material), and the materials' names."""
    lines = {keyword: bytearray() for keyword in (b"v", b"vt", b"f", b"mtllib", b"surf")}
    counts = dict.fromkeys(lines, 0)
    states = array("i")
    materials: dict[str | None, int] = {None: 0}
    material = 0
    for line in io.BytesIO(joined_lines(text)):
        words = line.split(None, 1)
        if len(words) < 2:
            continue
        keyword, rest = words
        if keyword in (b"v", b"vt", b"f") and b"#" in rest and not (rest := rest.partition(b"#")[0] + b"\n").strip():
            continue
        if keyword in lines:
            lines[keyword] += rest
            counts[keyword] += 1
        if keyword == b"f":
            states.extend((counts[b"v"], counts[b"vt"], material))
        elif keyword == b"usemtl":
            material = materials.setdefault(b" ".join(rest.split()).decode(), len(materials))
    return lines, np.array(states).reshape(-1, 3), list(materials)


def _corners(text: bytes, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(corners, 2): the vertex and the UV of each, counted from 0, with -1 for no UV. And the size of each polygon."""
    for gap in (b"/", b" ", b"\t", b"\n"):
        text = text.replace(b"/" + gap, b"/0" + gap)
    spaced = text.replace(b"/", b" ")
    rows = read_rows(spaced, np.int64)
    follows_slash = np.frombuffer(text, np.uint8)[word_starts(spaced) - 1] == ord("/")
    firsts = np.flatnonzero(~follows_slash)
    sizes = np.diff(np.searchsorted(firsts, rows.starts), append=len(firsts))
    has_second = np.append(follows_slash, False)[firsts + 1]
    corners = np.stack([rows.values[firsts], rows.values[firsts + has_second] * has_second], axis=1)
    return corners + np.where(corners < 0, np.repeat(states[:, :2], sizes, axis=0), -1), sizes


def _vertex_colours(rows: Rows, text: bytes) -> np.ndarray | None:
    """(V, 3), with NaN for a vertex that has none. They follow the coordinates, or stand in ZBrush's comments."""
    if (rows.lengths >= 6).any():
        # Seven numbers are x y z w r g b or x y z r g b a, and both w and a are nearly always 1.
        fourth, _, _, seventh = rows.columns(3, 4).T
        has_weight = (rows.lengths == 7).all() and (fourth == 1).all() and (seventh != 1).any()
        colours = rows.columns(4 if has_weight else 3, 3)
        return np.where(rows.lengths[:, None] >= 6, unit_range(colours), np.nan)
    painted = b"".join(re.findall(rb"#MRGB ([0-9a-fA-F]+)", text))
    if painted and len(painted) == 8 * len(rows.lengths):
        return np.frombuffer(bytes.fromhex(painted.decode()), np.uint8).reshape(-1, 4)[:, 1:] / 255
    return None


def _part(
    corners: np.ndarray, vertices: np.ndarray, colours: np.ndarray | None, uv: np.ndarray | None, material: Material
) -> Part:
    keys = corners[:, 0] if uv is None else corners[:, 0] * len(uv) + corners[:, 1]
    _, first, faces = np.unique(keys, return_index=True, return_inverse=True)
    used, used_uv = corners[first].T
    shown = material.colour
    # Exporters write white for vertices that were never painted.
    if colours is not None and (material is NO_MATERIAL or (colours[used] < 1).any()):
        shown = np.where(np.isnan(colours[used]), shown, colours[used])
    own_uv = None if uv is None else uv[used_uv] * material.scale + material.offset
    return Part(vertices[used], faces.reshape(-1, 3), shown, material.opacity, own_uv, material.texture)
