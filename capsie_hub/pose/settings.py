"""`SearchSettings`."""

from dataclasses import dataclass, fields
from numbers import Integral

from capsie_hub.errors import CapsIEError

LARGEST = 10_000  # of any setting


@dataclass(frozen=True, kw_only=True)
class SearchSettings:
    """What trades an estimate's speed against its accuracy. The counts are passes of the encoder, which set the time.

    Args:
        looks: How often the model looks at a box, each time with another roll. Without a box, it is three at most.
        candidates: The rotations that are verified in a given box.
        finalists: At most this many candidates are refined, if they score almost alike.
        rounds: Of refining the best finalist.
        verify_size: The pixels across a rendering that is verified.
        refine_size: The pixels across a rendering that is refined and scored.
        frame_tokens: Without a box: the tokens to which the frame is resized. An object should span two or more.
        windows: Without a box: the regions of the frame at which the model looks, besides two large ones.
        places: Of those, the most that are verified.
        place_candidates: The rotations that are verified at each such place.
    """

    looks: int = 6
    candidates: int = 12
    finalists: int = 2
    rounds: int = 2
    verify_size: int = 112
    refine_size: int = 224
    frame_tokens: int = 1728
    windows: int = 12
    places: int = 4
    place_candidates: int = 4

    @classmethod
    def fast(cls) -> "SearchSettings":
        """About half of the work for an estimate in a box. Confidences are often lower."""
        return cls(looks=3, candidates=4, finalists=1, rounds=1, refine_size=140)

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            least, most = (56, 896) if field.name.endswith("_size") else (1, LARGEST)
            if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
                raise CapsIEError(f"{field.name} is {value!r}. Give a whole number from {least} to {most:,}.")
            object.__setattr__(self, field.name, int(value))  # NumPy's integers cannot be saved as JSON
