"""Choosing the examples that a probe is scored on."""

from collections.abc import Hashable, Iterable, Sequence

import torch
from torch import Tensor

from capsie_hub.errors import CapsIEError
from capsie_hub.probe.labels import as_list, distinct_classes


def held_examples(columns: Sequence[Tensor], examples: int, share: float, groups: list[Hashable] | None) -> Tensor:
    """A mask of about that share of each class, which takes whole groups and leaves every class some to learn from.

    `columns` holds the class numbers of each target that has classes. Without groups, each example is its own.
    """
    members: dict[Hashable, list[int]] = {}
    for index, name in enumerate(range(examples) if groups is None else groups):
        members.setdefault(name, []).append(index)
    columns = columns or [torch.zeros(examples, dtype=torch.int64)]
    starts = torch.tensor([0, *(int(column.max()) + 1 for column in columns)]).cumsum(0)
    classes = torch.stack(list(columns), dim=1) + starts[:-1]  # (N, columns), with no number in two columns
    totals = classes.flatten().bincount()
    wanted = share * totals
    counts = torch.zeros_like(totals)
    held = torch.zeros(len(classes), dtype=torch.bool)

    listed = [torch.tensor(indices) for indices in members.values()]
    shuffled = [listed[index] for index in torch.randperm(len(listed))]
    # First the groups that bring the counts nearer the share; then the smallest for any class that still has none.
    for is_first_pass, candidates in ((True, shuffled), (False, sorted(shuffled, key=len))):
        for group in candidates:
            after = counts + classes[group].flatten().bincount(minlength=len(totals))
            is_nearer = (after - wanted).square().sum() < (counts - wanted).square().sum()
            helps = is_nearer if is_first_pass else (counts[classes[group]] == 0).any()
            if share and helps and not held[group[0]] and (after < totals).all():
                held[group] = True
                counts = after
    if groups is not None and share and not held.any():
        raise CapsIEError(
            "No group can be held out, since each is needed to learn from. A group is one object or one session, "
            "and a class needs two or more. Give finer groups, or set validation to 0."
        )
    return held


def read_groups(groups: Iterable[Hashable], examples: int) -> list[Hashable]:
    try:
        distinct_classes(names := as_list(groups))
    except CapsIEError:
        raise CapsIEError("groups must be a list with a name or a number for each image, and none missing.") from None
    if len(names) != examples:
        raise CapsIEError(f"There are {examples} labels and {len(names)} groups. Give the group of each image.")
    return names
