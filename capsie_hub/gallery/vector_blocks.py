"""Tables of vectors kept in blocks, so that growing, saving and searching one never needs a second copy."""

from collections import deque
from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor

BLOCK_ROWS = 4096  # part of the stored format
QUERIES_AT_ONCE = 1024
SCORES_AT_ONCE = QUERIES_AT_ONCE * BLOCK_ROWS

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
        count = rows = 0
        for batch in batches:
            count += 1
            rows += _length(batch)
            if rows >= BLOCK_ROWS:
                break
        joined = join_rows(list(islice(batches, count)))
        tail = blocks[-1:]
        append_rows(tail, joined)  # on a copy, so that running out of memory here loses nothing
        blocks[-1:] = tail
        for _ in range(count):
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


def largest_products(blocks: Sequence[Block], column: str, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k largest dot products of each query with the rows, best first, and those rows' indices."""
    all_scores, all_indices = [], []
    for some in queries.split(QUERIES_AT_ONCE):
        scores = some[:, :0]
        indices = torch.empty(len(some), 0, dtype=torch.long)
        for number, block in enumerate(blocks):
            best = (some @ block[column].T).topk(min(k, _length(block)), sorted=False)
            scores = torch.cat([scores, best.values], dim=1)
            scores, kept = scores.topk(min(k, scores.shape[1]))
            indices = torch.cat([indices, best.indices + number * BLOCK_ROWS], dim=1).gather(1, kept)
        all_scores.append(scores)
        all_indices.append(indices)
    return torch.cat(all_scores), torch.cat(all_indices)


def best_of_groups(
    blocks: Sequence[Block], column: str, queries: Tensor, k: int, groups: Tensor
) -> tuple[Tensor, Tensor]:
    """As `largest_products`, but with only the best row of each group. `groups` numbers each row's, from 0."""
    count = int(groups.max()) + 1
    all_scores, all_indices = [], []
    for some in queries.split(max(1, SCORES_AT_ONCE // max(count, BLOCK_ROWS))):
        best = some.new_full((len(some), count), -torch.inf)
        indices = torch.zeros(len(some), count, dtype=torch.long)
        for number, (block, members) in enumerate(zip(blocks, groups.split(BLOCK_ROWS), strict=True)):
            scores = some @ block[column].T
            places = members.expand_as(scores)
            best.scatter_reduce_(1, places, scores, "amax")
            rows = torch.arange(len(members)) + number * BLOCK_ROWS
            indices.scatter_reduce_(1, places, torch.where(scores == best.gather(1, places), rows, 0), "amax")
        scores, kept = best.topk(min(k, count))
        all_scores.append(scores)
        all_indices.append(indices.gather(1, kept))
    return torch.cat(all_scores), torch.cat(all_indices)


def _length(block: Block) -> int:
    return len(next(iter(block.values())))
