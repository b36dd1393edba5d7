"""What the two scenes draw, and that the stored rotations are the drawn ones."""

import colorsys
import pickle
from dataclasses import replace

import numpy as np
import pytest
import trimesh
from PIL import Image
from scipy.spatial.transform import Rotation

from capsie_hub.errors import CapsIEError
from capsie_train.cli import main
from capsie_train.data.sources import open_views
from capsie_train.methods.batches import mirrored
from capsie_train.render import builtin, random_scene, studio_scene
from capsie_train.render.drawing.draw import draw
from capsie_train.render.drawing.shading import Finish
from capsie_train.render.live import open_meshes
from capsie_train.render.meshes import sources
from capsie_train.render.meshes.cache import read_mesh

# Small balls at known points of the object frame; grey ones opposite keep the centre at the origin.
POINTS = np.array([(0.9, 0, 0), (0, 0.9, 0), (0, 0, 0.9)])
BALL = 0.099
FOCAL, DISTANCE = 50 / 18, 1.77 * 2**0.5
SIZE = 96


@pytest.fixture(scope="module")
def markers(tmp_path_factory):
    balls = []
    for point, colour in zip([*POINTS, *-POINTS], [*np.eye(3, dtype=int) * 255, *[(0, 0, 0)] * 3], strict=True):
        ball = trimesh.creation.icosphere(1, BALL).apply_translation(point[[0, 2, 1]] * (-1, 1, 1))  # a Y-up file
        ball.visual.vertex_colors = colour
        balls.append(ball)
    path = tmp_path_factory.mktemp("markers") / "markers.ply"
    trimesh.util.concatenate(balls).export(path)
    return path


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    trimesh.creation.box((3, 1, 2)).export(path := tmp_path_factory.mktemp("box") / "box.stl")
    return open_meshes(path, "all", image_size=32, scene="mixed", views=6)


def marker_pixels(image):
    """(3, 2): where the red, green and blue balls are, with NaN for one that is partly hidden."""
    image, found = image.astype(float), np.full((3, 2), np.nan)
    for channel in range(3):
        pure = image[..., channel] > 25 + 3.5 * np.delete(image, channel, axis=2).max(axis=2)
        rows, columns = np.nonzero(pure)
        if len(rows) > 12 and max(np.ptp(rows), np.ptp(columns)) ** 2 < 1.5 * len(rows):
            found[channel] = columns.mean() + 0.5, rows.mean() + 0.5
    return found


def assert_drawn_at(images, points, focal=FOCAL):
    """`points` is (views, 3, 3) in the camera's frame: x right, y down, z forward."""
    expected = (points[..., :2] / points[..., 2:] * focal + 1) * SIZE / 2
    errors = np.linalg.norm(np.array([marker_pixels(image) for image in images]) - expected, axis=-1)
    assert np.isfinite(errors).mean() > 0.5
    assert np.nanmedian(errors) < 0.5 and np.nanmax(errors) < 2.5


def seen_from_the_camera(world):
    eye = np.array([0, 1.77, 1.77])
    forward = -eye / np.linalg.norm(eye)
    right = np.cross(forward, (0, 0, 1)) / np.linalg.norm(np.cross(forward, (0, 0, 1)))
    return (world - eye) @ np.array([right, np.cross(forward, right), forward]).T


@pytest.mark.parametrize("translation", [False, True])
def test_stored_rotations_are_the_drawn_ones_in_both_frames(markers, tmp_path, translation):
    flags = ["--views", "10", "--size", str(SIZE)] + ["--translation"] * translation
    main(["render", "--meshes", str(markers), "--out", str(tmp_path), *flags])
    folder = tmp_path / "unlabelled/markers"
    images = [np.asarray(Image.open(folder / f"image_{view}.jpg")) for view in range(10)]
    latents = np.array([np.load(folder / f"latent_{view}.npy") for view in range(10)])
    assert latents.shape == (10, 10 if translation else 7)
    points = POINTS * (0.5 if translation else 0.85)
    in_world = Rotation.from_euler("xyz", latents[:, :3])
    shifts = in_world.apply(latents[:, 7:])[:, None] if translation else np.zeros((10, 1, 3))  # R t, as in 3DIEBench-T
    centres = seen_from_the_camera(shifts)
    assert_drawn_at(images, seen_from_the_camera(np.array([turn.apply(points) for turn in in_world]) + shifts))

    stored = Rotation.from_quat(open_views([tmp_path], "all", image_size=SIZE).read(0).rotations)
    in_camera_frame = stored * stored[0].inv()  # turns what view 0 shows
    assert_drawn_at(images, np.array([turn.apply(stored[0].apply(points)) for turn in in_camera_frame]) + centres)
    in_object_frame = in_world[0].inv() * in_world  # turns the object, which is then posed as in view 0
    assert_drawn_at(images, np.array([stored[0].apply(turn.apply(points)) for turn in in_object_frame]) + centres)
    with pytest.raises(AssertionError):  # the two frames cannot be taken for each other
        assert_drawn_at(images, np.array([turn.apply(stored[0].apply(points)) for turn in in_object_frame]) + centres)


def test_the_random_scene_draws_the_rotations_it_returns(markers, monkeypatch):
    shots, images = [], []

    def draw_plainly(mesh, shot):
        shots.append(shot)
        images.append(
            255 * draw(mesh, replace(shot, finish=Finish(gloss=0.0), background=np.zeros((SIZE, SIZE, 3)))).image
        )
        return draw(mesh, shot)

    monkeypatch.setattr(random_scene, "draw", draw_plainly)
    meshes = open_meshes(markers, "all", image_size=SIZE, scene="random", views=6)
    rotations = np.concatenate([meshes.read(0).rotations, meshes.sample(0, 6, np.random.default_rng(0)).rotations])
    points = [
        (Rotation.from_quat(rotation).apply(POINTS * shot.scale) + shot.position) * (shot.focal, shot.focal, 1)
        for rotation, shot in zip(rotations, shots, strict=True)
    ]
    assert_drawn_at(images, np.array(points), focal=1)


def test_a_mirrored_view_shows_the_mirrored_object_at_its_rotation(markers):
    views = mirrored(open_meshes(markers, "all", image_size=SIZE, views=8).read(0))
    points = [turn.apply(0.85 * POINTS * (-1, 1, 1)) for turn in Rotation.from_quat(views.rotations)]
    assert_drawn_at(views.images, np.array(points) + np.array([0, 0, DISTANCE]))


def test_a_cropped_view_reaches_the_frame(box, monkeypatch):
    monkeypatch.setattr(random_scene, "random_background", lambda rng, size: np.zeros((size, size, 3)))
    monkeypatch.setattr(random_scene, "_camera_effects", lambda image, rng: image)
    rng, mesh = np.random.default_rng(0), read_mesh(box.entries[0], 64)
    scene = random_scene.RandomScene(mesh, rng)
    scene.margin, scene.finish = 0.1, Finish()
    rotations = [scene.any_rotation(rng) for _ in range(6)]
    for image in scene.views(rotations, 64, [rng] * 6).images:
        assert 54 <= np.ptp(np.argwhere(image.any(2)), axis=0).max() < 62


def studio(meshes, *, euler=(0, 0, 0), floor=0.0, theta=0.0, phi=0.0, light=1 / 3, **changes):
    mesh = replace(read_mesh(meshes.entries[0], 64), **changes)
    return studio_scene.views(mesh, np.array([[*euler, floor, theta, phi, light]], np.float32), 64).images[0] / 255


def test_the_hues_colour_the_floor_and_the_light(box):
    for hue in (0.1, 0.4, 0.8):
        image = studio(box, floor=hue, light=1 - hue)
        assert colorsys.rgb_to_hsv(*image[0, 0])[0] == pytest.approx(hue, abs=0.01)  # beyond the spot
        assert colorsys.rgb_to_hsv(*image[20, 32])[0] == pytest.approx(1 - hue, abs=0.04)  # the grey top


def test_the_shadow_falls_away_from_the_light(box):
    small = read_mesh(box.entries[0], 64).vertices * np.float32(0.3)
    for phi in (0, np.pi):
        empty = studio(box, floor=1 / 3, theta=0.5, phi=phi, vertices=small * 0)
        darker = empty - studio(box, floor=1 / 3, theta=0.5, phi=phi, vertices=small)
        rows, columns = np.nonzero(darker[42:, :, 1] > 0.05)
        light = 4 * np.array([np.sin(0.5) * np.cos(phi), 0, np.cos(0.5)])
        x, y, z = seen_from_the_camera(-light / light[2])  # where the ray through the object meets the floor
        np.testing.assert_allclose((columns.mean(), rows.mean() + 42), (np.array([x, y]) / z * FOCAL + 1) * 32, atol=2)


def test_edges_are_anti_aliased_and_glass_is_see_through(box):
    black = np.zeros_like(read_mesh(box.entries[0], 64).colours)
    red = studio(box, euler=(0.3, 0.2, 0.5), colours=black)[:32, :, 0]
    floor = np.median(red[0])
    assert {1, 2, 3} <= set(np.rint(4 * red / floor).astype(int).ravel())
    glass = studio(box, colours=black, opacity=np.full(12, 0.5, np.float32))
    assert glass[32, 32, 0] == pytest.approx(floor / 2, abs=0.02)


def test_fixed_views_depend_on_the_seed_alone(box):
    path, everything = box.entries[0].origin, box.read(0)
    assert everything.images.shape == (6, 32, 32, 3) and everything.images.dtype == np.uint8
    for scene in ("3diebench", "random"):
        meshes = pickle.loads(pickle.dumps(open_meshes(path, "all", image_size=32, scene=scene, views=6)))
        np.testing.assert_array_equal(meshes.read(0, [4, 1]).images, meshes.read(0).images[[4, 1]])
        assert np.array_equal(meshes.read(0).images, everything.images) == (scene == "3diebench")
    assert not np.allclose(open_meshes(path, "all", image_size=32, views=6, seed=1).read(0).latents, everything.latents)
    with pytest.raises(IndexError):
        box.read(0, [6])


def test_samples_are_fresh_seeded_and_from_both_scenes(box):
    rng = np.random.default_rng(0)
    samples = [box.sample(0, 2, rng) for _ in range(90)]
    np.testing.assert_array_equal(box.sample(0, 2, np.random.default_rng(0)).images, samples[0].images)
    assert len({sample.rotations.tobytes() for sample in samples}) == 90
    latents = np.concatenate([sample.latents for sample in samples if sample.latents is not None])
    assert 70 < len(latents) < 110
    np.testing.assert_allclose(latents.min(axis=0), [-np.pi / 2] * 3 + [0] * 4, atol=0.3)
    np.testing.assert_allclose(latents.max(axis=0), [np.pi / 2] * 3 + [1, np.pi / 4, 2 * np.pi, 1], rtol=0.2)
    for _ in range(8):
        still = box.sample(0, 2, rng, same_rotation=True)
        assert np.array_equal(*still.rotations) and not np.array_equal(*still.images)


def test_random_views_are_mostly_upright_and_near_each_other():
    rng, upright, spans = np.random.default_rng(0), [], []
    for _ in range(60):
        rotations = random_scene.RandomScene(None, rng).nearby_rotations(4, rng)
        upright += (rotations.apply((0, 0, 1))[:, 1] < 0).tolist()
        spans += np.degrees((rotations[1:] * rotations[0].inv()).magnitude()).tolist()
    assert 0.85 < np.mean(upright) < 1 and 30 < np.median(spans) < 60 and max(spans) <= 120


def test_built_in_objects_are_split_by_seed(monkeypatch):
    monkeypatch.setattr(builtin, "CLASSES", ("hammer",))
    train, val = (open_meshes(sources.BUILTIN, split, image_size=16, views=1) for split in ("train", "val"))
    assert (len(train), len(val), val.classes, val.names[0]) == (20, 5, ["hammer"], "hammer/builtin-20")
    np.testing.assert_array_equal(read_mesh(val.entries[0], 16).vertices, builtin.build("hammer", 20).vertices)
    assert val.read(0).images.shape == (1, 16, 16, 3)


@pytest.mark.parametrize(
    "option", [{"scene": "studio"}, {"views": 0}, {"seed": -1}, {"up": "w"}, {"image_size": 10**6}]
)
def test_bad_options_are_named(box, option):
    with pytest.raises(CapsIEError, match=str(*option.values())):
        open_meshes(box.entries[0].origin, "all", **{"image_size": 32} | option)
