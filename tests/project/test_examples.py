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


def train_objects(has_part):
    """Trains on three layouts in random poses. Returns what the objects make of unseen ones, before and after."""
    layouts = stacked.affine(torch.randn(*has_part.shape, 6) * torch.tensor([0, 0, 0, 0, 0.3, 0.3]))

    def sample(count):
        labels = torch.randint(3, (count,))
        poses = stacked.affine(torch.randn(count, 6) * torch.tensor([0.1, 0.05, 0.05, 0, 0.3, 0.3]))
        return poses[:, None] @ stacked.square(layouts[labels]), has_part[labels]

    objects = stacked.ObjectCapsules(*sample(150), objects=6, classes=3, width=16)
    poses, presences = sample(150)

    def errors_and_logits():
        """The error is that of an object's votes for the positions of the parts that are present."""
        image_from_object, logits = objects(poses, presences)
        misses = (image_from_object[:, :, None] @ stacked.square(objects.object_from_part) - poses[:, None])[..., 2]
        return (misses.norm(dim=3) * presences[:, None]).sum(2) / presences.sum(1, keepdim=True), logits

    before = errors_and_logits()
    stacked.fit(objects, lambda progress: objects.loss(*sample(32), progress), steps=120, rate=2e-2)
    return before, errors_and_logits()


def test_object_capsules_learn_the_poses_and_layouts_of_objects_with_the_same_parts():
    # So short a training does not teach the presences which of these objects fits, so the best one is scored.
    before, after = (errors.amin(1).mean() for errors, _ in train_objects(torch.ones(3, 8)))
    assert before > 0.3 and after < 0.1


def test_the_most_present_object_is_the_one_that_explains_the_parts():
    results = train_objects(1 - torch.eye(3).repeat(1, 3))
    before, after = (errors.gather(1, logits.argmax(1, keepdim=True)).mean() for errors, logits in results)
    assert before > 0.3 and after < 0.15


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
def test_a_failed_download_points_to_the_flag(example, tmp_path, monkeypatch):
    def download(dataset):
        raise RuntimeError("Error downloading")

    monkeypatch.setattr("torchvision.datasets.MNIST.download", download)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="--mnist"):
        example.load_digits(None)


@pytest.mark.parametrize(
    ("example", "flag", "value"),
    [
        *((example, "out", Path(__file__)) for example in (stacked, transforming, generative)),
        (stacked, "steps", 3),
        (transforming, "steps", 0),
        (generative, "scenes", 0),
        (generative, "seed", -1),
        (generative, "noise", (float("nan"),)),
    ],
)
def test_a_bad_value_is_refused_by_its_flag(example, flag, value, tmp_path):
    digits = {} if example is generative else {"mnist": write(tmp_path, FILES)}
    with pytest.raises(SystemExit, match=f"--{flag}"):
        example.main(**{"out": tmp_path, **digits, flag: value})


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
