"""Any changed picture changes a fingerprint, and what released runs stored can still be worked out."""

import os
import shutil

import numpy as np
import pytest
from PIL import Image

from capsie_train.data.readers import folder
from capsie_train.data.sources import open_views
from capsie_train.data.views import fingerprints
from capsie_train.render.meshes import cache
from helpers.data_samples import write_layout


def change_in_place(path):
    """One byte in the middle, with the file's size and time of modification kept."""
    before = path.stat()
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def noise(path):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (200, 200, 3), dtype=np.uint8)).save(path)
    return path


def assert_noticed(changed, *sources, **settings):
    before = open_views(sources, "train", image_size=32, **settings)
    change_in_place(changed)
    after = open_views(sources, "train", image_size=32, **settings)
    assert after.fingerprint != before.fingerprint


@pytest.mark.parametrize("file", ["image_1.jpg", "latent_0.npy"])
def test_a_change_outside_a_large_folders_sample_is_noticed(file, tmp_path, monkeypatch):
    write_layout(tmp_path, [f"class/{number}" for number in range(6)], views=2)
    monkeypatch.setattr(folder, "SAMPLED", 2)
    assert_noticed(tmp_path / "class/3" / file, tmp_path, tmp_path)


def test_a_change_in_the_middle_of_a_photograph_is_noticed(tmp_path):
    (tmp_path / "views.csv").write_text("file,object,split,azimuth,elevation\na.bmp,a,train,40,20")
    assert_noticed(noise(tmp_path / "a.bmp"), tmp_path)


def test_a_change_in_the_middle_of_a_background_is_noticed(tmp_path):
    for name, height in (("a", 1), ("b", 2)):
        (tmp_path / f"{name}.obj").write_text(f"v 0 0 0\nv 1 0 0\nv 0 {height} 0\nv 0 0 1\nf 1 2 3\nf 1 2 4\nf 1 3 4")
    assert_noticed(noise(tmp_path / "a.bmp"), tmp_path, scene="cluttered", backgrounds=tmp_path)


def test_files_are_read_again_only_after_a_change(tmp_path, monkeypatch):
    files = [noise(tmp_path / f"{number}.bmp") for number in range(3)]
    read, sha256 = [], fingerprints.sha256
    monkeypatch.setattr(fingerprints, "sha256", lambda path: read.append(path) or sha256(path))
    monkeypatch.setattr(fingerprints, "FILES_IN_A_GROUP", 2)
    monkeypatch.setattr(fingerprints, "SETTLED_SECONDS", 1000)
    before = fingerprints.digest_of_files(files)
    monkeypatch.setattr(fingerprints, "SETTLED_SECONDS", -1000)
    assert fingerprints.digest_of_files(files) == fingerprints.digest_of_files(files) == before
    assert len(read) == 6
    assert fingerprints.digest_of_files([*files[:2], shutil.copy(files[2], tmp_path / "copy.bmp")]) == before
    files[2].write_bytes(b"other")
    assert fingerprints.digest_of_files(files) != before
    assert len(read) == 8


def test_a_cache_that_cannot_be_written_changes_no_digest(tmp_path, monkeypatch):
    files = [noise(tmp_path / "a.bmp")]
    expected = fingerprints.digest_of_files(files)
    monkeypatch.setattr(fingerprints, "SETTLED_SECONDS", -1000)
    monkeypatch.setenv("CAPSIE_CACHE", str(files[0]))
    assert fingerprints.digest_of_files(files) == expected


@pytest.mark.parametrize("damage", [lambda whole: whole[:-40] + bytes(40), lambda whole: whole[:-40]])
def test_a_damaged_mesh_in_the_cache_is_made_again_and_a_whole_one_is_not(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("CAPSIE_CACHE", str(tmp_path / "cache"))
    (tmp_path / "a.obj").write_text("v 0 0 0\nv 1 0 0\nv 0 2 0\nv 0 0 1\nf 1 2 3\nf 1 2 4\nf 1 3 4")
    (entry,) = open_views([tmp_path / "a.obj"], "all", image_size=32).entries
    (file,) = tmp_path.glob("cache/meshes-*/*.safetensors")
    whole = file.read_bytes()
    with monkeypatch.context() as patch:
        patch.delattr(cache, "prepare")
        expected = {name: np.copy(values) for name, values in vars(cache.read_mesh(entry, 32)).items()}
    file.write_bytes(damage(whole))
    os.utime(file, (0, 0))  # the file system's clock may not have ticked
    np.testing.assert_equal(vars(cache.read_mesh(entry, 32)), expected)
    assert file.read_bytes() == whole
