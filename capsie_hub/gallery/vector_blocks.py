"""Tables of vectors kept in blocks, so that growing, saving and searching one never needs a second copy."""

from collections.abc import Sequence

import torch
from torch import Tensor

BLOCK_ROWS = 4096  # part of the stored format
QUERIES_AT_ONCE = 1024

Block = dict[str, Tensor]  # named columns with equally many rows


def append_rows(blocks: list[Block], rows: Block) -> None:
    """Every block but the last stays full. No tensor is changed in place, so a copy of the list is a snapshot."""
    start, count = 0, _length(rows)
    while start < count:
        partial = [blocks.pop()] if blocks and _length(blocks[-1]) < BLOCK_ROWS else []
        stop = start + BLOCK_ROWS - sum(map(_length, partial))
        blocks.append({name: torch.cat([*(old[name] for old in partial), rows[name][start:stop]]) for name in rows})
        start = stop


def take_rows(blocks: Sequence[Block], column: str, indices: Tensor) -> Tensor:
    taken = blocks[0][column].new_empty(len(indices), blocks[0][column].shape[1])
    homes = indices // BLOCK_ROWS
    for home in homes.unique().tolist():
        taken[homes == home] = blocks[home][column][indices[homes == home] % BLOCK_ROWS]
    return taken


def largest_products(blocks: Sequence[Block], column: str, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k largest dot products of each query with the rows, best first, and those rows' indices."""
    all_scores, all_indices = [], []
    for some in queries.split(QUERIES_AT_ONCE):
        scores, indices = some[:, :0], torch.empty(len(some), 0, dtype=torch.long)
        for number, block in enumerate(blocks):
            best = (some @ block[column].T).topk(min(k, _length(block)), sorted=False)
            scores = torch.cat([scores, best.values], dim=1)
            scores, kept = scores.topk(min(k, scores.shape[1]))
            indices = torch.cat([indices, best.indices + number * BLOCK_ROWS], dim=1).gather(1, kept)
        all_scores.append(scores)
        all_indices.append(indices)
    return torch.cat(all_scores), torch.cat(all_indices)


def _length(block: Block) -> int:
    return len(next(iter(block.values())))
