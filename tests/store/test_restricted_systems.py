"""File systems without locks, and installs that cannot be written."""

import errno
import fcntl
import os
import runpy

import numba
import pytest

from capsie_hub import CapsIE, CapsIEError
from capsie_hub.mesh.drawing.compiled_cache import ensure_cache_for
from capsie_hub.store import files
from capsie_train.render import output
from capsie_train.run.folder import claim
from helpers.tiny import tiny_model


@pytest.fixture(params=[errno.ENOLCK, errno.ENOTSUP])
def no_locks(request, monkeypatch):
    def flock(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", flock)


def test_without_locks_a_model_is_saved_and_nothing_else_stays(no_locks, tmp_path):
    CapsIE.from_pretrained(tiny_model().save_pretrained(tmp_path))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize("hold", [claim, output.claim])
def test_without_locks_a_folder_still_has_one_writer(hold, no_locks, tmp_path):
    for _ in range(2):
        with hold(tmp_path), pytest.raises(CapsIEError, match="Another"), hold(tmp_path):
            pass


def test_a_run_that_was_killed_on_another_machine_is_taken_over(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LEASE_SECONDS", 0.2)
    monkeypatch.setattr(files, "SILENT_WAIT_SECONDS", 60)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr("socket.gethostname", lambda: "another-node")
        with claim(tmp_path):
            (lease,) = (tmp_path / ".capsie-run").iterdir()
            left = lease.read_bytes()
    lease.write_bytes(left)
    with claim(tmp_path):
        assert b"another-node" in left and lease.read_bytes() != left


class LibraryError(OSError):
    """Like PyAV's errors, it cannot be built from a message alone."""

    def __init__(self, code, message, filename):
        super().__init__(code, message, filename)


def test_a_full_disk_names_the_file_and_keeps_the_old_one(tmp_path):
    files.write_text(path := tmp_path / "clip.mp4", "old")
    with pytest.raises(OSError, match=r"clip.mp4 \(No space left"), files.atomic_path(path) as partial:
        raise LibraryError(errno.ENOSPC, "No space left on device", str(partial))
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_the_longest_name_is_written_and_a_longer_one_is_explained(tmp_path):
    files.write_text(longest := tmp_path / ("x" * 255), "text")
    assert longest.read_text() == "text"
    for folder in (tmp_path, tmp_path / "new"):
        with pytest.raises(OSError, match=r"Could not write .*x{256} \(File name too long"):
            files.write_text(folder / ("x" * 256), "text")


@pytest.mark.parametrize("has_cache", [True, False])
def test_code_is_compiled_without_a_writable_install_or_home(has_cache, tmp_path, monkeypatch):
    (tmp_path / "installed.py").write_text("def one():\n    return 1\n")
    (blocked := tmp_path / "__pycache__").touch()  # unlike permissions, a file in the way also stops root
    for variable in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(variable, str(blocked))
    monkeypatch.setenv("CAPSIE_CACHE", str(tmp_path / "cache" if has_cache else blocked))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    function = runpy.run_path(str(tmp_path / "installed.py"))["one"]
    with pytest.raises(RuntimeError, match="cannot cache function"):
        numba.njit(cache=True)(function)
    ensure_cache_for(function)
    assert numba.njit(cache=True)(function).stats.cache_path.startswith(str(tmp_path / "cache")) == has_cache
