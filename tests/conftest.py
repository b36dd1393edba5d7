import os
import tarfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CAPSIE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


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
