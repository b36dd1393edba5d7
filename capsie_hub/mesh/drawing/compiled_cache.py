"""A place for numba's compiled code where neither the installed package nor the user's home can be written."""

import atexit
import shutil
import tempfile
from collections.abc import Callable

import numba

from capsie_hub.store.files import cache_folder


def ensure_cache_for(function: Callable[..., object]) -> None:
    """numba refuses to import a cached function that has no such place. `function` stands for those of its folder."""
    if not _has_cache(function):
        numba.config.CACHE_DIR = str(cache_folder() / "numba")  # type: ignore[attr-defined]
    if not _has_cache(function):
        temporary = tempfile.mkdtemp(prefix="capsie-numba-")
        atexit.register(shutil.rmtree, temporary, ignore_errors=True)
        numba.config.CACHE_DIR = temporary  # type: ignore[attr-defined]


def _has_cache(function: Callable[..., object]) -> bool:
    try:
        numba.njit(cache=True)(function)
    except RuntimeError:
        return False
    return True
