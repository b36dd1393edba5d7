"""Fingerprints, which key caches and decide whether a run may resume."""

import hashlib
import json


def fingerprint_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
