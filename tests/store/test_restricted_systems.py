"""File systems without locks, and installs that cannot be written."""

import errno
import fcntl
import os
import runpy

import numba
import pytest

from capsie_hub import CapsIE, CapsIEError
from capsie_hub.mesh.drawing.compiled_cache import ensure_cache_for
from capsie_train.render.output import locked
from capsie_train.run.folder import claim
from helpers.tiny import tiny_model


@pytest.fixture(params=[errno.ENOLCK, errno.ENOTSUP])
def no_locks(request, monkeypatch):
    def flock(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.warns(UserWarning, match="has no locks"):
        yield


def test_without_locks_a_model_is_saved_and_nothing_else_stays(no_locks, tmp_path):
    CapsIE.from_pretrained(tiny_model().save_pretrained(tmp_path))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize("hold", [claim, locked])
def test_without_locks_a_folder_still_has_one_writer(hold, no_locks, tmp_path):
    for _ in range(2):
        with hold(tmp_path), pytest.raises(CapsIEError, match="Another"), hold(tmp_path):
            pass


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
