"""The zoo's models say when two pictures do not settle the rotation between them."""

import pickle

import numpy as np
import pytest
import torch
from PIL import Image

from capsie_hub import CapsIE, Gallery, list_models
from capsie_hub.cli import main
from capsie_hub.images.axes import AXIS_COLOURS, WARNING_COLOUR, draw_axes
from capsie_hub.rotations import angle_between, relative, to_matrix
from capsie_hub.samples import load_samples
from capsie_hub.store.registry import find_model
from capsie_hub.store.zoo import ZOO
from capsie_train.render.builtin import build
from capsie_train.render.turntable import turntable_views
from helpers.tiny import random_images, skip_offline, tiny_model

SAMPLES = load_samples()
CHAIR = SAMPLES["chair"]


def has_pair_stage(name):
    return find_model(name).fields["model"].get("pair_layers")


@pytest.fixture(scope="module", params=[name for name in list_models(tags=True) if has_pair_stage(name)])
def model(request):
    return skip_offline(CapsIE.from_pretrained, request.param)


def uncertainty(model, a, b):
    return model.relative_rotation(a, b, modes=1).uncertainty


def is_bundled(model):
    return ZOO[model.name].backbone is None


def expect_failure(request, condition, reason):
    """For a weakness that the model's card lists."""
    request.applymarker(pytest.mark.xfail(condition, reason=reason, raises=AssertionError))


def test_blank_pictures_are_uncertain(model):
    blanks = model.extract([np.full((80, 80, 3), value, np.uint8) for value in (0, 128, 255, (30, 90, 200))])
    assert uncertainty(model, blanks, blanks).min() > 45
    assert uncertainty(model, blanks, CHAIR.images[0]).min() > 45


def test_noise_is_uncertain(model):
    noise = np.random.default_rng(0).integers(256, size=(2, 224, 224, 3), dtype=np.uint8)
    assert uncertainty(model, noise[0], noise[1]) > 45


def test_unrelated_objects_are_uncertain(model):
    firsts = model.extract([sample.images[0] for sample in SAMPLES.values()])
    assert uncertainty(model, firsts, firsts[[*range(1, len(firsts)), 0]]).min() > 45


def test_a_plain_turned_can_is_uncertain(model, request):
    expect_failure(request, is_bundled(model), "it answers that a plain can has not turned")
    turns = np.array([0, 40])
    cans = [turntable_views(build("can", seed), turns, 112, np.random.default_rng(seed)) for seed in range(4)]
    assert uncertainty(model, *np.stack([views.images for views in cans], axis=1)).min() > 30


@pytest.mark.parametrize("name", ["chair", "football-table"])
def test_near_views_are_certain_and_right(model, name, request):
    expect_failure(request, name == "chair" and model.name.endswith(".v2"), "it is unsure of thin objects in renders")
    images, rotations = SAMPLES[name].images, torch.from_numpy(SAMPLES[name].rotations)
    apart, nearest = (values[:, 1] for values in angle_between(rotations[:8, None], rotations).topk(2, largest=False))
    views = model.extract(images[:8])
    found = model.relative_rotation(views, images[nearest], modes=1)
    errors = angle_between(found.rotations[:, 0], relative(rotations[:8], rotations[nearest], "camera"))
    assert errors.median() < min(20, 0.7 * apart.median())
    assert found.uncertainty.median() < 30
    assert uncertainty(model, views, views).max() < 30


def test_orient_doubts_another_object_and_none(model):
    gallery = Gallery(model, CHAIR.images[:6], rotations=CHAIR.rotations[:6])
    own, *others = gallery.orient([CHAIR.images[0], SAMPLES["fan"].images[0], np.zeros((80, 80, 3))]).uncertainty
    assert own < 30 < min(others)


def test_a_photographed_turn_of_60_degrees_is_right_or_unreliable(model, third_party):
    folder = third_party("captures.tar") / "captures/squirrel"
    found = model.relative_rotation(folder / "023.jpg", folder / "029.jpg", modes=1)
    missed = abs(angle_between(found.rotations[0, 0], torch.eye(4)[3]) - 60)
    assert found.uncertainty >= 30 or missed < (30 if is_bundled(model) else 15)


def test_the_result_still_unpacks_in_two_and_pickles_whole():
    found = tiny_model().relative_rotation(random_images(1), random_images(3), modes=2)
    rotations, scores = copied = pickle.loads(pickle.dumps(found))
    assert rotations.shape == (3, 2, 4) and scores.shape == (3, 2)
    assert copied.uncertainty.shape == (3,) and copied.uncertainty.equal(found.uncertainty)
    assert tiny_model().relative_rotation([], [], modes=2).uncertainty.shape == (0,)


@pytest.mark.parametrize("predictor", ["wigner", "hypernetwork"])
def test_without_a_pair_stage_the_bound_is_wide_and_grows_as_the_fit_worsens(predictor):
    found = tiny_model(predictor=predictor).relative_rotation(random_images(1), random_images(6), modes=1)
    assert found.uncertainty.min() > 45 and found.uncertainty.min() < found.uncertainty.max() <= 180
    assert (found.uncertainty[found.scores[:, 0].argsort()].diff() <= 0).all()


def test_the_command_names_its_model_and_marks_an_unreliable_answer(tmp_path, capsys):
    skip_offline(CapsIE.from_pretrained, "capsie-dino-224")
    Image.new("RGB", (90, 60), "white").save(blank := tmp_path / "blank.png")
    Image.fromarray(CHAIR.images[0]).save(chair := tmp_path / "chair.png")
    for picture, verdict in ((blank, "Unreliable"), (chair, "probably below")):
        sheet = tmp_path / f"{picture.stem}-sheet.png"
        main(["rotation", str(picture), str(picture), "--sheet", str(sheet)])
        assert verdict in (printed := capsys.readouterr().out) and "by capsie-dino-224.v" in printed
        colours = {colour for _, colour in Image.open(sheet).getcolors(1 << 20)}
        assert (WARNING_COLOUR in colours) == (picture == blank)
    with pytest.raises(SystemExit):
        main(["rotation", str(chair), str(blank), "--sheet", str(blank), "--overwrite"])
    assert "is one of the images" in capsys.readouterr().err


def test_the_axes_turn_as_the_object_does():
    quarter_turn_clockwise = to_matrix(torch.tensor([0, 0, 0.5**0.5, 0.5**0.5])).numpy()
    drawn = draw_axes(Image.new("RGB", (400, 400)), quarter_turn_clockwise)
    assert drawn.getpixel((200, 260)) == pytest.approx(AXIS_COLOURS["x"], abs=20)
    assert drawn.getpixel((140, 200)) == pytest.approx(AXIS_COLOURS["y"], abs=20)
