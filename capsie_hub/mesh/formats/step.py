"""STEP, turned into triangles by Open CASCADE."""

import importlib.util
import re
import subprocess
import sys
import tempfile
from codecs import BOM_UTF8
from dataclasses import replace
from pathlib import Path

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh import limits
from capsie_hub.mesh.assets import Assets, read_file
from capsie_hub.mesh.formats.gltf.document import Document
from capsie_hub.mesh.formats.gltf.scene import read_gltf
from capsie_hub.mesh.parts import Part, truncated

FACE = re.compile(rb"=\s*(?:ADVANCED_FACE|FACE_SURFACE)\s*\(")
ASSUMED_UNIT = 1e-3  # by Open CASCADE, of a file that states none
PREFIXES = {b"$": 1.0, b"KILO": 1e3, b"DECI": 0.1, b"CENTI": 0.01, b"MILLI": 1e-3, b"MICRO": 1e-6, b"NANO": 1e-9}

# Open CASCADE prints as it likes, takes memory without bound and can crash, so it gets a process of its own.
# The tolerances are relative to each edge's size, and in radians, so a part's units do not matter.
CONVERTER = """
import os, sys
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # the buffers of many threads would count towards the limit
import cascadio
if sys.platform == "linux":
    import resource
    limit = min(each for each in (int(sys.argv[1]), *resource.getrlimit(resource.RLIMIT_DATA)) if each > 0)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
tolerances = dict(tol_linear=0.01, tol_angular=0.25, tol_relative=True)
cascadio.step_to_glb("in.step", "out.glb", **tolerances, merge_primitives=False, use_parallel=False)
"""


def read_step(content: bytes, assets: Assets) -> list[Part]:
    content = content.removeprefix(BOM_UTF8).lstrip()
    if b"ISO-10303-21" not in content[:1024]:
        raise CapsIEError("it is not a readable STEP file (ISO 10303-21). Export it again, without compression.")
    end = content.rfind(b"END-ISO-10303-21")
    if end < 0:
        raise truncated()
    if importlib.util.find_spec("cascadio") is None:
        raise CapsIEError(
            "it is a STEP file, which needs the step extra. In a clone of CapsIE, run: pip install '.[step]'"
        )
    limits.check_faces(content.count(b"ADVANCED_FACE") + content.count(b"POLY_LOOP"))
    if re.search(rb"\bAPPLIED_EXTERNAL_IDENTIFICATION_ASSIGNMENT\s*\(", content):
        assets.warn("the parts that it keeps in other files are left out")
    converted = _triangulated(content[:end] + b"END-ISO-10303-21;\n", assets)
    parts = read_gltf(converted, assets)
    # Names and comments may hold any punctuation.
    code = re.sub(rb"(?s)'[^']*'|/\*.*?(?:\*/|\Z)", lambda text: b"''" if text[0][:1] == b"'" else b" ", content)
    if (lost := len(FACE.findall(code)) - _distinct_faces(Document(converted, assets))) > 0:
        assets.warn(f"{lost:,} of its faces could not be turned into triangles, and are left out")
    unit = _unit(code, assets)
    assets.unit = unit and float(f"{unit:.12g}")  # an inch is 0.0254, whichever factors define it
    return [replace(part, vertices=part.vertices / (unit or ASSUMED_UNIT)) for part in parts]


def _triangulated(content: bytes, assets: Assets) -> bytes:
    """As a GLB file, in metres."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in.step").write_bytes(content)
        command = [sys.executable, "-c", CONVERTER, str(limits.MAX_STEP_MEMORY)]
        result = subprocess.run(command, cwd=folder, capture_output=True, stdin=subprocess.DEVNULL, check=False)
        if result.returncode:
            cause = b"".join(result.stderr.strip().splitlines()[-1:]).decode(errors="replace")
            raise CapsIEError(
                f"Open CASCADE failed on it ({cause or f'status {result.returncode}'}). It may need more than the "
                f"limit of {limits.MAX_STEP_MEMORY:,} bytes of memory. Export it as a mesh from your CAD program."
            )
        if not Path(folder, "out.glb").exists():
            raise CapsIEError("it holds no faces that Open CASCADE can read. Export it with its solids or surfaces.")
        if b"*** ERR Step" in result.stdout:
            assets.warn("some of its entities are damaged or absent, so faces may be missing")
        return read_file(Path(folder, "out.glb"))


def _distinct_faces(converted: Document) -> int:
    """Open CASCADE writes a primitive for each placed face that it can draw. Copies of a face share their vertices."""
    meshes = converted.json.get("meshes", ())
    return len({primitive["attributes"]["POSITION"] for mesh in meshes for primitive in mesh["primitives"]})


def _unit(code: bytes, assets: Assets) -> float | None:
    """The length in metres of the unit that the file's shapes are in."""
    assigned = re.findall(rb"GLOBAL_UNIT_ASSIGNED_CONTEXT\s*\(\s*\(([^)]*)", code)
    numbers = dict.fromkeys(re.findall(rb"#\d+", b" ".join(assigned)))
    entities = dict(re.findall(rb"(#\d+)\s*=([^;]*_UNIT\b[^;]*)", code))
    lengths = [_metres(entities, number) for number in numbers if b"LENGTH_UNIT" in entities.get(number, b"")]
    if not lengths:
        return None
    if max(lengths) > 1.0001 * min(lengths):
        assets.warn(f"its parts are in different units, so all are given in the first, which is {lengths[0]:g} m")
    return lengths[0]


def _metres(entities: dict[bytes, bytes], number: bytes) -> float:
    """A unit is the metre with a prefix, or is defined by a measure in another unit."""
    entity = re.sub(rb"\s", b"", entities[number])
    if prefix := re.search(rb"SI_UNIT\((?:\*,)?([^,]+),", entity):
        return PREFIXES[prefix[1].strip(b".")]
    if definition := re.search(rb"CONVERSION_BASED_UNIT\('[^']*',(#\d+)", entity):
        return _metres(entities, definition[1])
    value, unit = re.findall(rb"([-+.\dE]+)\)?,(#\d+)", entity)[0]
    return float(value) * _metres(entities, unit)
