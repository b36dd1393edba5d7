"""What a task gives back."""

from typing import NamedTuple


class Score(NamedTuple):
    value: float
    chance: float  # what features that hold no information get


Scores = dict[str, Score]


class Unsupported(Exception):
    """The model or the data cannot support a task. The message is the reason."""
