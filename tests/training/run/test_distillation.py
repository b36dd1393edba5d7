"""Distillation: labels that follow their pictures, a bounded pool, and students that learn from their teacher."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from capsie_hub import CapsIE, CapsIEError
from capsie_hub.rotations import to_matrix
from capsie_train.data.views.view_set import GEOMETRY_CHANNELS, MASK, NORMAL, POINT, POSITION
from capsie_train.methods import create_method
from capsie_train.methods.augment_pictures import Warp
from capsie_train.recipes import RECIPES
from capsie_train.run.teacher import TaughtBatches
from capsie_train.run.trainer import Trainer
from helpers.tiny import random_images
from helpers.tiny_runs import train, train_on_two_ranks, write_meshes, write_views

DISTIL = RECIPES["distil"]
STUDENT = replace(DISTIL.model, encoder="test_resnet", image_size=32, projector_width=32, neck_layers=1, pair_layers=1)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CAPSIE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/training-features"


@pytest.fixture
def recipe(tmp_path):
    torch.manual_seed(0)
    CapsIE(replace(STUDENT, encoder="test_vit", blocks=(1, 2), image_size=48)).save_pretrained(tmp_path / "teacher")
    return replace(
        DISTIL,
        model=replace(STUDENT, capsules=3),
        extra_capsules=(4,),
        teacher=str(tmp_path / "teacher"),
        encoder_weights=None,
        frozen=(),
        objects_per_step=2,
        views_per_object=3,
        pool=4,
        pool_uses=2,
        steps=6,
        precision="full",
    )


@pytest.fixture
def photographs(tmp_path):
    (tmp_path / "photographs").mkdir()
    for index, image in enumerate(random_images(12)):
        Image.fromarray(image).save(tmp_path / f"photographs/{index}.png")
    return (tmp_path / "photographs",)


def test_a_warp_moves_the_geometry_and_the_rotation_with_the_picture():
    torch.manual_seed(0)
    rotations = torch.nn.functional.normalize(torch.randn(8, 2, 4), dim=2)
    y, x = torch.meshgrid(*[(2 * torch.arange(32) + 1) / 32 - 1] * 2, indexing="ij")
    surface = torch.stack([x, y, x * y - x], dim=2)
    geometry = torch.zeros(8, 2, 32, 32, GEOMETRY_CHANNELS)
    geometry[..., MASK] = 1
    geometry[..., POSITION] = geometry[..., NORMAL] = surface
    geometry[..., POINT] = surface @ to_matrix(rotations).unsqueeze(2)

    warp = Warp.random(8, 2, torch.device("cpu"), mirror=True)
    assert set(warp.flips.flatten().tolist()) == {-1, 1}
    cells = warp.geometry(geometry, (16, 16))
    mirrored = cells[..., POINT] * torch.nn.functional.pad(warp.flips[..., None, None], (0, 2), value=1)
    turned = mirrored @ to_matrix(warp.rotations(rotations)).mT
    torch.testing.assert_close(cells[..., NORMAL], turned, atol=1e-4, rtol=0)
    middle = (cells[..., POSITION][..., :2] + warp.shifts.unsqueeze(2)).unflatten(2, (16, 16))[:, :, 4:12, 4:12]
    places = surface[..., :2].view(16, 2, 16, 2, 2).mean((1, 3))[4:12, 4:12]
    torch.testing.assert_close(middle, places.expand_as(middle), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [(), ("all",)])
def test_a_stopped_run_resumes_to_the_same_heads_on_one_trunk(
    frozen, recipe, photographs, tmp_path, cache, monkeypatch
):
    if frozen:  # a cut transformer, whose features are cached and whose embedding is learned
        cut = replace(recipe.model, encoder="test_vit", blocks=(1, 2), depth=2, embedding_width=24)
        recipe = replace(recipe, model=cut, frozen=frozen, grows_from=recipe.teacher)
    meshes = write_meshes(tmp_path / "data")
    labelled = []
    label = TaughtBatches._label
    monkeypatch.setattr(TaughtBatches, "_label", lambda *arguments: labelled.append(1) or label(*arguments))
    whole = train(meshes, tmp_path / "whole", recipe, photographs=photographs)
    assert len(list(cache.rglob("*.features"))) == recipe.pool < len(labelled) < recipe.steps * recipe.objects_per_step

    step = Trainer.train_step

    def fail_at_the_fourth(trainer, batch):
        if trainer.step == 3:
            raise KeyboardInterrupt
        return step(trainer, batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "train_step", fail_at_the_fourth)
        train(meshes, tmp_path / "cut", recipe, photographs=photographs, save_minutes=0)
    with pytest.raises(CapsIEError, match="--photographs"):
        train(meshes, tmp_path / "cut", recipe)
    torch.testing.assert_close(train(meshes, tmp_path / "cut", recipe, photographs=photographs), whole, rtol=0, atol=0)

    other = CapsIE.from_pretrained(tmp_path / "whole/model-4").state_dict()
    differing = {name.split(".")[1] for name in whole if not whole[name].equal(other[name])}
    assert "route_weight" in differing
    assert not differing & {"conv1", "layer4", "blocks", "reduce", "neck", "cells", "pairs"}
    assert all(whole[name].equal(other[name]) for name in whole if name.startswith("embedder."))
    start = create_method(recipe, 0).models[0].state_dict()
    learned = {name.split(".")[0] for name in whole if name.endswith("weight") and not whole[name].equal(start[name])}
    assert learned == {"projector", "embedder" if frozen else "encoder"}


@pytest.mark.slow
def test_a_transformer_learns_its_teachers_outputs_from_stored_pictures(recipe, tmp_path):
    model = replace(recipe.model, encoder="test_vit", blocks=(1,), pair_layers=0, ranks_rotations=False)
    teacher_alone = replace(recipe.objective, equivariance=0, rotation=0, identity=0)
    recipe = replace(recipe, model=model, objective=teacher_alone, extra_capsules=(), steps=12, learning_rate=0.03)
    train(write_views(tmp_path / "data"), tmp_path / "run", recipe)

    def descriptor(model):
        model = model.eval()
        batch = torch.stack([model.transform(Image.fromarray(image)) for image in random_images(2, seed=99)])
        return model.projector.parts(model.features(batch).maps).descriptors.mean((0, 1))

    teacher = descriptor(CapsIE.from_pretrained(recipe.teacher))
    students = create_method(recipe, 0).models[0], CapsIE.from_pretrained(tmp_path / "run")
    before, after = (torch.cosine_similarity(descriptor(student), teacher, dim=0) for student in students)
    assert before < 0.2 and after > 0.5


@pytest.mark.slow
def test_two_ranks_distil_from_one_pool(recipe, tmp_path, cache):
    assert len(train_on_two_ranks(recipe, write_meshes(tmp_path / "data"), tmp_path / "two", cache)) == recipe.pool


def test_a_cut_encoder_gives_the_maps_of_the_whole_one_and_an_embedding_of_any_width():
    config = replace(STUDENT, encoder="test_vit", blocks=(1, 2))
    whole = CapsIE(config).eval()
    cut = CapsIE(replace(config, depth=2, embedding_width=24)).eval()
    unused = cut.encoder.load_state_dict(whole.encoder.state_dict(), strict=False).unexpected_keys
    assert unused
    batch = whole.normalize(torch.from_numpy(np.stack(random_images(2)))[:, :32, :32])
    torch.testing.assert_close(cut.features(batch).maps, whole.features(batch).maps)
    assert cut.embed(random_images(2)).shape == (2, 24)
    for unfit in (config, replace(STUDENT, blocks=(1,))):
        with pytest.raises(CapsIEError, match="plain vision transformer, and blocks that end at 1"):
            replace(unfit, depth=1)
    with pytest.raises(CapsIEError, match="blocks or stages"):
        CapsIE(replace(config, blocks=(99,), depth=99))


def test_a_teacher_must_have_geometric_votes_and_a_method_that_uses_it(recipe, photographs, tmp_path):
    with pytest.raises(CapsIEError, match="no geometric votes"):
        create_method(replace(recipe, teacher="capsie-16.v1"), 0)
    with pytest.raises(CapsIEError, match="--teacher"):
        create_method(replace(recipe, teacher=None), 0)
    with pytest.raises(CapsIEError, match="nothing to label"):
        train(write_views(tmp_path / "views"), tmp_path / "untaught", replace(recipe, taught_views=0))
    with pytest.raises(CapsIEError, match="need a --teacher"):
        train(write_views(tmp_path / "data"), tmp_path / "run", RECIPES["quick"], photographs=photographs)
