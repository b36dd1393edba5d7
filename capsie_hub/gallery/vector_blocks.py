"""Tables of vectors kept in blocks, so that growing, saving and searching one never needs a second copy."""

from collections import deque
from collections.abc import Sequence
from itertools import accumulate, islice, takewhile

import torch
from torch import Tensor

BLOCK_ROWS = 4096  # part of the stored format
SCORES_AT_ONCE = 1024 * BLOCK_ROWS

Block = dict[str, Tensor]  # named columns with equally many rows


def append_rows(blocks: list[Block], rows: Block) -> None:
    """Every block but the last stays full. No tensor is changed in place, so a copy of the list is a snapshot."""
    start = 0
    count = _length(rows)
    while start < count:
        partial = [blocks.pop()] if blocks and _length(blocks[-1]) < BLOCK_ROWS else []
        stop = start + BLOCK_ROWS - sum(map(_length, partial))
        blocks.append({name: torch.cat([*(old[name] for old in partial), rows[name][start:stop]]) for name in rows})
        start = stop


def merge_batches(blocks: list[Block], batches: deque[Block]) -> None:
    """Move the batches into the blocks, joining small ones first so that the last block is not copied for each."""
    while batches:
        too_few = takewhile(lambda rows: rows < BLOCK_ROWS, accumulate(map(_length, batches)))
        taken = list(islice(batches, len(list(too_few)) + 1))
        tail = blocks[-1:]
        append_rows(tail, join_rows(taken))  # on a copy, so that running out of memory here loses nothing
        blocks[-1:] = tail
        for _ in taken:
            batches.popleft()


def join_rows(blocks: Sequence[Block]) -> Block:
    return {name: torch.cat([block[name] for block in blocks]) for name in blocks[0]}


def take_rows(blocks: Sequence[Block], column: str, indices: Tensor) -> Tensor:
    taken = blocks[0][column].new_empty(len(indices), blocks[0][column].shape[1])
    homes = indices // BLOCK_ROWS
    for home in homes.unique().tolist():
        taken[homes == home] = blocks[home][column][indices[homes == home] % BLOCK_ROWS]
    return taken


def all_products(blocks: Sequence[Block], column: str, queries: Tensor) -> Tensor:
    return torch.cat([queries @ block[column].T for block in blocks], dim=1)


def largest_products(
    blocks: Sequence[Block], column: str, queries: Tensor, k: int, groups: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The k largest dot products of each query with the rows, best first, and those rows' indices.

    `groups` numbers each row's group from 0, and only the best row of each group then counts.
    """
    count = 0 if groups is None else int(groups.max()) + 1
    parts = []
    for some in queries.split(max(1, SCORES_AT_ONCE // max(count, BLOCK_ROWS))):
        best = some.new_full((len(some), count), -torch.inf)
        indices = torch.zeros(len(some), count, dtype=torch.long)
        for number, block in enumerate(blocks):
            scores = some @ block[column].T
            rows = (torch.arange(_length(block)) + number * BLOCK_ROWS).expand_as(scores)
            if groups is None:
                scores, rows = _top(scores, rows, k)
                best, indices = _top(torch.cat([best, scores], dim=1), torch.cat([indices, rows], dim=1), k)
            else:
                places = groups.narrow(0, number * BLOCK_ROWS, _length(block)).expand_as(scores)
                best.scatter_reduce_(1, places, scores, "amax")
                indices.scatter_reduce_(1, places, rows.where(scores == best.gather(1, places), 0), "amax")
        parts.append(_top(best, indices, k))
    scores, indices = map(torch.cat, zip(*parts, strict=True))
    return scores, indices


def _top(scores: Tensor, indices: Tensor, k: int) -> tuple[Tensor, Tensor]:
    best, kept = scores.topk(min(k, scores.shape[1]))
    return best, indices.gather(1, kept)


def _length(block: Block) -> int:
    return len(next(iter(block.values())))
