"""Names of objects: which ones are variants of one model, and which are safe as folders."""

import re

VARIANT_WORDS = frozenset(
    """black blue brown beige green gray grey orange pink purple red white whites yellow clear dark
    open opened closed folded broken empty full decorated textured big large medium small little high low tall
    short long wide left right copy final v lod""".split()  # noqa: SIM905
)


def words(name: str) -> list[str]:
    """`bigChair_02` gives big, chair, 02."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def variant_group(name: str) -> str:
    """The name without what tells variants apart. Three digits or more are a serial number, and so are kept."""
    kept = [word for word in words(name) if word not in VARIANT_WORDS and len(word) > (2 if word.isdigit() else 1)]
    return "".join(kept) or name


def folder_name(text: str) -> str:
    return re.sub(r"[^\w-]+", "_", text).strip("_")[:80] or "_"
