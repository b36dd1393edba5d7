"""Fingerprints, which key caches and decide whether a run may resume."""

import hashlib
import json
from collections.abc import Collection
from dataclasses import asdict, fields
from typing import Any


def fingerprint_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def identifying_fields(settings: Any, always: Collection[str] = ()) -> dict[str, Any]:
    """A dataclass's fields without those at their default, so that adding a field changes no fingerprint.

    `always` names the fields that stored fingerprints hold even at their default. It never grows.
    """
    defaults = {field.name: field.default for field in fields(settings)}
    return {name: value for name, value in asdict(settings).items() if name in always or value != defaults[name]}
