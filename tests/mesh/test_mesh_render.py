"""`render`, `TriangleMesh` and the options of `load_mesh`."""

import importlib
import json
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation

from capsie_hub import CapsIEError
from capsie_hub.mesh import TriangleMesh, limits, load_mesh, render
from helpers.mesh_samples import BLUE, CORNERS, ORANGE, QUADRANTS, RED, SAMPLES, Gltf, assert_shows, load, png

K = np.array([[100.0, 0, 39.5], [0, 100, 29.5], [0, 0, 1]])
SIZE = 80, 60
FACES = [(0, 1, 2), (0, 2, 3)]


def pose_of(degrees=(0, 0, 0), translation=(0, 0, 10)):
    pose = np.eye(4)
    pose[:3, :3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    pose[:3, 3] = translation
    return pose


def test_known_points_land_where_the_camera_projects_them():
    rng = np.random.default_rng(0)
    intrinsics = np.array([[900, 12, 140.3], [0, 700, 260.8], [0, 0, 1]])
    ball = trimesh.creation.icosphere(2, 0.1)
    for _ in range(10):
        centre = rng.uniform(-0.5, 0.5, 3) + 1e6
        pose = pose_of(rng.uniform(-180, 180, 3))
        pose[:3, 3] -= pose[:3, :3] @ np.full(3, 1e6)
        view = render(TriangleMesh(ball.vertices + centre, ball.faces), pose, intrinsics, size=(301, 450))
        x, y, z = intrinsics @ (pose[:3, :3] @ centre + pose[:3, 3])
        np.testing.assert_allclose(np.argwhere(view.mask).mean(axis=0), (y / z, x / z), atol=0.25)
        assert view.depth[view.mask].min() == pytest.approx(z - 0.1, abs=0.005)
    assert (view.image.shape, view.image.dtype, view.mask.dtype) == ((450, 301, 3), np.uint8, bool)
    assert not view.image[~view.mask].any() and not view.depth[~view.mask].any()


def test_pixel_centres_are_at_whole_numbers_and_edges_leave_no_gaps():
    intrinsics = [[100, 0, 40], [0, 100, 30], [0, 0, 1]]
    mask = render(TriangleMesh(CORNERS, FACES), pose_of(), intrinsics, SIZE).mask
    assert mask[20:41, 30:51].all() and mask.sum() == 21 * 21


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_a_camera_inside_a_box_sees_every_wall_at_its_depth(scale):
    box = trimesh.creation.box((2 * scale,) * 3)
    intrinsics = np.array([[15, 0, 40], [0, 15, 30], [0, 0, 1]])
    rays = np.stack([*np.meshgrid(range(80), range(60)), np.ones((60, 80))], -1) @ np.linalg.inv(intrinsics).T
    for degrees in ((0, 0, 0), (20, 50, 110)):
        pose = pose_of(degrees, (0, 0, 0))
        view = render(TriangleMesh(box.vertices, box.faces), pose, intrinsics, SIZE)
        np.testing.assert_allclose(view.depth, scale / abs(rays @ pose[:3, :3]).max(axis=2), rtol=1e-5)


def test_a_texture_is_in_perspective_on_a_floor_that_runs_behind_the_camera():
    floor = load(SAMPLES / "control-quadrants.glb")
    view = render(floor, pose_of((90, 0, 0), (0, 0.1, 0.5)), K, SIZE, shaded=False)
    assert view.mask.any(axis=1).argmax() == 37  # the far edge is 1.5 away, and the middle at row 49.5
    np.testing.assert_allclose(view.image[[46, 46, 53, 53], [15, 65, 15, 65]], QUADRANTS, atol=3)
    assert not render(floor, pose_of(translation=(0, 0, -1)), K, SIZE).mask.any()


def test_shading_spares_a_facing_surface_and_sets_a_boxs_sides_apart():
    box = trimesh.creation.box((3, 3, 3))
    mesh = TriangleMesh(box.vertices, box.faces, ORANGE)

    def colours(degrees, **options):
        view = render(mesh, pose_of(degrees), K, SIZE, **options)
        return np.unique(view.image[view.mask], axis=0)

    np.testing.assert_array_equal(colours((0, 0, 0)), [ORANGE])
    np.testing.assert_array_equal(colours((30, 45, 0), shaded=False), [ORANGE])
    assert np.ptp(colours((0, 45, 0))[:, 0]) > 8 and len(colours((30, 45, 0))) == 3


def test_back_to_back_faces_show_the_side_that_faces_the_camera():
    cube = load(SAMPLES / "back-to-back-outer-first/back-to-back-outer-first.obj")
    for faces in (cube.faces, cube.faces[::-1]):
        mesh = TriangleMesh(cube.vertices, faces, cube.colours)
        for pose, colour in ((pose_of((20, 50, 110)), RED), (pose_of((20, 50, 110), (0, 0, 0)), BLUE)):
            view = render(mesh, pose, K, SIZE, shaded=False)
            np.testing.assert_array_equal(np.unique(view.image[view.mask], axis=0), [colour])


def test_close_layers_stay_apart_from_afar():
    vertices = np.vstack([CORNERS, np.add(CORNERS, (0, 0, -0.001))])
    mesh = TriangleMesh(vertices, np.vstack([FACES, np.add(FACES, 4)]), [RED] * 4 + [BLUE] * 4)
    assert (
        tuple(
            render(
                mesh, pose_of(translation=(0, 0, 1e5)), K * [[1e4], [1e4], [1]] * [1, 1, 0] + K * [0, 0, 1], SIZE
            ).image[30, 40]
        )
        == BLUE
    )


def test_textures_keep_their_detail_up_close_and_average_out_from_afar(tmp_path, monkeypatch):
    gltf = Gltf()
    gltf.material(gltf.texture(png(np.tile([[0, 255]], (2048, 1024)), repeat=1)))
    mesh = load(gltf.save(tmp_path))
    assert np.ptp(render(mesh, pose_of(translation=(0, 0, 0.01)), K, SIZE).image) > 220
    assert_shows(mesh, (128, 128, 128))
    assert load_mesh(gltf.save(tmp_path), texture_size=256).paint.textures.nbytes < 1e6
    monkeypatch.setattr(limits, "MAX_TEXELS", 1 << 16)
    assert load(gltf.save(tmp_path)).paint.textures.nbytes < 1e6


def test_a_mesh_can_be_moved_pickled_and_shared_by_threads():
    loaded = load(SAMPLES / "control-quadrants.glb")
    mesh = pickle.loads(
        pickle.dumps(TriangleMesh(loaded.vertices * 1000, loaded.faces, loaded.colours, paint=loaded.paint))
    )
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(assert_shows, [mesh] * 4, [QUADRANTS] * 4))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda mesh: render("part.stl", pose_of(), K), "load_mesh"),
        (lambda mesh: render(mesh, np.eye(3), K), "4x4"),
        (lambda mesh: render(mesh, pose_of().T, K), "last column"),
        (lambda mesh: render(mesh, pose_of() * np.nan, K), "NaN"),
        (lambda mesh: render(mesh, np.diag([0, 0, 0, 1]), K), "flattens"),
        (lambda mesh: render(mesh, pose_of(), K.T), "fx and fy"),
        (lambda mesh: render(mesh, pose_of(), K, (0, 5)), "pixels"),
        (lambda mesh: render(mesh, pose_of(), K, (10**5, 10**5)), "pixels"),
        (lambda mesh: render(mesh, pose_of(), K, 64.5), "whole numbers"),
        (lambda mesh: TriangleMesh(CORNERS, [(0, 1, 4)]), "from 0 to 3"),
        (lambda mesh: TriangleMesh(CORNERS, [(0, 1, 2, 3)]), r"shape \(N, 3\)"),
        (lambda mesh: TriangleMesh(np.full((4, 3), np.inf), FACES), "not finite"),
        (lambda mesh: TriangleMesh(CORNERS, FACES, (255.0, 0.0, 0.0)), "out of range"),
        (lambda mesh: TriangleMesh(CORNERS, FACES[:1], paint=mesh.paint), "other numbers"),
        (lambda mesh: load_mesh(SAMPLES), "not a file"),
        (lambda mesh: load_mesh(SAMPLES / "ply/flat.png"), "format is not read"),
        (lambda mesh: load_mesh(SAMPLES / "utf16.obj", texture_size=1000), "power of two"),
    ],
)
def test_bad_arguments(call, cause):
    with pytest.raises(CapsIEError, match=cause):
        call(TriangleMesh(CORNERS, FACES))


def test_without_the_extra_the_import_names_it(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("capsie_hub.mesh")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "numba", None)
    with pytest.raises(ImportError, match=r"\.\[mesh\]") as error:
        importlib.import_module("capsie_hub.mesh")
    assert isinstance(error.value, CapsIEError)


def test_masks_agree_with_the_stored_boxes_of_lm_o(third_party):
    scene = next(third_party("lm-o.tar.gz").rglob("scene_gt.json")).parent
    poses, stored, cameras = (
        json.loads((scene / f"scene_{name}.json").read_text()) for name in ("gt", "gt_info", "camera")
    )
    meshes = {int(path.stem[4:]): load(path) for path in (scene.parents[1] / "models").glob("*.ply")}
    errors, areas = [], []
    for frame in list(poses)[::20]:
        for truth, details in zip(poses[frame], stored[frame], strict=True):
            pose = np.column_stack([np.reshape(truth["cam_R_m2c"], (3, 3)), truth["cam_t_m2c"]])
            mask = render(meshes[truth["obj_id"]], pose, np.reshape(cameras[frame]["cam_K"], (3, 3))).mask
            if mask[1:-1, 1:-1].sum() == mask.sum() > 0:  # the stored boxes go on beyond the picture
                rows, columns = np.nonzero(mask)
                x, y, width, height = details["bbox_obj"]
                errors.append(
                    np.subtract((columns.min(), rows.min(), columns.max(), rows.max()), (x, y, x + width, y + height))
                )
                areas.append(mask.sum() / details["px_count_all"])
    # The stored boxes were drawn with pixel centres at halves, so each of our edges is the same or one further on.
    assert len(errors) > 60 and set(np.ravel(errors)) == {0, 1}
    np.testing.assert_allclose(areas, 1, atol=0.02)
