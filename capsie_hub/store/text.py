"""From the bytes of a user's file to its text."""

import math

from charset_normalizer import from_bytes

# Of two that fit, the earlier is meant. The library's own ranking is made for prose, and fails on tables of numbers.
ENCODINGS = ("utf_32", "utf_16", "utf_8", "cp1252", "latin_1", "utf_16_le", "utf_16_be")


def decode_text(content: bytes, *, declared: str | None = None) -> str:
    """The text, with "\\n" for every line end, and without byte order marks or padding at its end.

    `declared` is the encoding that the file names for itself, in Python's spelling. It is preferred where it fits.
    """
    encodings = [*filter(None, [declared]), *ENCODINGS]
    matches = from_bytes(content, cp_isolation=encodings, threshold=math.inf, preemptive_behaviour=False)
    ordered = sorted(matches, key=lambda match: min(map(encodings.index, match.could_be_from_charset)))
    # Read at the wrong width or byte order, a text loses its white space or is full of NULs.
    readings = (str(match).rstrip("\0\x1a") for match in ordered)
    text = min(readings, key=lambda text: (not any(space in text for space in " \r\n"), text.count("\0")), default="")
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
