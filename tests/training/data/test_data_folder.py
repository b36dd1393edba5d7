import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

from capsie_hub.errors import CapsIEError
from capsie_hub.rotations import relative
from capsie_train.data.readers import layout
from capsie_train.data.sources import open_views
from capsie_train.data.views.latents import WORLD_TO_CAMERA, latents_from_rotations, rotations_from_latents
from helpers.data_samples import OBJECTS, latent, write_layout, write_split


@pytest.fixture
def root(tmp_path):
    return write_layout(tmp_path / "set")


def opened(root, split="all"):
    return open_views([root], split, image_size=16)


def test_the_camera_looks_at_the_origin_with_z_up():
    np.testing.assert_allclose(WORLD_TO_CAMERA.apply([0, -1.77, -1.77]), [0, 0, 1.77 * 2**0.5], atol=1e-9)
    np.testing.assert_allclose(WORLD_TO_CAMERA.apply([0, 0, 1]), [0, -(0.5**0.5), -(0.5**0.5)], atol=1e-9)


def test_angles_survive_a_round_trip():
    angles = np.random.default_rng(0).uniform(-1.5, 1.5, (50, 3))
    np.testing.assert_allclose(latents_from_rotations(rotations_from_latents(angles)), angles, atol=1e-4)


@pytest.mark.parametrize("length", [7, 10])
def test_views_are_the_files(tmp_path, length):
    views = opened(write_layout(tmp_path, length=length, views=12))
    assert (views.names, views.classes) == (OBJECTS, ["02691156", "04379243"])
    assert (views.labels.tolist(), views.view_counts.tolist()) == ([0, 0, 0, 1, 1], [12] * 5)
    read = views.read(3, [10, 2])
    np.testing.assert_array_equal(read.images[0], Image.open(tmp_path / OBJECTS[3] / "image_10.jpg"))
    np.testing.assert_allclose(read.latents, [latent(3, 10, length), latent(3, 2, length)], rtol=1e-6)


@pytest.mark.parametrize("frame", ["object", "camera"])
def test_relative_rotations_match_scipy(root, frame):
    for number in range(len(OBJECTS)):
        rotations = torch.from_numpy(opened(root).read(number).rotations)
        a, b = (Rotation.from_euler("xyz", latent(number, view)[:3]) for view in (0, 2))
        expected = a.inv() * b if frame == "object" else WORLD_TO_CAMERA * b * a.inv() * WORLD_TO_CAMERA.inv()
        found = Rotation.from_quat(relative(rotations[0], rotations[2], frame).numpy())
        assert (found * expected.inv()).magnitude() < 1e-5


def test_nan_hues_mean_no_latents(root):
    np.save(root / OBJECTS[0] / "latent_1.npy", [0, 0, 0, *[np.nan] * 4])
    read = opened(root).read(0, [1])
    assert read.latents is None
    np.testing.assert_allclose(read.rotations[0], WORLD_TO_CAMERA.as_quat(), atol=1e-6)


def test_split_files_decide(root, caplog):
    write_split(root, "val", [OBJECTS[4], OBJECTS[3]], [1, 1])
    assert opened(root, "train").names == OBJECTS[:3]
    write_split(root, "train", OBJECTS[:2], [0, 0])
    train, val = opened(root, "train"), opened(root, "val")
    assert (train.names, val.names, val.labels.tolist()) == (OBJECTS[:2], OBJECTS[3:], [1, 1])
    assert train.classes == val.classes
    assert not caplog.text


def test_without_split_files_it_splits_by_object_and_says_so(root, caplog):
    train, val = opened(root, "train").names, opened(root, "val").names
    assert train and val and sorted(train + val) == OBJECTS
    assert "no split files" in caplog.text


def test_listed_objects_that_are_absent_are_named(root, caplog):
    write_split(root, "val", [OBJECTS[0], "03000000/gone"], [0, 1])
    assert opened(root).labels.tolist() == [0, 0, 0, 2, 2]
    assert "1 of the 2" in caplog.text and "03000000/gone" in caplog.text


@pytest.mark.parametrize(
    ("names", "labels", "message"),
    [
        (["x/y"], [0], "none of the objects"),
        (OBJECTS[:2], [0], "one integer for each"),
        (OBJECTS[:2], [0, 1], "does not go with its folder"),
        ([OBJECTS[0]] * 2, None, "twice"),
    ],
)
def test_bad_split_files_are_refused(root, names, labels, message):
    write_split(root, "val", names, labels)
    with pytest.raises(CapsIEError, match=message):
        opened(root)


def test_the_published_split_files(third_party):
    published = next(third_party("3diebench-val-split.tar.xz").rglob("val_images.npy")).parent
    names = [path.strip("/") for path in np.load(published / "val_images.npy").tolist()]
    catalogue = layout.catalogue_of({*names, "02691156/other"}, layout.split_files_in(published), published)
    assert (sum(catalogue.validation), len(catalogue.names), len(catalogue.classes)) == (10_552, 10_553, 55)
    labels = dict(zip(catalogue.names, catalogue.labels, strict=True))
    assert [labels[name] for name in names] == np.load(published / "val_labels.npy").tolist()


def test_objects_may_have_different_numbers_of_views_among_stray_files(root):
    write_layout(root, ["unlabelled/z"], views=1)
    (root / "notes/old").mkdir(parents=True)
    (root / OBJECTS[0] / "._image_7.jpg").touch()
    views = opened(root)
    assert (views.view_counts.tolist(), views.labels.tolist()) == ([3, 3, 3, 3, 3, 1], [0, 0, 0, 1, 1, -1])


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("image_1.jpg", lambda path: path.unlink(), "is missing"),
        ("latent_2.npy", lambda path: path.unlink(), "is missing"),
        ("image_1.jpg", lambda path: path.write_bytes(path.read_bytes()[:-40]), "is truncated"),
        ("latent_1.npy", lambda path: path.write_bytes(path.read_bytes()[:-4]), "is truncated"),
        ("latent_1.npy", lambda path: path.write_bytes(b""), "is truncated"),
        ("latent_1.npy", lambda path: np.save(path, np.array([{}] * 7)), "no plain .npy"),
        ("latent_1.npy", lambda path: np.save(path, np.zeros(6)), "7 or 10"),
        ("latent_1.npy", lambda path: np.save(path, np.zeros(10)), "holds 10 values"),
        ("latent_1.npy", lambda path: np.save(path, np.full(7, np.nan)), "NaN in its rotation"),
    ],
)
def test_a_missing_or_broken_file_is_named(root, file, damage, message):
    damage(root / OBJECTS[1] / file)
    with pytest.raises(CapsIEError, match=message) as raised:
        opened(root).read(1)
    assert str(root / OBJECTS[1] / file) in str(raised.value)


def test_the_fingerprint_follows_the_content_and_not_the_place(root, tmp_path):
    moved = shutil.copytree(root, tmp_path / "moved", copy_function=shutil.copy)
    before = opened(root).fingerprint
    assert opened(moved).fingerprint == before
    np.save(moved / OBJECTS[2] / "latent_2.npy", np.zeros(7))
    others = [opened(moved), opened(root, "val"), opened(root, "train"), open_views([root], "all", image_size=8)]
    assert len({before, *(views.fingerprint for views in others)}) == 5
