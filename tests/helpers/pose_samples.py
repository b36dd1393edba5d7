"""A small lopsided mesh, tiny models, and a data set in BOP's layout that is rendered from the mesh."""

import json
from fractions import Fraction

import av
import numpy as np
import torch
import trimesh
from PIL import Image
from scipy.spatial.transform import Rotation

from capsie_hub import CapsIE, ModelConfig, SearchSettings
from capsie_hub.mesh import TriangleMesh, render
from capsie_hub.pose.cameras.geometry import rigid

INTRINSICS = np.array([[300.0, 0, 158.5], [0, 305, 121], [0, 0, 1]])
SIZE = (320, 240)
SHORT_SEARCH = SearchSettings(
    looks=2, candidates=2, verify_size=64, refine_size=128, frame_tokens=192, windows=2, places=2, place_candidates=2
)
BLOCKS = [
    ([(0, 0, 0), (80, 20, 40)], (220, 60, 40)),
    ([(0, 20, 0), (20, 60, 40)], (40, 90, 220)),
    ([(60, 20, 0), (80, 40, 20)], (240, 220, 50)),
]


def bracket():
    """In millimetres, and off its origin."""
    boxes = [trimesh.creation.box(bounds=bounds) for bounds, _ in BLOCKS]
    joined = trimesh.util.concatenate(boxes)
    return TriangleMesh(joined.vertices, joined.faces, np.repeat([colour for _, colour in BLOCKS], 8, axis=0))


def write_mesh(mesh, path):
    colours = np.rint(255 * mesh.colours).astype(np.uint8)
    trimesh.Trimesh(mesh.vertices, mesh.faces, vertex_colors=colours, process=False).export(path)
    return path


def tiny_model(projector="geometric"):
    torch.manual_seed(0)
    if projector == "geometric":
        settings = {"encoder": "test_vit", "blocks": (1, 2), "projector_width": 32, "neck_layers": 0, "image_size": 64}
    else:
        settings = {"encoder": "test_resnet", "image_size": 32, "primary_kernel": 1}
    return CapsIE(ModelConfig(projector=projector, capsules=8, **settings)).eval()


def placed(seed, position=(60, -30, 420)):
    """A random pose with the bracket's middle at `position`."""
    rotation = Rotation.random(random_state=seed).as_matrix()
    return rigid(rotation, np.array(position) - rotation @ (40, 30, 20))


def photograph(pose, mesh=None):
    """The picture, its mask and its box."""
    view = render(mesh or bracket(), pose, INTRINSICS, SIZE)
    image = Image.fromarray(np.where(view.mask[..., None], view.image, np.uint8(128)))
    return image, view.mask, Image.fromarray(view.mask).getbbox()


def write_clip(path, picture=None, *, count=2, first=0, codec="h264", pixel_format="yuv420p", setup=None):
    """A video of a still picture. Frames before time 0 are hidden by an edit list, and `setup` changes the stream."""
    frame = picture or av.VideoFrame.from_image(Image.new("RGB", (64, 48), "teal"))
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25, width=frame.width, height=frame.height, pix_fmt=pixel_format)
        if setup:
            setup(stream)
        for frame.pts in range(first, first + count):
            frame.time_base = Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_bop(root, poses, *, facts=None, visibility=None):
    """One scene, with the bracket as object 7, and one frame for each pose."""
    scene = root / "test" / "000002"
    (scene / "rgb").mkdir(parents=True)
    (root / "models").mkdir()
    write_mesh(bracket(), root / "models" / "obj_000007.ply")
    truth = {}
    details = {}
    for number, pose in enumerate(poses):
        image, _, (left, top, right, bottom) = photograph(pose)
        image.save(scene / "rgb" / f"{number:06}.png")
        truth[number] = [{"obj_id": 7, "cam_R_m2c": pose[:3, :3].ravel().tolist(), "cam_t_m2c": pose[:3, 3].tolist()}]
        share = visibility[number] if visibility else 1.0
        details[number] = [{"bbox_visib": [left, top, right - left - 1, bottom - top - 1], "visib_fract": share}]
    files = {
        scene / "scene_gt.json": truth,
        scene / "scene_gt_info.json": details,
        scene / "scene_camera.json": {number: {"cam_K": INTRINSICS.ravel().tolist()} for number in truth},
        root / "models" / "models_info.json": {7: {"diameter": 107.7, **(facts or {})}},
    }
    for path, content in files.items():
        path.write_text(json.dumps(content))
    return root
