"""Names with tags, and weights that span several files, on stand-ins."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.testing import assert_close

import hubconf
from capsie_hub import CapsIE, CapsIEError, Encoding, Gallery, list_models
from capsie_hub.cli import main
from capsie_hub.commands.embed import read_embedded
from capsie_hub.commands.probe.encoded import stored_encoding
from capsie_hub.store.zoo import ZOO, resolve_name
from capsie_release import bundle, cards
from capsie_train.recipe import Recipe
from capsie_train.recipes import RECIPES
from capsie_train.run.state import STORED_MODELS, read_state, write_state
from helpers.tiny import random_images, tiny_model
from helpers.zoo import add_to_zoo

GEOMETRIC = {"projector": "geometric", "projector_width": 32, "neck_layers": 1, "pair_layers": 1}


@pytest.fixture
def two_tags(tmp_path, monkeypatch):
    models = {"capsie-test.v1": tiny_model(seed=1), "capsie-test.v2": tiny_model(seed=2)}
    for name, model in models.items():
        add_to_zoo(monkeypatch, tmp_path, {name: model})
    return models


def test_a_plain_name_means_its_newest_tag(two_tags):
    for name, tagged in [("capsie-test", "capsie-test.v2"), ("capsie-test.v1", "capsie-test.v1")]:
        model = CapsIE.from_pretrained(name)
        assert model.name == resolve_name(name) == tagged
        assert_close(model.state_dict(), two_tags[tagged].state_dict())
    assert list_models()[-1] == "capsie-test" and list_models(tags=True)[-2:] == [*two_tags]
    with pytest.raises(CapsIEError, match=r"Use capsie-test\.v1 or capsie-test\.v2, or upgrade"):
        CapsIE.from_pretrained("capsie-test.v3")


def test_torch_hub_takes_a_tag():
    assert hubconf.capsie16(tag="v1").name == "capsie-16.v1"
    with pytest.raises(ValueError, match=r"no tag '1'.*v1"):
        hubconf.capsie16(tag="1")


def test_features_of_two_tags_are_not_mixed(two_tags, tmp_path):
    old, new = map(CapsIE.from_pretrained, two_tags)
    images = random_images(2)
    with pytest.raises(CapsIEError, match="other weights"):
        Gallery(new, images).search(old.encode(images))
    torch.save(tuple(old.encode(images)), tmp_path / "encoding.pt")
    for saved in (Encoding(*torch.load(tmp_path / "encoding.pt")), pickle.loads(pickle.dumps(old.extract(images)))):
        assert Gallery(old, images).search(saved, k=1).keys == [[0], [1]]
        with pytest.raises(CapsIEError, match="other weights"):
            Gallery(new, images).search(saved)

    Image.fromarray(images[0]).save(picture := tmp_path / "picture.png")
    main(["embed", str(picture), "--model", "capsie-test", "--out", str(file := tmp_path / "features.npz")])
    arrays = dict(np.load(file))
    assert arrays["model"] == "capsie-test.v2"
    np.savez(file, **arrays | {"model": "capsie-test"})
    assert read_embedded(file)[1] == "capsie-test.v1"
    picture.unlink()  # so that the name is all there is to go by
    stored_encoding(file, old, crop=False)
    with pytest.raises(CapsIEError, match=r"--model capsie-test\.v1"):
        stored_encoding(file, new, crop=False)


def test_a_recipe_takes_the_newest_tag_and_a_stored_run_the_first(two_tags, tmp_path):
    assert Recipe(grows_from="capsie-test").to_dict()["grows_from"] == "capsie-test.v2"
    write_state(tmp_path, {"recipe": {"grows_from": "capsie-test"}, "inputs": {"init": "capsie-test"}})
    state = read_state(tmp_path)
    assert state["recipe"]["grows_from"] == state["inputs"]["init"] == "capsie-test.v1"


def test_the_models_of_a_run_store_their_common_layers_once(tmp_path, monkeypatch):
    small, large = (tiny_model(seed=capsules, capsules=capsules, **GEOMETRIC) for capsules in (4, 8))
    large.encoder, large.projector.pairs = small.encoder, small.projector.pairs
    models = {"capsie-4.v2": small, "capsie-8.v2": large}
    monkeypatch.setattr(bundle, "SMALLEST_REDUCED", 1000)
    add_to_zoo(monkeypatch, tmp_path, models, bases=("common.v2",), dtype="int8")
    for name, model in models.items():
        own = load_file(tmp_path / f"{name}.safetensors")
        assert own and not any(key.startswith(("encoder.", "projector.pairs.")) for key in own)
        exact = model.state_dict()
        rounded = CapsIE.from_pretrained(model.save_pretrained(tmp_path / name, dtype="int8")).state_dict()
        expected = {key: (exact if exact[key].numel() < 1000 else rounded)[key] for key in exact}
        assert_close(CapsIE.from_pretrained(name).state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("layers", [1, 3])
def test_a_new_tag_stores_only_the_layers_that_it_changes_adds_or_drops(layers, tmp_path, monkeypatch):
    monkeypatch.setattr(bundle, "SMALLEST_REDUCED", 0)
    add_to_zoo(monkeypatch, tmp_path, {"capsie-test.v1": tiny_model(**GEOMETRIC | {"pair_layers": 2})}, dtype="int8")
    old = CapsIE.from_pretrained("capsie-test.v1")
    new = copy.deepcopy(old)
    new.config = replace(old.config, pair_layers=layers)
    new.projector.pairs = CapsIE(new.config).projector.pairs
    add_to_zoo(monkeypatch, tmp_path, {"capsie-test.v2": new}, bases=("capsie-test.v1",))
    assert {key.split(".")[1] for key in load_file(tmp_path / "capsie-test.v2.safetensors")} == {"pairs"}
    assert_close(CapsIE.from_pretrained("capsie-test").state_dict(), new.state_dict(), rtol=0, atol=0)
    images = random_images(2)
    assert torch.equal(CapsIE.from_pretrained("capsie-test.v1").poses(images), new.eval().poses(images))
    views = old.extract(images)
    assert_close(
        new.relative_rotation(views[0], views[1]), new.relative_rotation(images[0], images[1]), atol=1e-3, rtol=0
    )


def test_a_run_is_bundled_with_its_golden_outputs_and_without_the_old_scores(tmp_path, monkeypatch):
    add_to_zoo(monkeypatch, tmp_path, {"capsie-test.v1": tiny_model(seed=1)})
    monkeypatch.setitem(ZOO, "capsie-test.v1", replace(ZOO["capsie-test.v1"], recipe="quick"))
    monkeypatch.setattr(bundle, "WEIGHTS_FOLDER", tmp_path)
    monkeypatch.setattr(bundle, "GOLDEN_FOLDER", tmp_path)
    monkeypatch.setattr(cards, "RESULTS_FILE", tmp_path / "results.json")
    cards.write_results({"capsie-test.v1": {"eth80": {}}})
    model = tiny_model(seed=2)
    tensors = {f"{STORED_MODELS}0.{name}": tensor for name, tensor in model.state_dict().items()}
    state = {"step": 1, "steps": 1, "seconds": 1, "inputs": {"objects": 1, "data": []}, "method": tensors}
    write_state(tmp_path, state | {"recipe": RECIPES["quick"].to_dict(), "models": [model.config.to_dict()]})
    bundle.bundle(tmp_path, "quick", overwrite=True)
    golden = np.load(tmp_path / "quick-golden.npz")
    assert_close(torch.from_numpy(golden["capsie-test.v1/poses"]), model.poses(golden["images"]))
    assert list(cards.read_results()["capsie-test.v1"]) == ["recipe"]
