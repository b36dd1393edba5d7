import errno
import gc
import io
import json
import multiprocessing
import os
import pickle
import shutil
import signal
import tarfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from capsie_hub.errors import CapsIEError
from capsie_train.cli import main
from capsie_train.data.pack import archive, encoding
from capsie_train.data.pack import command as packing
from capsie_train.data.pack import journal as journaling
from capsie_train.data.pack.command import pack
from capsie_train.data.pack.journal import Journal
from capsie_train.data.sources import open_views
from helpers.data_samples import (
    OBJECTS,
    assert_same_views,
    latent,
    members_of,
    picture,
    write_archive,
    write_layout,
    write_photographs,
    write_split,
)
from helpers.paths import FIXTURES

FIXTURE = FIXTURES / "pack-v1"


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def root(tmp_path):
    write_split(write_layout(tmp_path / "set"), "val", OBJECTS[2:4], [0, 1])
    return tmp_path / "set"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "pack"


@pytest.fixture
def encoded(monkeypatch):
    """The names of the images that get decoded and stored."""
    names = []
    monkeypatch.setattr(packing, "encode", lambda *given: names.append(given[1]) or encoding.encode(*given))
    return names


def opened(source, split="all", size=16, **options):
    return open_views([source], split, image_size=size, **options)


def test_the_command_writes_three_files_that_read_like_the_folder(root, out, capsys):
    main(["pack", str(root), "--out", str(out)])
    printed = capsys.readouterr()
    assert "15 views of 5 objects" in printed.out and "100%" in printed.err
    assert sorted(path.name for path in out.iterdir()) == ["images.bin", "pack.json", "views.bin"]
    for split, size in (("train", 16), ("val", 16), ("all", 8)):
        assert_same_views(opened(out, split, size), opened(root, split, size))


@pytest.mark.parametrize("suffix", ["tar.gz", "tar", "tar.xz"])
def test_an_archive_in_any_order_gives_the_same_pack(root, out, tmp_path, suffix):
    members = [*members_of(root, "./top/set/"), ("top/set/02691156/a/._image_9.jpg", b"x"), ("top/logo.png", b"x")]
    pack(write_archive(tmp_path / f"set.{suffix}", members), out=out)
    pack(root, out=tmp_path / "from-folder")
    assert_same_views(opened(out, "val"), opened(root, "val"))
    assert opened(out).fingerprint == opened(tmp_path / "from-folder").fingerprint


def test_split_files_may_lie_beside_the_archive(out, tmp_path):
    source = write_archive(tmp_path / "set.tar.gz", members_of(write_layout(tmp_path / "set", length=10)))
    write_split(tmp_path, "val", OBJECTS[1:])
    pack(source, out=out)
    assert opened(out, "train").names == OBJECTS[:1]
    np.testing.assert_allclose(opened(out).read(1, [2]).latents, [latent(1, 2, 10)], rtol=1e-6)


@pytest.mark.parametrize("size", [None, 12])
@pytest.mark.parametrize("archived", [False, True])
def test_photographs_pack_without_loss(out, tmp_path, size, archived):
    root = write_photographs(tmp_path / "photographs")
    pack(write_archive(tmp_path / "a.tar.gz", members_of(root)) if archived else root, out=out, size=size)
    for split, read_at in (("train", size or 20), ("val", 12)):
        assert_same_views(opened(out, split, read_at), opened(root, split, read_at))


def test_a_large_size_is_stored_as_jpeg_and_remembers_its_padding(out, tmp_path, caplog):
    root = write_photographs(tmp_path / "photographs")
    pack(root, out=out, size=128)
    found, expected = (opened(source, size=128).read(1).images.astype(int) for source in (out, root))
    assert np.abs(found - expected).mean() < 2
    assert (out / "images.bin").stat().st_size < 6 * 128 * 128
    assert opened(out, size=160).read(0).images.shape == (2, 160, 160, 3)
    assert "enlarged" in caplog.text
    with pytest.raises(CapsIEError, match="--resize stretch"):
        opened(out, size=128, resize="stretch")


def test_a_jpeg_of_another_size_than_its_row_says_is_still_decoded_safely():
    buffer = io.BytesIO()
    picture(0, 0, (64, 64)).save(buffer, "JPEG")
    found, expected = (
        encoding.decode_stored(buffer.getvalue(), kind, 16, "image", 16, "pad")
        for kind in (encoding.StoredAs.JPEG, encoding.StoredAs.FILE)
    )
    np.testing.assert_array_equal(found, expected)


def test_a_pack_is_shared_by_pickling_and_between_threads(root, out):
    pack(root, out=out, size=64)
    views = opened(out, size=64)
    pickled = pickle.dumps(views)
    assert len(pickled) < 64 * 64 * 3
    assert_same_views(pickle.loads(pickled), views)
    with ThreadPoolExecutor(4) as threads:
        for number, read in enumerate(threads.map(views.read, list(range(5)) * 4)):
            np.testing.assert_array_equal(read.images, views.read(number % 5).images)


@pytest.mark.skipif(os.name != "posix", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("archived", [False, True])
def test_it_resumes_after_kill_9(root, out, tmp_path, encoded, archived):
    source = write_archive(tmp_path / "set.tar.gz", members_of(root)) if archived else root

    def killed_between_writing_an_image_and_committing_it():
        commit, images = Journal.commit, out / ".unfinished/images.bin"

        def commit_or_die(journal):
            journal._images.flush()
            if len(encoded) == 9:
                assert images.stat().st_size == journal.image_bytes
                os.kill(os.getpid(), signal.SIGKILL)
            commit(journal)

        journaling.COMMIT_SECONDS, packing.WAITING_FILES, Journal.commit = -1, 0, commit_or_die
        pack(source, out=out)

    process = multiprocessing.get_context("fork").Process(target=killed_between_writing_an_image_and_committing_it)
    process.start()
    process.join(60)
    assert process.exitcode == -signal.SIGKILL
    with pytest.raises(CapsIEError, match="unfinished"):
        opened(out)
    with pytest.raises(CapsIEError, match="other settings"):
        pack(source, out=out, size=8)
    pack(source, out=out)
    assert len(encoded) == 15 - 8
    assert (out / "images.bin").stat().st_size == sum(path.stat().st_size for path in root.rglob("*.jpg"))
    assert_same_views(opened(out), opened(root))


@pytest.mark.parametrize("file", ["views.bin", "images.bin", "pack.json"])
def test_it_resumes_after_a_failure_in_the_last_moves(root, out, encoded, monkeypatch, file):
    replace = Path.replace

    def failing(path, target):
        if target == out / file:
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, "replace", failing)
        pack(root, out=out)
    pack(root, out=out)
    assert len(encoded) == 15
    assert_same_views(opened(out), opened(root))


def test_broken_files_are_named_and_only_they_are_read_again(root, out, tmp_path, encoded, caplog):
    sound = shutil.copytree(root, tmp_path / "sound")
    broken = [f"{OBJECTS[0]}/image_1.jpg", f"{OBJECTS[1]}/latent_0.npy", f"{OBJECTS[4]}/latent_2.npy"]
    for file in broken[:2]:
        (root / file).write_bytes((root / file).read_bytes()[:-30])
    (root / broken[2]).unlink()
    with pytest.raises(CapsIEError, match=r"image_1\.jpg is truncated.*views: 3.*--skip-broken"):
        pack(root, out=out)
    assert all(file in caplog.text for file in broken)

    pack(root, out=tmp_path / "without", skip_broken=True)
    assert opened(tmp_path / "without").view_counts.tolist() == [2, 2, 3, 3, 2]
    np.testing.assert_array_equal(opened(tmp_path / "without").read(1).images, opened(sound).read(1, [1, 2]).images)

    for file in broken:
        shutil.copy(sound / file, root / file)
    encoded.clear()
    pack(root, out=out)
    assert encoded == [f"{root}/{broken[0]}"]
    assert_same_views(opened(out), opened(sound))


def test_a_pack_is_replaced_only_when_asked_and_only_by_a_whole_one(root, out, tmp_path):
    pack(root, out=out)
    before = opened(out).fingerprint
    with pytest.raises(FileExistsError, match="--overwrite"):
        pack(root, out=out)
    with pytest.raises(CapsIEError, match="holds neither"):
        pack(write_archive(tmp_path / "other.tar", [("a.txt", b"")]), out=out, overwrite=True)
    assert opened(out).fingerprint == before
    pack(root, out=out, size=8, overwrite=True)
    assert (out / "images.bin").stat().st_size == 15 * 8 * 8 * 3


def test_a_reader_sees_the_old_pack_or_the_new_one(root, out):
    pack(root, out=out, size=16)
    seen = set()
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: [pack(root, out=out, size=size, overwrite=True) for size in (8, 16) * 5])
        while not writing.done():
            views = opened(out, size=8)
            assert views.read(4, [0, 1, 2]).images.shape == (3, 8, 8, 3)
            seen.add(views.fingerprint)
    assert len(writing.result()) == 10 and 1 <= len(seen) <= 2


def test_two_runs_cannot_write_one_pack(root, out):
    (out / ".unfinished").mkdir(parents=True)
    with closing(Journal(out / ".unfinished", {}, restart=False)), pytest.raises(CapsIEError, match="no other pack"):
        pack(root, out=out)


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        ("tar.gz", lambda content: content[: len(content) // 2]),
        ("tar.gz", lambda content: content[:-8] + bytes(8)),
        ("tar.gz", lambda content: b"<html>Not found</html>"),
        ("tar", lambda content: content[: content.rindex(b"set/")]),
    ],
)
def test_a_damaged_archive_is_refused_and_a_fresh_copy_finishes_the_pack(root, out, tmp_path, suffix, damage):
    source = write_archive(tmp_path / f"set.{suffix}", members_of(root))
    whole = source.read_bytes()
    source.write_bytes(damage(whole))
    with pytest.raises(CapsIEError, match="truncated, damaged or no tar"):
        pack(source, out=out)
    source.write_bytes(whole)
    pack(source, out=out)
    assert_same_views(opened(out), opened(root))


def test_no_member_lands_outside_the_output(root, tmp_path):
    image, source = (root / OBJECTS[0] / "image_0.jpg").read_bytes(), tmp_path / "set.tar"
    write_archive(source, [*members_of(root), ("../../x.jpg", image), (f"{tmp_path}/y.jpg", image)])
    with tarfile.open(source, "a") as opened_archive:
        link = tarfile.TarInfo(f"set/{OBJECTS[0]}/image_3.jpg")
        link.type, link.linkname = tarfile.SYMTYPE, str(root / OBJECTS[0] / "image_0.jpg")
        opened_archive.addfile(link)
    before = set(tmp_path.rglob("*"))
    pack(source, out=tmp_path / "pack")
    assert {path.name for path in set(tmp_path.rglob("*")) - before} == {"pack", "pack.json", "views.bin", "images.bin"}
    assert_same_views(opened(tmp_path / "pack"), opened(root))


@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.XHDTYPE])
def test_a_huge_member_or_header_is_refused_before_it_is_read(out, tmp_path, kind):
    header = tarfile.TarInfo("a/b/image_0.jpg")
    header.type, header.size = kind, 7 << 30
    (tmp_path / "huge.tar").write_bytes(header.tobuf())
    with pytest.raises(CapsIEError, match=r"7,516,192,768 bytes.*limit"):
        pack(tmp_path / "huge.tar", out=out)


def test_too_many_members_are_refused(root, out, tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_MEMBERS", 10)
    with pytest.raises(CapsIEError, match="more members than the limit of 10"):
        pack(write_archive(tmp_path / "set.tar", members_of(root)), out=out)


def test_memory_does_not_grow_with_the_images(root, tmp_path, monkeypatch, request):
    request.addfinalizer(partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(700)  # Python's own, which conftest.py raises
    monkeypatch.setattr(packing, "WAITING_FILES", 2)
    monkeypatch.setattr(archive, "MAX_HEADER_BYTES", 4096)
    files = {name: (root / OBJECTS[0] / name.format(0)).read_bytes() for name in ("image_{}.jpg", "latent_{}.npy")}
    peaks = []
    for views in (2, 8, 40):
        members = [(f"c/{n}/{name.format(v)}", files[name]) for n in range(10) for v in range(views) for name in files]
        source = write_archive(tmp_path / f"{views}.tar", members)
        tracemalloc.start()
        pack(source, out=tmp_path / str(views), size=32)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 200_000  # the further images take 1 MB, and their headers 300 KB


def test_a_pack_of_version_1_still_opens():
    views = opened(FIXTURE, "val")
    assert (views.names, views.classes, views.labels.tolist()) == ([OBJECTS[3]], ["02691156", "04379243"], [1])
    read = views.read(0)
    np.testing.assert_allclose(read.latents, [latent(1, 0), latent(1, 1)], rtol=1e-6)
    assert np.abs(read.images[1].astype(int) - np.asarray(picture(1, 1))).mean() < 10


def flipped(content):
    return bytes([content[0] ^ 1]) + content[1:]


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("pack.json", lambda text: json.dumps(json.loads(text) | {"format_version": 2}).encode(), "2, newer than 1"),
        ("pack.json", lambda text: text[:50], "pack.json is damaged"),
        ("pack.json", lambda text: b"[]", "pack.json is damaged"),
        ("images.bin", lambda content: content[:-1], "images.bin is missing, or is not of"),
        ("views.bin", lambda content: content[:-1], "views.bin is missing, or is not of"),
        ("images.bin", flipped, "View 0 of 02691156/a .* checksum"),
        ("views.bin", lambda content: content[:20] + flipped(content[20:]), "View 0 of 02691156/a .* checksum"),
    ],
)
def test_a_newer_or_damaged_pack_is_refused(out, file, damage, message):
    shutil.copytree(FIXTURE, out)
    (out / file).write_bytes(damage((out / file).read_bytes()))
    with pytest.raises(CapsIEError, match=message):
        opened(out).read(0)


def test_what_cannot_be_packed_is_refused_before_anything_is_written(root, out, tmp_path):
    for source, size, message in ((FIXTURE, None, "a pack already"), (tmp_path, None, "render"), (root, 0, "--size")):
        with pytest.raises(CapsIEError, match=message):
            pack(source, out=out, size=size)
    assert not out.exists()


def test_resize_without_a_size_is_named(root, out, caplog):
    pack(root, out=out, resize="stretch")
    assert "--resize has no effect" in caplog.text
