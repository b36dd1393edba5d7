"""Tables of named things, which other packages extend through entry points."""

import logging
from collections.abc import Callable, Mapping
from functools import cached_property
from importlib.metadata import EntryPoint, entry_points
from typing import Any, TypeVar

from capsie_hub.errors import CapsIEError

Entry = TypeVar("Entry")

logger = logging.getLogger(__name__)


class UnknownName(CapsIEError, KeyError):
    """A KeyError, as any table raises, whose text is a plain message."""

    __str__ = Exception.__str__


class Registry(dict[str, Entry]):
    """The built-in entries, and those of the installed entry points in the group `capsie.KINDs`.

    A plug-in is imported when its entry is first read, so a broken one affects only those who use it. What is stored
    holds only names, and so never decides which code is imported.
    """

    def __init__(self, kind: str, is_entry: Callable[[Any], bool], built_in: Mapping[str, Entry]) -> None:
        super().__init__(built_in)
        self.kind = kind
        self.is_entry = is_entry
        self.built_in = frozenset(built_in)

    @cached_property
    def installed(self) -> dict[str, list[EntryPoint]]:
        found: dict[str, list[EntryPoint]] = {}
        for point in entry_points(group=f"capsie.{self.kind}s"):
            if point.name in self.built_in:  # or a saved model's name would change its meaning
                logger.warning("%s is not used: %r is a built-in %s. Rename it.", point.value, point.name, self.kind)
            else:
                found.setdefault(point.name, []).append(point)
        return found

    def names(self) -> list[str]:
        """Also those of the plug-ins that are not imported yet."""
        return list(dict.fromkeys([*self, *self.installed]))

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self.installed

    def __missing__(self, name: str) -> Entry:
        if name not in self.installed:
            raise UnknownName(f"There is no {self.kind} {name!r}. {self.choices()}")
        point, *others = self.installed[name]
        if others:
            raise CapsIEError(f"Both {point.value} and {others[0].value} are the {self.kind} {name!r}. Uninstall one.")
        try:
            entry = point.load()
        except Exception as error:  # it is somebody else's code
            reason = f"{type(error).__name__}: {error}"
            raise CapsIEError(
                f"The {self.kind} {name!r} could not be imported from {point.value} ({reason})"
            ) from error
        if not self.is_entry(entry):
            raise CapsIEError(f"The entry point {name!r} leads to {point.value}, which is no {self.kind}. Correct it.")
        self[name] = entry
        return entry

    def choices(self) -> str:
        return f"Choose from: {', '.join(self.names())}, or install the plug-in that has it."
