"""The formats that are read, and the others that a user may take for meshes."""

from collections.abc import Callable

from capsie_hub.mesh.assets import Assets
from capsie_hub.mesh.formats.collada.scene import read_dae
from capsie_hub.mesh.formats.gltf.scene import read_gltf
from capsie_hub.mesh.formats.off import read_off
from capsie_hub.mesh.formats.ply.surface import read_ply
from capsie_hub.mesh.formats.step import read_step
from capsie_hub.mesh.formats.stl import read_stl
from capsie_hub.mesh.formats.three_mf.package import read_3mf
from capsie_hub.mesh.formats.wavefront.obj import read_obj
from capsie_hub.mesh.parts import Part

READERS: dict[str, Callable[[bytes, Assets], list[Part]]] = {
    ".obj": read_obj,
    ".glb": read_gltf,
    ".gltf": read_gltf,
    ".stl": read_stl,
    ".ply": read_ply,
    ".off": read_off,
    ".3mf": read_3mf,
    ".dae": read_dae,
    ".step": read_step,
    ".stp": read_step,
}

OTHER_SUFFIXES = frozenset(
    """.3dm .3ds .3dxml .abc .amf .blend .brep .c4d .catpart .catproduct .drc .dwg .dxf .f3d .fbx .fcstd .iam .ifc .iges
    .igs .ipt .jt .kmz .lwo .ma .max .mb .par .pcd .prt .sat .scad .skp .sldasm .sldprt .stpz .u3d .usd .usda .usdc
    .usdz .vox .vrm .vrml .vtk .vtp .vtu .wrl .x3d .x_b .x_t .zae .ztl""".split()  # noqa: SIM905
)
