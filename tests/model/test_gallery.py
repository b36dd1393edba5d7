import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation
from torch.nn.functional import normalize

from capsie_hub import CapsIE, CapsIEError, Encoding, Gallery
from capsie_hub.gallery.vector_blocks import BLOCK_ROWS
from capsie_hub.rotations import angle_between, as_quaternions
from capsie_train.benchmarks.gallery import benchmark_gallery
from helpers.paths import FIXTURES
from helpers.tiny import random_images, tiny_model

FIXTURE = FIXTURES / "gallery-v1.zip"
IMAGES = random_images(6)


@pytest.fixture(scope="module")
def model():
    return tiny_model()


def random_encoding(model, count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return Encoding(*(torch.randn(count, *like.shape[1:], generator=generator) for like in model.encode([])))


def rows(encoding, index):
    return Encoding(*(values[index] for values in encoding))


def test_images_find_themselves_under_their_default_keys(model, tmp_path):
    Image.fromarray(IMAGES[0]).save(tmp_path / "first.png")
    gallery = Gallery(model, tmp_path)
    gallery.add(IMAGES[1:4])
    gallery.add(IMAGES[4:], keys="chair")
    hits = gallery.search(IMAGES, k=100)
    assert hits.indices.shape == hits.scores.shape == (6, 6)
    assert hits.indices[:, 0].tolist() == list(range(6))
    assert [keys[0] for keys in hits.keys] == [str(tmp_path / "first.png"), 1, 2, 3, "chair", "chair"]
    assert hits.orientations is None


def test_search_is_exact_across_blocks_and_after_loading(model, tmp_path):
    entries, queries = random_encoding(model, 2 * BLOCK_ROWS + 3), random_encoding(model, 1030, seed=1)
    gallery = Gallery(model, rows(entries, slice(10)))
    gallery.add(rows(entries, slice(10, None)))
    loaded = Gallery.load(gallery.save(tmp_path))
    turn = [0.1, 0.2, 0.3, 0.9]
    for hits, targets, stored in [
        (gallery.search(queries, k=7), queries.embedding, entries.embedding),
        (loaded.search(queries, rotation=turn, k=7), model.predict(queries.poses, turn), entries.poses),
    ]:
        cosines = normalize(targets.flatten(1)) @ normalize(stored.flatten(1)).T
        torch.testing.assert_close(hits.scores, cosines.topk(7).values)
        torch.testing.assert_close(hits.scores, cosines.gather(1, hits.indices))


def test_groups_give_the_best_entry_of_each(model):
    entries, queries = random_encoding(model, BLOCK_ROWS + 50), random_encoding(model, 20, seed=1)
    groups = torch.arange(BLOCK_ROWS + 50) * 7 % 300
    gallery = Gallery(model, entries)
    hits = gallery.search(queries, k=1000, groups=groups)
    cosines = normalize(queries.embedding) @ normalize(entries.embedding).T
    best = torch.stack([cosines[:, groups == group].amax(1) for group in range(300)], dim=1)
    torch.testing.assert_close(hits.scores, best.topk(300).values)
    torch.testing.assert_close(hits.scores, cosines.gather(1, hits.indices))
    with pytest.raises(CapsIEError, match="2 values for"):
        gallery.search(queries, groups=["a", "b"])


def test_single_additions_copy_each_row_only_a_few_times(model, monkeypatch):
    copied, cat = [], torch.cat
    entry, gallery = random_encoding(model, 1), Gallery(model)

    def counting_cat(parts, **options):
        copied.extend(len(part) for part in parts if part.ndim == 2)
        return cat(parts, **options)

    monkeypatch.setattr(torch, "cat", counting_cat)
    for _ in range(300):
        gallery.add(entry, rotations=[0, 0, 0, 1])
    assert len(gallery.rotations) == 300 and sum(copied) < 20 * 300


def test_another_models_encoding_is_refused_and_a_rounded_copys_is_not(model, tmp_path):
    def encoded_by(source):
        return source.encode(IMAGES)

    gallery = Gallery(model, encoded_by(CapsIE.from_pretrained(model.save_pretrained(tmp_path, dtype="int8"))))
    for call in (gallery.add, gallery.search):
        with pytest.raises(CapsIEError, match="other weights"):
            call(encoded_by(tiny_model(seed=1)))


def test_a_gallery_refuses_a_model_that_has_trained_since(tmp_path):
    model = tiny_model()
    gallery = Gallery(model, IMAGES)
    assert gallery.model.double() and gallery.search(IMAGES[2], k=1).keys == [[2]]
    model.float()(model.normalize(torch.from_numpy(IMAGES))).embedding.square().mean().backward()
    torch.optim.Adam(model.encoder.parameters(), 1e-5).step()
    for call in (gallery.search, gallery.add, lambda _: gallery.save(tmp_path)):
        with pytest.raises(CapsIEError, match="weights have changed"):
            call(IMAGES)


def test_one_query_may_have_many_rotations(model):
    query, turns = random_encoding(model, 1), Rotation.random(5, random_state=0)
    views = random_encoding(model, 5)._replace(poses=model.predict(query.poses, turns))
    hits = Gallery(model, views, rotations=turns).search(query, rotation=turns, k=2)
    assert hits.indices[:, 0].tolist() == list(range(5))
    assert angle_between(hits.orientations, torch.tensor([0.0, 0, 0, 1])).max() < 0.1


@pytest.mark.parametrize(("predictor", "frame"), [("wigner", "camera"), ("hypernetwork", "object")])
def test_a_hit_gives_the_querys_orientation(predictor, frame):
    model = tiny_model(predictor=predictor, frame=frame)
    entries, wanted = random_encoding(model, BLOCK_ROWS + 2), [BLOCK_ROWS + 1, 3, 8]
    stored, turns = Rotation.random(BLOCK_ROWS + 2, random_state=0), Rotation.random(3, random_state=1)
    queries = rows(entries, wanted)._replace(poses=model.predict(entries.poses[wanted], turns))
    hits = Gallery(model, entries, rotations=stored).search(queries, k=2)
    truth = turns * stored[wanted] if frame == "camera" else stored[wanted] * turns
    assert angle_between(hits.orientations[:, 0], as_quaternions(truth)).max() < 0.1


def test_without_a_predictor_the_orientation_is_the_hits_own():
    turns = as_quaternions(Rotation.random(6, random_state=0))
    gallery = Gallery(tiny_model(predictor="none"), IMAGES, rotations=turns)
    torch.testing.assert_close(gallery.search(IMAGES, k=1).orientations[:, 0], turns)
    with pytest.raises(CapsIEError, match="no predictor"):
        gallery.search(IMAGES, rotation=[0, 0, 0, 1])


def test_a_saved_gallery_keeps_its_model_keys_and_rotations(model, tmp_path):
    keys = [("cup", np.int64(3)), Path("a/b.png"), "żółw", torch.tensor(7), 0.5]
    gallery = Gallery(model, IMAGES[:5], keys=keys, rotations=Rotation.random(5, random_state=0))
    loaded = Gallery.load(gallery.save(tmp_path))
    assert loaded.keys == [("cup", 3), str(Path("a/b.png")), "żółw", 7, 0.5]
    before, after = gallery.search(IMAGES), loaded.search(IMAGES)
    assert torch.equal(before.scores, after.scores) and torch.equal(before.orientations, after.orientations)
    loaded.add(IMAGES[5], rotations=np.eye(3))
    with pytest.raises(FileExistsError):
        loaded.save(tmp_path)
    assert Gallery.load(loaded.save(tmp_path, overwrite=True)).search(IMAGES[5], k=1).keys == [[5]]


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (IMAGES, {"keys": ["one"]}, "1 values for 6 images"),
        (IMAGES, {"keys": [object()] * 6}, "keys holds a object"),
        (IMAGES, {"keys": set("abcdef")}, "type set"),
        (IMAGES, {"rotations": np.ones((2, 4))}, "2 rotations for 6"),
        (IMAGES, {"rotations": None}, "have rotations"),
        ([random_images(200), b"text"], {}, "not an image"),
        (Encoding(torch.ones(1, 3), None, None), {}, "other shapes"),
    ],
)
def test_a_failed_add_changes_nothing(model, images, options, message):
    gallery = Gallery(model, IMAGES[:2], rotations=[0, 0, 0, 1])
    with pytest.raises(CapsIEError, match=message):
        gallery.add(images, **{"rotations": [0, 0, 0, 1], **options})
    assert len(gallery) == len(gallery.rotations) == gallery.search(IMAGES[0], k=9).indices.numel() == 2


def test_empty_galleries_and_queries(model, tmp_path):
    gallery = Gallery.load(Gallery(model).save(tmp_path))
    with pytest.raises(CapsIEError, match="empty"):
        gallery.search(IMAGES)
    gallery.add(IMAGES, rotations=[0, 0, 0, 1])
    for hits in (gallery.search([], k=2), gallery.search([], rotation=[0, 0, 0, 1], k=2)):
        assert (hits.indices.shape, hits.keys, hits.orientations.shape) == ((0, 2), [], (0, 2, 4))
    with pytest.raises(CapsIEError, match="k is 0"):
        gallery.search(IMAGES, k=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "Upgrade"),
        ({"keys": [1]}, "wrong shape"),
        ({"widths": {"embedding": "wide"}}, "do not fit"),
        ({"has_rotations": True}, "missing"),
    ],
)
def test_a_changed_config_is_refused(model, tmp_path, change, message):
    config = Gallery(model, IMAGES).save(tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(CapsIEError, match=message):
        Gallery.load(tmp_path)


def test_the_first_format_still_opens(tmp_path):
    """The fixture holds random_images(3) under a model whose weights repeat, so that it zips small."""
    with zipfile.ZipFile(FIXTURE) as archive:
        archive.extractall(tmp_path)
    hits = Gallery.load(tmp_path).search(random_images(3), rotation=[0, 0, 0, 1], k=1)
    assert hits.keys == [["a"], [("b", 1)], [2]]
    torch.testing.assert_close(hits.scores, torch.ones(3, 1))
    assert angle_between(hits.orientations[:, 0], torch.eye(4)[:3]).max() < 0.1


def test_the_benchmark_agrees_with_its_baseline(model, tmp_path):
    figures = benchmark_gallery(model=str(model.save_pretrained(tmp_path)), entries=300, queries=4)
    assert figures["largest score difference"] < 1e-5
