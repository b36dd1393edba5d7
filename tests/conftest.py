import gc
import os
import tarfile
from pathlib import Path

import pytest

gc.set_threshold(50_000)  # at Python's own rate, collecting garbage takes a twentieth of the tests' time


def pytest_collection_finish():
    gc.freeze()  # so that no later collection walks through torch and the other imports


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CAPSIE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def draw_curves():
    """Runs draw no curves, which take longer than their training. This gives the real method."""
    from capsie_train.run.logs import RunLog

    real = RunLog.draw_curves
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RunLog, "draw_curves", lambda log: None)
        yield real


@pytest.fixture(autouse=True)
def no_wait_for_a_held_folder(monkeypatch):
    monkeypatch.setattr("capsie_hub.store.files.SILENT_WAIT_SECONDS", 0.2)


@pytest.fixture(scope="session")
def third_party(tmp_path_factory):
    """Unpacks an archive from the folder $CAPSIE_TEST_DATA, or skips the test."""
    unpacked = {}

    def unpack(name):
        if not os.environ.get("CAPSIE_TEST_DATA"):
            pytest.skip("CAPSIE_TEST_DATA is not set")
        if name not in unpacked:
            unpacked[name] = tmp_path_factory.mktemp("third-party")
            with tarfile.open(Path(os.environ["CAPSIE_TEST_DATA"]) / name) as archive:
                archive.extractall(unpacked[name], filter="data")
        return unpacked[name]

    return unpack
