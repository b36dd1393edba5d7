"""Numbers from the lines of a text file, without a Python object for each."""

import re
from typing import NamedTuple

import numpy as np

from capsie_hub.errors import CapsIEError
from capsie_hub.store.text import decode_text


class Rows(NamedTuple):
    """Lines of numbers, of any lengths."""

    values: np.ndarray
    starts: np.ndarray  # of each line, in `values`
    lengths: np.ndarray

    def take(self, lines: slice) -> "Rows":
        return Rows(self.values, self.starts[lines], self.lengths[lines])

    def columns(self, first: int, count: int, default: float = np.nan) -> np.ndarray:
        """(lines, count), with `default` where a line is too short."""
        table = np.full((len(self.starts), count), default)
        for column in range(count):
            has_it = self.lengths > first + column
            table[has_it, column] = self.values[self.starts[has_it] + first + column]
        return table


def plain_text(content: bytes) -> bytes:
    """The text as UTF-8, with every line ending in a newline."""
    return f"{decode_text(content)}\n".encode()


def joined_lines(text: bytes) -> bytes:
    """A backslash continues a line of OBJ or MTL, unless that is a comment, which may end in a Windows folder."""
    return re.sub(rb"(?m)^[ \t]*#.*", b"", text).replace(b"\\\n", b" ") if b"\\\n" in text else text


def word_starts(text: bytes) -> np.ndarray:
    is_space = np.frombuffer(b" " + text, np.uint8) <= ord(" ")
    return np.flatnonzero(is_space[:-1] > is_space[1:])


def read_rows(text: bytes, dtype: type = np.float64) -> Rows:
    """Each line of `text` must end in a newline. Blank lines are left out."""
    ends = np.searchsorted(word_starts(text), np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n")))
    lengths = np.diff(ends, prepend=0)
    return Rows(read_numbers(text, dtype), (ends - lengths)[lengths > 0], lengths[lengths > 0])


def read_numbers(text: bytes, dtype: type = np.float64) -> np.ndarray:
    """Some exporters follow their machine's locale, and write decimal commas."""
    count = len(word_starts(text))
    try:
        values: np.ndarray = np.fromstring(text.replace(b",", b"."), dtype, sep=" ") if count else np.zeros(0, dtype)
    except (ValueError, DeprecationWarning):  # older NumPy warns, which a program may have made an error
        raise not_numbers() from None
    if len(values) != count:  # older NumPy stops at the first other word
        raise not_numbers()
    return values


def not_numbers() -> CapsIEError:
    return CapsIEError("it has other text where numbers belong. Export it again.")
