"""The generative models in examples/, on small data that the tests make."""

import gzip
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from examples import generative_capsule_model as generative
from examples import stacked_capsule_autoencoder as stacked
from examples import transforming_autoencoder as transforming

each_reader = pytest.mark.parametrize("example", [stacked, transforming], ids=["stacked", "transforming"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def bars(count):
    """Images of one soft bar, each with its own place and angle."""
    poses = stacked.affine((torch.rand(count, 6) * 2 - 1) * torch.tensor([0.6, 0, 0, 0, 0.2, 0.2]))
    along = stacked.PIXELS @ poses.mT / torch.tensor([0.15, 0.4])
    return (-along.square().sum(2)).exp().view(count, 1, 28, 28)


def test_transforming_autoencoder_learns_coordinates_and_moves_unseen_images():
    model = transforming.TransformingAutoencoder("shift", capsules=5, recognition=10, generation=20)
    unseen = bars(200)

    def scores():
        errors = transforming.errors(model, unseen)
        return errors["model"] / errors["input"], transforming.responses(model, unseen)[2].median()

    error, correlation = scores()
    assert error > 1 and correlation < 0.7
    transforming.train(model, bars(500), steps=300, batch=16)
    error, correlation = scores()
    assert error < 0.5 and correlation > 0.9


def test_the_requested_motion_leads_from_the_input_to_the_target():
    inputs, targets, motions = transforming.random_pairs(bars(20), "affine")
    grid = stacked.PIXELS * torch.tensor([14, 14, 1])
    before, after = (images.flatten(1) @ grid / images.sum((1, 2, 3))[:, None] for images in (inputs, targets))
    torch.testing.assert_close((motions @ before[..., None])[..., 0], after, atol=0.1, rtol=0)


def test_part_capsules_learn_to_redraw_unseen_images():
    parts = stacked.PartCapsules(parts=2)
    seen, unseen = bars(500), bars(100)

    def error_against_the_mean_image():
        poses, logits = parts(unseen)
        error = parts.reconstruct(poses, logits.sigmoid()) - unseen.flatten(1)
        return error.square().mean() / unseen.var(0).mean()

    assert error_against_the_mean_image() > 1
    stacked.fit(parts, lambda progress: parts.loss(seen[torch.randint(500, (8,))], progress), steps=120, rate=4e-3)
    assert error_against_the_mean_image() < 0.5


def test_object_capsules_sort_arrangements_of_parts_in_random_poses():
    layouts = stacked.affine(torch.randn(3, 8, 6) * torch.tensor([0, 0, 0, 0, 0.3, 0.3]))
    has_part = 1 - torch.eye(3, 8)

    def sample(count):
        labels = torch.randint(3, (count,))
        poses = stacked.affine(torch.randn(count, 6) * torch.tensor([0.1, 0.05, 0.05, 0, 0.3, 0.3]))
        return poses[:, None] @ stacked.square(layouts[labels]), has_part[labels], labels

    poses, presences, labels = sample(150)
    objects = stacked.ObjectCapsules(poses, presences, objects=3, classes=3, width=16)

    def accuracy():
        return stacked.clustering_accuracy(objects(poses, presences)[1].sigmoid().detach(), labels)

    assert accuracy() < 0.85
    stacked.fit(objects, lambda progress: objects.loss(*sample(32)[:2], progress), steps=150, rate=2e-2)
    assert accuracy() > 0.9


def test_inference_and_ransac_find_the_objects_of_constellations():
    rng = np.random.default_rng(0)
    scenes = [generative.random_scene(rng, noise=0, objects=objects) for objects in (1, 2, 2, 3, 3, 3, 3, 3)]

    def accuracy(explain):
        correct = sum(generative.correct_points(explain(points), truth) for points, truth in scenes)
        return correct / sum(len(points) for points, _ in scenes)

    assert accuracy(lambda points: generative.variational(points, 0, rng, starts=50)) >= 0.9
    assert accuracy(lambda points: generative.variational(points, 0, rng, starts=50, steps=1)) < 0.9
    assert accuracy(lambda points: generative.ransac(points, 0)) == 1
    points, _ = scenes[-1]
    for found in (generative.variational(points, 0, rng, starts=200), generative.ransac(points, 0)):
        assert np.abs(points[:, None] - generative.place(found.poses)).min(1).max() < 1e-3


def idx(array):
    return struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


TEST = np.random.default_rng(0).integers(0, 256, (20, 28, 28))
TRAIN = np.random.default_rng(1).integers(0, 256, (7, 28, 28))
LABELS = np.arange(20) % 2
FILES = {"t10k-images-idx3-ubyte": idx(TEST), "t10k-labels-idx1-ubyte": idx(LABELS)}
TRAINING_FILES = {"train-images-idx3-ubyte": idx(TRAIN), "train-labels-idx1-ubyte": idx(LABELS[:7])}


def write(folder, files):
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


def assert_digits(loaded, seen, unseen):
    np.testing.assert_array_equal((loaded[0][:, 0] * 255).round(), seen)
    np.testing.assert_array_equal((loaded[1][:, 0] * 255).round(), unseen)


@each_reader
def test_test_digits_alone_are_split_and_the_user_is_told(example, tmp_path, capsys):
    assert_digits(example.load_digits(write(tmp_path, FILES)), np.delete(TEST, np.s_[::5], 0), TEST[::5])
    assert "held out" in capsys.readouterr().out


@each_reader
@pytest.mark.parametrize(
    "saved",
    [
        lambda name, data: (name, data),
        lambda name, data: (f"{name}.gz", gzip.compress(data)),
        lambda name, data: (f"{name}.gz", data),
        lambda name, data: (name.replace("-idx", ".idx"), data),
    ],
    ids=["plain", "gzipped", "unpacked by a browser", "dotted"],
)
def test_training_files_are_used(example, saved, tmp_path):
    write(tmp_path, dict(saved(*file) for file in (FILES | TRAINING_FILES).items()))
    assert_digits(example.load_digits(tmp_path), TRAIN, TEST)


@each_reader
def test_without_a_folder_torchvisions_download_is_read(example, tmp_path, monkeypatch):
    def download(dataset):
        Path(dataset.raw_folder).mkdir(parents=True)
        write(Path(dataset.raw_folder), FILES | TRAINING_FILES)

    monkeypatch.setattr("torchvision.datasets.MNIST.download", download)
    monkeypatch.chdir(tmp_path)
    assert_digits(example.load_digits(None), TRAIN, TEST)


@each_reader
@pytest.mark.parametrize(
    "data",
    [b"", b"<html>Not found</html>", idx(TEST)[:-784], gzip.compress(idx(TEST))[:99], idx(TEST[:, :14]), idx(LABELS)],
    ids=["empty", "web page", "cut", "cut gzip", "other size", "labels"],
)
def test_a_missing_or_damaged_file_is_named(example, data, tmp_path):
    with pytest.raises(SystemExit, match="has no t10k-images-idx3-ubyte"):
        example.load_digits(tmp_path)
    with pytest.raises(SystemExit, match="t10k-images-idx3-ubyte is not a whole MNIST file"):
        example.load_digits(write(tmp_path, FILES | {"t10k-images-idx3-ubyte": data}))


@pytest.mark.parametrize(
    ("run", "baseline"),
    [
        (lambda folder: stacked.main(folder, steps=4, out=folder), "pixels"),
        (lambda folder: transforming.main(folder, "affine", steps=1, out=folder), "input"),
        (lambda folder: generative.main((0.02,), scenes=1, starts=2, out=folder), "RANSAC"),
    ],
    ids=["stacked", "transforming", "generative"],
)
def test_an_example_prints_its_baseline_and_draws(run, baseline, tmp_path, capsys):
    run(write(tmp_path, FILES))
    assert baseline in capsys.readouterr().out
    (picture,) = tmp_path.glob("*.png")
    with Image.open(picture) as image:
        assert np.asarray(image.convert("L")).std() > 10
