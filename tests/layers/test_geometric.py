"""Geometric votes, their losses, and the calls that their masks make possible."""

import copy
import pickle

import numpy as np
import pytest
import torch
from PIL import Image

from capsie_hub import CapsIE, CapsIEError, Gallery, Probe
from capsie_hub.images.cropping import WHOLE, cut_windows, find_objects, mask_windows
from capsie_hub.rotations import to_matrix
from capsie_train.methods import part_losses
from capsie_train.methods.augment_features import augment_features
from helpers.tiny import random_images, tiny_model

IMAGES = random_images(4)


@pytest.fixture(scope="module")
def model():
    return tiny_model(encoder="test_vit", blocks=(1, 2), projector="geometric", projector_width=32, capsules=6)


@torch.no_grad()
def test_turning_the_parts_turns_the_poses_as_the_predictor_does(model):
    projector = copy.deepcopy(model.projector)
    projector.pose_norm = torch.nn.Identity()
    projector.axis_gains = torch.ones(3)
    parts = projector.parts(model.features(model.normalize(torch.from_numpy(IMAGES))).maps)
    parts = parts._replace(learned_votes=0 * parts.learned_votes, normals=parts.normals + 3)
    turn = torch.nn.functional.normalize(torch.tensor([[1.0, -2, 3, 2]]))
    matrix = to_matrix(turn)[0]
    turned = parts._replace(positions=parts.positions @ matrix.T, normals=parts.normals @ matrix.T)
    (activations, poses), (same, after) = projector.route(parts), projector.route(turned)
    torch.testing.assert_close(after, model.predict(poses, turn), atol=2e-3, rtol=0)
    assert activations.equal(same) and (after - poses).abs().max() > 0.5


@torch.no_grad()
def test_cells_are_in_the_order_of_the_picture(model):
    projector = copy.deepcopy(model.projector)
    projector.neck = torch.nn.Identity()
    maps = torch.zeros(2, *model.map_shape)
    maps[1, :, 0, 1] = 1  # top right
    foreground = projector.parts(maps).foreground.view(2, 4, 4)
    assert ((foreground[0] - foreground[1]).abs() > 1e-5).nonzero().tolist() == [[0, 2], [0, 3], [1, 2], [1, 3]]
    assert projector.places[3].tolist() == [0.75, -0.75, 0]


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_dtypes_and_blank_pictures(model, dtype):
    images = np.concatenate([IMAGES, np.zeros_like(IMAGES[:1])])
    cosines = torch.cosine_similarity(*(m.poses(images).flatten(1) for m in (model, copy.deepcopy(model).to(dtype))))
    assert cosines.min() > 0.9


def test_a_convolutional_encoder_takes_geometric_votes(tmp_path):
    model = tiny_model(projector="geometric", projector_width=32, image_size=64)
    loaded = CapsIE.from_pretrained(model.save_pretrained(tmp_path))
    assert loaded.masks(IMAGES).shape == (4, 4, 4) and loaded.poses(IMAGES).equal(model.poses(IMAGES))


def test_a_square_goes_round_the_strongest_region_only():
    masks = np.zeros((1, 16, 16), np.float32)
    masks[0, 2:6, 8:14] = 1
    masks[0, 13, 1] = 1
    side = 1.15 * 6 / 16
    np.testing.assert_allclose(mask_windows(masks), [[11 / 16 - side / 2, 4 / 16 - side / 2, side]])


def test_cropping_finds_a_small_object_in_a_corner():
    picture = Image.new("RGB", (192, 192))
    picture.paste("red", (10, 150, 40, 180))
    windows = find_objects([picture], 32, lambda pixels: np.float32(pixels[..., 0] / 255))
    crop = cut_windows([picture], windows, 32)[0, :, :, 0] > 127
    assert 0.6 < crop.mean() < 0.85
    left, top, side = 192 * windows[0]
    assert left < 10 and top < 150 and left + side > 40 and top + side > 180
    assert [left + side / 2, top + side / 2] == pytest.approx([25, 165], abs=3)  # half a cell of the mask


def test_a_picture_with_a_faint_mask_stays_whole():
    corner = np.zeros((1, 16, 16), np.float32)
    corner[:, :2, :2] = 1
    assert (mask_windows(0.1 * corner) == WHOLE).all() and mask_windows(corner)[0, 2] < 0.2


@pytest.mark.parametrize(("encoder", "blocks"), [("test_vit", (1, 2)), ("test_resnet", (3, 4, 5))])
def test_the_object_is_looked_for_at_a_lower_resolution(encoder, blocks):
    model = tiny_model(encoder=encoder, blocks=blocks, image_size=128, projector="geometric", projector_width=32)
    tokens = []
    model.projector.reduce.register_forward_hook(lambda _, inputs, __: tokens.append(inputs[0].shape[1]))
    model.extract(IMAGES[0])
    assert len(tokens) == 2 and tokens[0] <= 0.4 * tokens[1]


def test_a_picture_whose_mask_is_scattered_specks_stays_whole():
    specks = np.zeros((1, 16, 16), np.float32)
    specks[:, 2::5, 2::5] = 0.5
    specks[:, 2, 2] = 0.9
    assert (mask_windows(specks) == WHOLE).all()


@pytest.fixture
def object_in_the_corner(monkeypatch):
    windows = np.array([[0, 0.25, 0.5]])
    monkeypatch.setattr(
        "capsie_hub.matching.running.find_objects", lambda squares, **_: windows.repeat(len(squares), 0)
    )


def test_extract_crops_by_default_and_gives_boxes_in_the_pictures_pixels(model, object_in_the_corner):
    wide = Image.fromarray(IMAGES[0]).resize((400, 200))
    views = model.extract([wide, IMAGES[1]])
    assert views.boxes.tolist() == [[0, 0, 200, 200], [0, 8, 16, 24]]
    cropped, whole = torch.cosine_similarity(views[0].embedding, model.embed([wide.crop((0, 0, 200, 200)), wide]))
    assert cropped > 0.99 > whole
    assert model.extract(wide, crop=False).boxes.tolist() == [[0, -100, 400, 300]]
    assert views.masks.allclose(model.masks([wide, IMAGES[1]], crop=True), atol=1e-5)
    assert views.positions.shape == views.normals.shape == (2, 4, 4, 3)
    torch.testing.assert_close(views.descriptors.norm(dim=3), torch.ones(2, 4, 4))


def test_every_call_crops(model, object_in_the_corner):
    cropped = model.encode(IMAGES, crop=True)
    assert not torch.allclose(cropped.poses, model.poses(IMAGES), atol=0.1)
    for name, values in zip(("embed", "activations", "poses"), cropped, strict=True):
        torch.testing.assert_close(getattr(model, name)(IMAGES, crop=True), values)
    assert not model.relative_rotation(IMAGES[0], IMAGES, crop=False).equal(model.relative_rotation(IMAGES[0], IMAGES))


def test_galleries_and_probes_remember_their_crop(model, object_in_the_corner, tmp_path):
    cropped = model.encode(IMAGES, crop=True)
    for options in ({"images": IMAGES, "crop": True}, {"images": cropped}, {"images": IMAGES, "rotations": np.eye(3)}):
        gallery = Gallery.load(Gallery(model, **options).save(tmp_path / "gallery", overwrite=True))
        gallery.model = model  # whose masks are patched
        assert gallery.search(IMAGES, k=1).scores.min() > 0.99999 > gallery.search(IMAGES, k=1, crop=False).scores.max()
    with pytest.raises(CapsIEError, match="made with crop=False"):
        gallery.search(model.encode(IMAGES))
    probe = Probe.fit(model, cropped, list("abab"), validation=0, progress=False)
    assert Probe.from_pretrained(probe.save_pretrained(tmp_path / "probe")).crop
    torch.testing.assert_close(probe.probabilities(IMAGES), probe.probabilities(cropped))
    assert not probe.probabilities(IMAGES, crop=False).equal(probe.probabilities(IMAGES))


def test_a_model_without_masks_says_which_has_them():
    model = tiny_model()
    for call in (model.masks, lambda images: model.poses(images, crop=True)):
        with pytest.raises(CapsIEError, match=r"capsie-32\.v2"):
            call(IMAGES)


def test_the_transform_gives_what_the_reader_gives(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Image.fromarray(random_images(1, 400)[0, :250]).save(tmp_path / "wide.jpg")
    transform = pickle.loads(pickle.dumps(model.transform))
    for image in ("~/wide.jpg", IMAGES[0], Image.fromarray(IMAGES[1, :20])):
        with torch.no_grad():
            torch.testing.assert_close(model(transform(image)[None]).poses, model.poses(image))
    with (tmp_path / "wide.jpg").open("rb") as file:
        assert transform(file).equal(transform(tmp_path / "wide.jpg"))
    for other in (IMAGES, []):
        with pytest.raises(CapsIEError, match="exactly one image"):
            transform(other)


def test_a_shared_error_of_position_counts_less():
    mask = torch.tensor([[[1.0, 1, 0]]])
    shared = torch.tensor([[[[0.0, 3, 4], [0, 3, 4], [9, 9, 9]]]])
    opposite = shared * torch.tensor([1, -1, 1]).view(3, 1)
    assert part_losses.position_error(shared, mask).item() == pytest.approx(0.3 * 5, abs=0.02)
    assert part_losses.position_error(opposite, mask).item() == pytest.approx(1.3 * 5, abs=0.02)


def test_descriptors_must_follow_the_surface_and_not_the_cell():
    torch.manual_seed(0)
    order = torch.stack([torch.arange(16), torch.randperm(16)])[None]
    points, mask = 3 * torch.randn(16, 3)[order], torch.ones(1, 2, 16)
    by_point, by_cell = torch.eye(16)[order], torch.eye(16).expand(1, 2, 16, 16)
    assert part_losses.correspondence_error(by_point, points, mask, 0.07) < 0.01
    assert part_losses.correspondence_error(by_cell, points, mask, 0.07) > 10


def test_augmenting_moves_an_objects_features_alike_in_all_views_and_leaves_the_background():
    torch.manual_seed(0)
    maps = torch.randn(6, 5, 4, 4)
    masks = torch.zeros(2, 3, 8, 8)
    masks[..., :2, 4:] = 1
    change = (augment_features(maps, masks, torch.zeros(5)) - maps).unflatten(0, (2, 3))
    assert not change[..., 1:, :].any() and not change[..., :2].any()
    torch.testing.assert_close(change[..., 0, 2:], change[:, :1, :, 0, 2:3].expand(2, 3, 5, 2))
    assert change[:, 0, :, 0, 2].abs().min() > 0
