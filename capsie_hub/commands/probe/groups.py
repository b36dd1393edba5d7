"""Which images show one object, so that validation can hold them out together."""

from collections.abc import Sequence
from pathlib import Path

from capsie_hub.commands.probe.examples import Examples
from capsie_hub.errors import CapsIEError
from capsie_hub.probe.columns import Labels

OBJECT_HEADINGS = ("object", "object_id", "object id", "instance", "group")
LEAST_FOLDERS = 4  # of a table's images. Fewer are more likely splits or batches than objects
NAMED_GROUPS = 8


def read_groups(source: Path, examples: Examples, column: str | None, by_folder: bool | None) -> list[str] | None:
    """Each file's group as the flags say, or else as an `object` column or the folders show, where they do."""
    if column and by_folder:
        raise CapsIEError("--group-column and --group-by-folder both name the groups. Leave one out.")
    files, labels, _, table = examples
    folders = [str(file.parent) for file in files]
    if by_folder is not None and not column:
        return folders if by_folder else None
    if table is None:  # CLASS/OBJECT. An image directly in its class's folder is a group of its own
        if column:
            raise CapsIEError(f"--group-column is for a table, and {source} is a folder. Use --group-by-folder.")
        objects = [str(source.joinpath(*file.relative_to(source).parts[:2])) for file in files]
        return objects if _can_hold_out(objects, labels) else None
    for heading in [column] if column else [heading for heading in OBJECT_HEADINGS if heading in table.headings]:
        # Taking two objects for one costs little, whereas one object under two spellings would overstate the score.
        objects = [group.casefold() for group in table.column(heading, "group")[1]]
        if column or _can_hold_out(objects, labels):
            return objects
    return folders if len(set(folders)) >= LEAST_FOLDERS and _can_hold_out(folders, labels) else None


def describe_held_out(groups: Sequence[object], images: int) -> str:
    if not groups:
        return (
            f"Held out {images} images at random. If several images show one object, the score is too high: "
            "give each object a subfolder, or name it in a column headed object."
        )
    more = f" and {len(groups) - NAMED_GROUPS} more" if len(groups) > NAMED_GROUPS else ""
    return f"Held out whole, with {images} images in all: {', '.join(map(str, groups[:NAMED_GROUPS]))}{more}."


def _can_hold_out(groups: list[str], labels: Labels) -> bool:
    """Whether some group has several images, and some group can go without taking all of a class with it."""
    groups_of: dict[tuple[int, str | None], set[str]] = {}
    for number, column in enumerate(labels.values() if isinstance(labels, dict) else [labels]):
        for label, group in zip(column, groups, strict=True):
            groups_of.setdefault((number, label if isinstance(label, str) else None), set()).add(group)
    needed = {group for members in groups_of.values() if len(members) == 1 for group in members}
    return len(needed) < len(set(groups)) < len(groups)
