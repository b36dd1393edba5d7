"""Extracting once and matching many times."""

import pickle

import numpy as np
import pytest
import torch

from capsie_hub import CapsIEError
from capsie_hub.matching import relative
from capsie_hub.rotations import angle_between
from helpers.tiny import random_images, tiny_model

IMAGES = random_images(5)


@pytest.fixture(scope="module")
def model():
    model = tiny_model(encoder="test_vit", projector="geometric", projector_width=32, pair_layers=1)
    torch.nn.init.normal_(model.projector.pairs.answer, std=0.1)
    return model


@pytest.fixture(scope="module")
def views(model):
    return model.extract(IMAGES)


@pytest.mark.parametrize(
    ("index", "rows"),
    [(-1, [4]), (slice(3, None, -2), [3, 1]), ([2, 2, 0], [2, 2, 0]), (np.arange(5) > 2, [3, 4]), (slice(0), [])],
)
def test_a_selection_keeps_its_batch_axis(views, index, rows):
    chosen = pickle.loads(pickle.dumps(views[1:][[0, 0, 1, 2, 3]][index]))
    rows = [max(row, 1) for row in rows]
    assert len(chosen) == len(rows)
    for name in ("embedding", "activations", "poses", "boxes", "masks", "descriptors"):
        assert getattr(chosen, name).equal(getattr(views, name)[rows])


def test_a_model_without_geometric_votes_has_no_dense_outputs():
    model = tiny_model()
    views = model.extract(IMAGES)
    assert views.masks is views.positions is views[0].normals is views.descriptors is None
    assert views.poses.equal(model.poses(IMAGES)) and len(list(views)) == 5


def test_features_give_the_answer_of_their_pictures(model, views, monkeypatch):
    expected = model.relative_rotation(IMAGES[0], IMAGES)
    monkeypatch.setattr("capsie_hub.model.PAIRS_AT_ONCE", 2)
    for a, b in ((views[0], views), (IMAGES[0], views), (views[[0] * 5], iter(IMAGES))):
        assert angle_between(model.relative_rotation(a, b), expected).max() < 0.1
    with pytest.raises(CapsIEError, match="b holds more images than a"):
        model.relative_rotation(views[:4], IMAGES)


def test_an_encoding_is_matched_by_its_capsules_alone(model, views):
    encoding = model.encode(IMAGES, crop=True)
    found = model.relative_rotation(views[0], encoding, modes=1)
    assert found.scores.allclose(model.relative_rotation(views[0], views, modes=1).scores)
    assert angle_between(found.rotations[:, 0], model.relative_rotation(views[0], views))[1:].min() > 0.5


def test_unfit_features_are_refused(model, views):
    with pytest.raises(CapsIEError, match="another model"):
        tiny_model().relative_rotation(views[0], views[1])
    with pytest.raises(CapsIEError, match="cannot be cropped"):
        model.relative_rotation(views, views, crop=False)
    with pytest.raises(CapsIEError, match="features, not images"):
        model.extract(views)


def test_memory_holds_only_the_results(model, views, monkeypatch):
    sizes = []

    def match_pairs(model, a, b, modes, are_near):
        sizes.append(len(a))
        return torch.zeros(len(a), 1, 4), torch.zeros(len(a), 1), torch.zeros(len(a))

    monkeypatch.setattr(relative, "match_pairs", match_pairs)
    many = views[torch.arange(10_000) % 5]
    assert len(pickle.dumps(many)) < len(pickle.dumps(views)) + 9 * len(many)
    assert len(model.relative_rotation(many, many)) == 10_000 and max(sizes) <= 64

    kept = []
    monkeypatch.setattr(
        torch, "cat", lambda parts, *args, **kwargs: kept.append(parts) or torch.concat(parts, *args, **kwargs)
    )
    model.embed(IMAGES, batch_size=2)
    assert [part.untyped_storage().nbytes() for part in kept[-1]] == [4 * part.numel() for part in kept[-1]]
