"""Calibration files, lens distortion, EXIF tags and masks."""

import io
import json

import cv2
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from scipy import ndimage

from capsie_hub import CapsIEError
from capsie_hub.mesh import render
from capsie_hub.pose.cameras.depth import checked_depth, read_depth
from capsie_hub.pose.cameras.exif import assumed_camera
from capsie_hub.pose.cameras.geometry import transform
from capsie_hub.pose.cameras.lens import Camera, Distortion
from capsie_hub.pose.found import Pose, draw_overlay
from capsie_hub.pose.inputs import checked_camera, checked_mask, observe
from capsie_hub.pose.target.shape import Shape
from helpers.pose_samples import INTRINSICS, SIZE, bracket, placed

pytestmark = pytest.mark.filterwarnings("error")

BARREL = (-0.25, 0.04, 0.001, -2e-05, 0.0)
ROS = """image_width: 320
image_height: 240
camera_name: front
camera_matrix:
  rows: 3
  cols: 3
  data: [300., 0., 158.5, 0., 305., 121., 0., 0., 1.]
distortion_model: plumb_bob
distortion_coefficients:
  rows: 1
  cols: 5
  data: [-0.25, 0.04, 0.001, -2e-05, 0]
"""
CAMERA_INFO = """header:
  frame_id: front
height: 240
width: 320
distortion_model: "plumb_bob"
D: [-0.25, 0.04, 0.001, -2e-05, 0.0]
K: [300.0, 0.0, 158.5, 0.0, 305.0, 121.0, 0.0, 0.0, 1.0]
---
"""
FISHEYE = ROS.replace("plumb_bob", "equidistant").replace("cols: 5", "cols: 4").replace(", 0]", "]")


def written(folder, text, encoding="utf-8"):
    (folder / "camera.yaml").write_text(text, encoding)
    return folder / "camera.yaml"


def saved(image, form="PNG", **tags):
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.Base[name]: value for name, value in tags.items()}
    image.save(file := io.BytesIO(), form, **({"exif": exif.tobytes()} if tags else {}))
    return file.getvalue()


def test_every_form_of_a_calibration_reads_alike(tmp_path):
    cameras = [
        checked_camera(written(tmp_path, text, encoding), SIZE)
        for text in (ROS, CAMERA_INFO)
        for encoding in ("utf-8", "utf-8-sig", "utf-16")
    ]
    for name in ("a.yml", "a.xml", "a.json"):
        storage = cv2.FileStorage(str(tmp_path / name), cv2.FILE_STORAGE_WRITE)
        storage.write("cameraMatrix", INTRINSICS)
        storage.write("distCoeffs", np.array([BARREL]))
        storage.release()
        cameras.append(checked_camera(str(tmp_path / name), SIZE))
    for camera in cameras:
        assert camera.intrinsics == pytest.approx(INTRINSICS)
        assert camera.distortion.coefficients == pytest.approx(BARREL)
    plain = checked_camera(written(tmp_path, json.dumps({"fx": 300, "fy": 305, "cx": 158.5, "cy": 121})), SIZE)
    assert plain.intrinsics == pytest.approx(INTRINSICS) and plain.distortion is None


K = "K: [300, 0, 158.5, 0, 305, 121, 0, 0, 1]\n"
SENSOR = "width: 1280\nheight: 960\nbinning_x: {}\nbinning_y: {}\nK: [{}, 0, {}, 0, 610, 442.5, 0, 0, 1]\n"
ROI = "roi: {{x_offset: 100, y_offset: 200, width: {}, height: 480, do_rectify: False}}"
REALSENSE = (
    '{{"fx": 300, "fy": 305, "ppx": 158.5, "ppy": 121, "model": "{}", "coeffs": [-0.25, 0.04, 0.001, -2e-5, 0]}}'
)
XML = "<camera><fx>300</fx><fy>305</fy><cx>158.5</cx><cy>121</cy>{}</camera>"
KALIBR = """cam0:
  camera_model: pinhole
  distortion_coeffs: [-0.25, 0.04, 0.001, -2e-05]
  distortion_model: radtan
  intrinsics: [600, 610, 317.5, 242.5]
  resolution: [640, 480]
"""


@pytest.mark.parametrize(
    ("text", "distortion"),
    [
        ("# K\n3e+02 0 158.5\n0 305 121\n0 0 1\n", None),
        ("[[300., 0., 158.5],\r\n [0., 305., 121.],\r\n [0., 0., 1.]]", None),
        ('{"width": 320, "height": 240, "intrinsic_matrix": [300, 0, 0, 0, 305, 0, 158.5, 121, 1]}', None),
        ('{\n// flags: +fix_k3\n"url": "a://b", "K": [300, 0, 158.5, 0, 305, 121, 0, 0, 1.] // K\n}', None),
        (SENSOR.format(2, 2, 600, 417.5) + ROI.format(640), None),
        (SENSOR.format(1, 2, 300, 258.5) + ROI.format(320), None),
        (K + "board: {width: 8, height: 6}\nper_view_errors: [0.2, 0.3, 0.2, 0.1, 0.2]\nk1: 0", None),
        (K + f"dist_vec: {list(BARREL)}", ("opencv", BARREL)),
        (K + f"kc: {list(BARREL)}", ("opencv", BARREL)),
        (K + f"lens: {{distortion: {{coefficients: {list(BARREL)}}}}}", ("opencv", BARREL)),
        (K + f"distortion: {{model: equidistant, coeffs: {list(BARREL)}}}", ("fisheye", BARREL[:4])),
        (K + "camera_model: OPENCV_FISHEYE", ("fisheye", (0, 0, 0, 0))),
        (KALIBR, ("opencv", BARREL[:4])),
        (KALIBR.replace("radtan", "radial-tangential"), ("opencv", BARREL[:4])),
        (REALSENSE.format("distortion.inverse_brown_conrady"), ("opencv", BARREL)),
        (REALSENSE.format("distortion.kannala_brandt4"), ("fisheye", BARREL[:4])),
        (K + f"fisheye: yes\nD: {list(BARREL)}", ("fisheye", BARREL[:4])),
        (K + "flip: false\nrotation: [0.1, 0.2, 0.3]", None),
        ("K: [600, 0, 317.5, 0, 610, 242.5, 0, 0, 1]\nsize: [640, 480]", None),
        ("Camera1: {fx: 600, fy: 610, cx: 317.5, cy: 242.5}\nCamera.width: 640\nCamera.height: 480", None),
    ],
)
def test_every_field_that_changes_the_geometry_is_applied(tmp_path, text, distortion):
    camera = checked_camera(written(tmp_path, text), SIZE)
    assert camera.intrinsics == pytest.approx(INTRINSICS)
    assert camera.distortion == distortion


def test_a_scenes_entry_is_chosen_by_the_pictures_name_and_scales_integer_depth(tmp_path):
    entries = {str(number): {"cam_K": INTRINSICS.ravel().tolist(), "depth_scale": 0.1} for number in (0, 12)}
    camera = checked_camera(written(tmp_path, json.dumps(entries)), SIZE)
    for depth in (np.full(SIZE[::-1], 4000, np.uint16), np.full(SIZE[::-1], 400.0)):
        assert checked_depth(depth, camera, radius=50)[0, 0] == pytest.approx(8)
    entries["12"]["cam_K"][0] = 310
    file = written(tmp_path, json.dumps(entries))
    assert [checked_camera(file, SIZE, name).intrinsics[0, 0] for name in ("000000.png", "000012.png")] == [300, 310]
    with pytest.raises(CapsIEError, match="cam_K or depth_scale varies"):
        checked_camera(file, SIZE, "photo.png")


def test_a_pgm_file_is_read_as_it_is_stored_or_refused():
    values = np.full((2, 2), 800, ">u2").tobytes()
    assert (read_depth(b"P5 2 2 65535\n" + values) == 800).all()
    with pytest.raises(CapsIEError, match="rescaled"):
        read_depth(b"P5 2 2 4095\n" + values)


def test_the_largest_half_float_is_a_hole():
    assert read_depth(np.float16([[800, 65504]] * 2)).max() == 800


def test_skew_is_kept_beside_distortion():
    skewed = INTRINSICS + np.diag([20, 0], k=1)
    camera = Camera(skewed, SIZE, distortion=Distortion("opencv", (-0.2, 0, 0, 0, 0)))
    x, y, _ = skewed @ (0, 0.3 * (1 - 0.2 * 0.3**2), 1) + 0.5
    assert camera.box_around(np.array([[0, 0.3, 1]])) == pytest.approx((x, y, x, y))


def test_a_calibration_is_rescaled_and_its_maps_are_kept(tmp_path):
    camera = checked_camera(written(tmp_path, ROS), (640, 480))
    assert camera.intrinsics == pytest.approx(np.array([[600, 0, 317.5], [0, 610, 242.5], [0, 0, 1]]))
    assert checked_camera(tmp_path / "camera.yaml", (640, 480)) is camera


@pytest.mark.parametrize(
    ("text", "size", "message"),
    [
        (ROS, (240, 320), "another shape. Turn"),
        (ROS, (320, 180), "another shape"),
        (ROS.replace("plumb_bob", "double_sphere"), SIZE, "not supported"),
        (ROS.replace("158.5", "158,5"), SIZE, "as many numbers"),
        (ROS.replace("-0.25, 0.04, 0.001", "-0,25, 0,04, 0,001"), SIZE, "as many numbers"),
        (ROS.replace("300.", "0."), SIZE, "impossible"),
        ("fx: 300\nfy: 300\ncx: 160\ncy: 120\nk1: -0.2", SIZE, "k1 is not understood"),
        ("[image]\nwidth\n320", SIZE, "cannot be read"),
        ("", SIZE, "no camera matrix.*--intrinsics"),
        (K + "D: [-0.02, 0.01, -0.004, 0.0005]", SIZE, "Add the field distortion_model"),
        (K + "lens: {radial: [-0.2, 0.1]}", SIZE, "lens.radial is not understood"),
        (K + "bend: [-0.2, 0.1, 0, 0, 0]", SIZE, "bend is not understood"),
        (K + "roi: [10, 10, 320, 240]", SIZE, "roi is not understood"),
        (K + "flip_horizontal: true", SIZE, "flip_horizontal is not understood"),
        (K + "mirror: 1", SIZE, "mirror is not understood"),
        (K + "rotation: 180", SIZE, "rotation is not understood"),
        (K + "fisheye: {k1: 0.1}", SIZE, "fisheye.k1 is not understood"),
        (K + "image_shape: [264, 352]", SIZE, "image_shape is not understood"),
        (K + "DepthMapFactor: 5000", SIZE, "DepthMapFactor is not understood"),
        (XML.format('<distortion k1="-0.2"/>'), SIZE, "distortion.k1 is not understood"),
        (f"<rig>{2 * XML.format('')}</rig>", SIZE, "several cameras"),
        *((REALSENSE.format(model), SIZE, "not supported") for model in ("distortion.ftheta", "5", "KB4")),
        (K + "camera_matrix: [900, 0, 150, 0, 900, 121, 0, 0, 1]", SIZE, "camera matrices that differ"),
        (K + "fx: 900\nfy: 900\ncx: 150\ncy: 121", SIZE, "camera matrices that differ"),
        (K + "---\nK: [900, 0, 150, 0, 900, 121, 0, 0, 1]", SIZE, "several cameras"),
        (K + "radial: [{value: -0.2}]", SIZE, "radial.0.value is not understood"),
        (K + "camera_model: omni", SIZE, "camera_model, omni, is not supported"),
        (K + "P: [280, 0, 150, 0, 0, 280, 121, 0, 0, 0, 1, 0]", SIZE, "P differs"),
        (SENSOR.format(1, 1, 600, 417.5) + ROI.format(640), (1280, 960), "Delete the roi"),
        (KALIBR + KALIBR.replace("cam0", "cam1"), SIZE, "cam0.intrinsics, cam1.intrinsics"),
    ],
)
def test_a_bad_calibration_is_explained(tmp_path, text, size, message):
    with pytest.raises(CapsIEError, match=message):
        checked_camera(written(tmp_path, text), size)


@pytest.mark.parametrize("text", [ROS, FISHEYE], ids=["barrel", "fisheye"])
def test_distortion_is_undone_for_the_search_and_put_back_in_the_results(tmp_path, text):
    """The user's mask is made from the models' equations, apart from OpenCV."""
    truth = placed(1, position=(190, 120, 450))
    mesh = bracket()
    shares = np.random.default_rng(0).dirichlet([0.3] * 3, 4000)
    points = transform(truth, (shares @ mesh.vertices[mesh.faces]).reshape(-1, 3))
    rays = points[:, :2] / points[:, 2:]
    radius = np.linalg.norm(rays, axis=1, keepdims=True)
    angle = np.arctan(radius) if text is FISHEYE else radius
    bent = rays / radius * angle * (1 + BARREL[0] * angle**2 + BARREL[1] * angle**4)
    pixels = bent * (300, 305) + (158.5, 121)
    mask = np.zeros(SIZE[::-1], bool)
    mask[tuple(np.rint(pixels).astype(int).T[::-1])] = True
    box = (*(pixels.min(0) + 0.5), *(pixels.max(0) + 0.5))

    shot, masks_box, camera = observe(Image.fromarray(mask), intrinsics=written(tmp_path, text), mask=mask)
    pinhole = render(mesh, truth, shot.intrinsics, shot.image.size).mask
    depth = np.array(camera.undistorted(Image.fromarray(np.float32(450) * mask)))
    assert set(np.unique(depth)) == {0, 450}
    for seen in (np.array(shot.image)[..., 0] > 140, np.array(shot.mask.image) > 127, depth > 0):
        assert (seen & pinhole).sum() / (seen | pinhole).sum() > 0.88
    straight_box = Image.fromarray(pinhole).getbbox()
    assert masks_box == pytest.approx(straight_box, abs=2)
    assert camera.undistorted_box(box) == pytest.approx(straight_box, abs=4)

    shape = Shape(mesh)
    pose = np.diag([1 / shape.radius] * 3 + [1]) @ truth @ np.linalg.inv(shape.shape_from_mesh)
    found = Pose.of_shape(shape, camera, pose, 0.9)
    assert found.box == pytest.approx(box, abs=1)
    assert found.image_size == SIZE and found.intrinsics == pytest.approx(INTRINSICS)
    red, green, blue = np.array(draw_overlay(Image.new("RGB", SIZE), shape, found), int).transpose(2, 0, 1)
    outline = (red == 0) & (green > 100) & (blue > 80)
    assert outline.sum() > 100 and ndimage.distance_transform_edt(mask == 0)[outline].max() <= 2


@pytest.mark.parametrize("size", [(240, 320), (480, 360), (400, 300), (320, 180)])
def test_intrinsics_for_another_size_or_orientation_give_a_warning(size):
    with pytest.warns(UserWarning, match="another size or orientation"):
        checked_camera(INTRINSICS, size)


def test_render_takes_four_numbers():
    views = [render(bracket(), placed(1), camera, SIZE) for camera in (INTRINSICS, (300, 305, 158.5, 121))]
    assert views[0].mask.any() and np.array_equal(views[0].depth, views[1].depth)


@pytest.mark.parametrize(("tagged", "source"), [(6000, "exif"), (640, "guess"), (2048, "guess")])
def test_a_focal_plane_density_is_believed_only_for_a_real_sensor(tagged, source):
    tags = {"FocalLength": 33.75, "FocalPlaneXResolution": 6000 / 36 * 25.4, "ExifImageWidth": tagged}
    camera = assumed_camera(saved(Image.new("RGB", (640, 480)), "JPEG", **tags), (640, 480))
    assert camera.source == source
    assert camera.intrinsics[0, 0] == pytest.approx(600 if source == "exif" else 554.7, abs=0.1)


def test_a_cropped_picture_with_its_old_tags_gives_a_warning():
    tags = {"FocalLengthIn35mmFilm": 32, "ExifImageWidth": 640, "ExifImageHeight": 480}
    assumed_camera(saved(Image.new("RGB", (240, 320)), "JPEG", **tags), (240, 320))  # turned and halved
    with pytest.warns(UserWarning, match="cropped"):
        assumed_camera(saved(Image.new("RGB", (340, 340)), "JPEG", **tags), (340, 340))


def test_labels_are_refused_and_one_label_is_read_in_every_form():
    labels = np.zeros(SIZE[::-1], np.uint8)
    labels[100:200, 50:150] = 1
    labels[20:60, 200:260] = 2

    def forms(values):
        palette = Image.fromarray(values)
        palette.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
        see_through = palette.copy()
        see_through.info["transparency"] = 0
        deep = [Image.fromarray(values.astype(np.uint16) * step) for step in (1, 1000)]
        pictures = [palette, see_through, palette.convert("RGB"), Image.fromarray(100 * values), *deep]
        return [values, torch.tensor(values).long(), torch.tensor(values) / 255, *pictures, *map(saved, pictures)]

    for form in forms(labels):
        with pytest.raises(CapsIEError, match="several labels"):
            checked_mask(form, SIZE)
    one = labels % 2
    smooth = [saved(Image.fromarray(255 * one), "JPEG"), ndimage.uniform_filter(255 * one, 3)]
    for form in forms(one) + smooth:
        assert checked_mask(form, SIZE)[1] == (50, 100, 150, 200)
    with pytest.warns(UserWarning, match="whole border"):
        checked_mask(one == 0, SIZE)
