"""Real processes and threads that save, load and add at the same time."""

import multiprocessing
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from capsie_hub import CapsIE, Encoding, Gallery
from capsie_hub.store import storage
from capsie_hub.store.files import write_text
from capsie_hub.store.storage import read_manifest, read_tensors, write_folder
from helpers.tiny import tiny_model
from helpers.tiny_runs import start

RACES = 40
SHAPES = {"values": (20_000,)}


def save(folder, number, *, overwrite):
    tensors = {"values": torch.full(SHAPES["values"], float(number))}
    write_folder(folder, "model", {"number": number}, tensors, overwrite=overwrite)


def load(folder):
    """The number of the save that the folder holds, whole."""
    manifest = read_manifest(folder, "model")
    assert (read_tensors(manifest, SHAPES)["values"] == manifest.fields["number"]).all()
    return manifest.fields["number"]


def race(root, writer, barrier):
    def try_to_be_first(name, write):
        barrier.wait(60)
        try:
            write(root / name)
            (root / "winners" / f"{name} {writer}").touch()
        except FileExistsError:
            pass

    for number in range(RACES):
        try_to_be_first(f"folder{number}", lambda path: save(path, writer, overwrite=False))
        try_to_be_first(f"file{number}", lambda path: write_text(path, str(writer), overwrite=False))
        barrier.wait(60)
        save(root / "shared", 2 * number + writer, overwrite=True)


@pytest.mark.parametrize("kind", ["processes", "threads"])
@pytest.mark.slow
def test_races_lose_nothing_and_a_reader_sees_one_whole_save(kind, tmp_path):
    (tmp_path / "winners").mkdir()
    save(tmp_path / "shared", -1, overwrite=False)
    barrier = multiprocessing.get_context("forkserver").Barrier(2)
    if kind == "processes":
        writers = [start(race, tmp_path, writer, barrier) for writer in (0, 1)]
    else:
        writers = [threading.Thread(target=race, args=(tmp_path, writer, barrier)) for writer in (0, 1)]
        for thread in writers:
            thread.start()
    seen = []
    while any(writer.is_alive() for writer in writers):
        seen.append(load(tmp_path / "shared") // 2)
        writers[0].join(0.005)
    assert seen == sorted(seen) and len(set(seen)) > 1 and load(tmp_path / "shared") // 2 == RACES - 1
    winners = [path.name.split() for path in (tmp_path / "winners").iterdir()]
    assert len(winners) == len(dict(winners)) == 2 * RACES
    for name, writer in winners:
        assert int(writer) == (load(tmp_path / name) if "folder" in name else int((tmp_path / name).read_text()))
    assert not list(tmp_path.rglob(".*"))


def test_a_load_that_has_begun_outlives_the_next_save(tmp_path):
    save(tmp_path, 1, overwrite=False)
    manifest = read_manifest(tmp_path, "model")
    save(tmp_path, 2, overwrite=True)
    assert (read_tensors(manifest, SHAPES)["values"] == 1).all()


def test_a_save_between_reading_the_config_and_opening_the_weights(tmp_path, monkeypatch):
    def save_first(*args):
        monkeypatch.undo()
        save(tmp_path, 2, overwrite=True)
        return storage.TensorFile(*args)

    save(tmp_path, 1, overwrite=False)
    monkeypatch.setattr(storage, "TensorFile", save_first)
    assert load(tmp_path) == 2


def test_loading_writes_nothing_so_a_folder_may_be_read_only(tmp_path):
    model = tiny_model()
    os.utime(model.save_pretrained(tmp_path), (0, 0))
    assert_close(CapsIE.from_pretrained(tmp_path).state_dict(), model.state_dict())
    assert tmp_path.stat().st_mtime == 0


def die_while_saving(folder):
    storage.sha256 = lambda path: os.kill(os.getpid(), signal.SIGKILL)
    save(folder, 2, overwrite=True)


def test_the_next_save_clears_what_a_killed_one_left(tmp_path):
    save(tmp_path, 1, overwrite=False)
    start(die_while_saving, tmp_path).join()
    assert list(tmp_path.glob(".partial-*/*")) and load(tmp_path) == 1
    save(tmp_path, 3, overwrite=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors"]


def test_threads_add_to_search_and_save_one_gallery(tmp_path):
    model = tiny_model()
    torch.manual_seed(0)
    entries = Encoding(*(torch.randn(4 * RACES, *like.shape[1:]) for like in model.encode([])))
    rotations = torch.nn.functional.normalize(torch.rand(4 * RACES, 4))
    gallery = Gallery(model)

    def add(rows):
        for row in rows:
            gallery.add(Encoding(*(values[row, None] for values in entries)), keys=[row], rotations=rotations[row])
            if row % 40 == 0:
                gallery.save(tmp_path / str(row))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(add, (range(first, 4 * RACES, 4) for first in range(4))))
    assert sorted(gallery.keys) == list(range(4 * RACES))
    for whole in (pickle.loads(pickle.dumps(gallery)), Gallery.load(tmp_path / "40"), Gallery.load(tmp_path / "0")):
        assert_close(whole.rotations, rotations[whole.keys])
        stored = torch.cat([block["embedding"] for block in whole._snapshot()[0]])
        assert_close(stored, torch.nn.functional.normalize(entries.embedding[whole.keys]))
