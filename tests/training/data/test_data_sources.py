import pickle

import numpy as np
import pytest

from capsie_hub.errors import CapsIEError
from capsie_train.benchmarks.loading import benchmark_loading
from capsie_train.data.sources import open_views, subset
from capsie_train.data.views.splits import held_out
from helpers.data_samples import OBJECTS, assert_same_views, write_layout, write_photographs, write_split


def test_a_fifth_is_held_out_whatever_else_is_there():
    names = [f"object {number}" for number in range(2000)]
    chosen = held_out(names)
    assert 0.17 < chosen.mean() < 0.23
    np.testing.assert_array_equal(held_out(names[100:0:-1]), chosen[100:0:-1])


def test_a_group_stays_together_and_neither_side_is_empty():
    for number in range(100):
        a, b, again = held_out([f"a{number}", f"b{number}", f"a{number}"])
        assert a == again != b
    assert held_out([]).shape == (0,)


def test_sources_join_with_their_classes_matched_by_name(tmp_path):
    photographs, layout = write_photographs(tmp_path / "a"), write_layout(tmp_path / "b", ["bed/x", "mug/y"])
    joined = open_views([photographs, str(layout)], "all", image_size=16)
    assert joined.names == ["café pot", "mug", "thing", "bed/x", "mug/y"]
    assert (joined.classes, joined.labels.tolist()) == (["mug", "pot", "bed"], [1, 0, -1, 2, 0])
    assert_same_views(subset(pickle.loads(pickle.dumps(joined)), [3, 4]), subset(joined, [3, 4]))
    np.testing.assert_array_equal(joined.read(3).images, open_views([layout], "all", image_size=16).read(0).images)


def test_a_subset_keeps_its_order_and_its_first_views(tmp_path):
    whole = open_views([write_layout(tmp_path)], "all", image_size=16)
    part = subset(whole, [4, 0], max_views=2)
    assert (part.names, part.labels.tolist(), part.view_counts.tolist()) == ([OBJECTS[4], OBJECTS[0]], [1, 0], [2, 2])
    np.testing.assert_array_equal(part.read(0).images, whole.read(4).images[:2])
    assert len(np.unique(part.sample(0, 6, np.random.default_rng(0)).rotations, axis=0)) == 2
    assert len(np.unique(whole.sample(0, 3, np.random.default_rng(0)).rotations, axis=0)) == 3
    assert part.fingerprint != subset(whole, [4, 0]).fingerprint
    with pytest.raises(IndexError):
        part.read(0, [2])


@pytest.mark.slow
def test_only_meshes_give_views_that_share_a_rotation(tmp_path):
    joined = open_views([write_layout(tmp_path), "builtin"], "all", image_size=16)
    part, rng = subset(joined, [0, len(OBJECTS)]), np.random.default_rng(0)
    drawn = part.sample(1, 2, rng, same_rotation=True)
    np.testing.assert_array_equal(*drawn.rotations)
    assert (drawn.images[0] != drawn.images[1]).any()
    with pytest.raises(CapsIEError, match="meshes"):
        part.sample(0, 2, rng, same_rotation=True)


def test_what_is_no_data_is_explained(tmp_path):
    write_split(write_layout(tmp_path / "outer/inner"), "train", OBJECTS)
    (tmp_path / "set.tar.gz").touch()
    for source, split, message in [
        ("outer", "all", r"pack\.json.*views\.csv.*image_0\.jpg.*ETH-80.*meshes.*Did you mean .*inner"),
        ("set.tar.gz", "all", "capsie-train pack"),
        ("outer/inner", "val", "No object .* 'val'"),
        ("outer/inner", "test", "split is 'test'"),
    ]:
        with pytest.raises(CapsIEError, match=message):
            open_views([tmp_path / source], split, image_size=16)
    with pytest.raises(FileNotFoundError, match="absent"):
        open_views([tmp_path / "absent"], "all", image_size=16)


def test_the_loading_benchmark_prints_both_sides(capsys):
    figures = benchmark_loading(size=16, objects=2, batch_size=2, batches=1, repeats=1)
    assert figures["speed-up"] == figures["pack, pairs/s"] / figures["files, pairs/s"]
    assert "files, pairs/s" in capsys.readouterr().out
