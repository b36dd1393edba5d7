"""Fingerprints, which key caches and decide whether a run may resume."""

import hashlib
import json
import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path

from tqdm import tqdm

from capsie_hub.store.files import cache_folder, sha256

FILES_IN_A_GROUP = 4096  # stored fingerprints depend on it
SETTLED_SECONDS = 3  # the coarsest file times have steps of 2 s, within which a second change would not show


def fingerprint_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def digest_of_files(files: Iterable[str | Path]) -> str:
    """Of the files' contents and order. They are read again only after the file system has seen them change."""
    paths = iter(tqdm(map(str, files), desc="Checking the pictures", unit=" files", delay=5, leave=False))
    return fingerprint_of(*map(_group_digest, iter(lambda: list(islice(paths, FILES_IN_A_GROUP)), [])))


def _group_digest(paths: list[str]) -> str:
    stamps = [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in map(os.stat, paths)]
    record = cache_folder() / "file-digests" / fingerprint_of(paths, stamps)
    with suppress(OSError, ValueError):
        (known,) = record.iterdir()
        return known.name
    is_old_enough = max(changed for _, _, changed in stamps) < time.time_ns() - SETTLED_SECONDS * 10**9
    with ThreadPoolExecutor(8) as threads:
        digest = hashlib.sha256("".join(threads.map(sha256, map(Path, paths))).encode()).hexdigest()
    if is_old_enough:
        with suppress(OSError):  # without a writable cache, the files are read each time
            (record / digest).mkdir(parents=True, exist_ok=True)  # a name, unlike a file's content, appears whole
    return digest
