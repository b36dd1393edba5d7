"""Orienting queries by a gallery's entries: which object, which references, and their fused answer."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from capsie_hub.gallery.columns import from_columns
from capsie_hub.gallery.vector_blocks import SCORES_AT_ONCE, Block, all_products, take_rows
from capsie_hub.matching.references import fuse_orientations
from capsie_hub.matching.relative import match_batches
from capsie_hub.model import CapsIE
from capsie_hub.rotations import angle_between, turn
from capsie_hub.viewpoints.angles import about_axis

SHORTLIST = 6
ROLLS = 12  # a turn about the camera's axis hides nothing, so the shortlist tries the query at each
BEST_SPREAD = 5  # degrees that the best fitting estimate counts as having, without a pair stage
PAIRS_AT_ONCE = 128


def orient_queries(
    model: CapsIE, blocks: list[Block], rotations: Tensor, objects: Tensor, queries: Block
) -> tuple[Tensor, Tensor, Tensor]:
    """Each query's rotation, uncertainty and nearest reference. `objects` numbers the object of each entry."""
    indices, is_own = _shortlist(model, blocks, objects, queries)
    estimates, bounds = estimates_from(model, blocks, rotations, queries, indices, are_near=True)
    bounds = bounds.where(is_own, torch.inf)
    # Without a pair stage every bound is wide, and only their differences tell the estimates apart.
    has_pair_stage = "cells" in queries and "cells" in blocks[0]
    floor = torch.zeros(len(bounds)) if has_pair_stage else bounds.amin(1) - BEST_SPREAD
    fused, spread = fuse_orientations(estimates, bounds - floor.unsqueeze(1))
    # Where objects have no names, a reference that disagrees may show another.
    distances = angle_between(rotations[indices], fused.unsqueeze(1)) + angle_between(estimates, fused.unsqueeze(1))
    nearest = (distances + bounds).argmin(1, keepdim=True)
    return fused, (floor + spread).clamp_max(180), indices.gather(1, nearest)[:, 0]


def estimates_from(
    model: CapsIE, blocks: list[Block], rotations: Tensor, queries: Block, indices: Tensor, *, are_near: bool = False
) -> tuple[Tensor, Tensor]:
    """Each query's (N, k, 4) rotation and (N, k) uncertainty, as judged from each of its (N, k) entries alone."""
    k = indices.shape[1]
    parts = []
    for rows in torch.arange(len(indices)).split(max(1, PAIRS_AT_ONCE // k)):
        asked = {name: values[rows].repeat_interleave(k, dim=0) for name, values in queries.items()}
        stored = {name: take_rows(blocks, name, indices[rows].flatten()) for name in blocks[0]}
        first, second = (iter(from_columns(model, columns).split(PAIRS_AT_ONCE)) for columns in (stored, asked))
        found = match_batches(model, first, second, are_near=are_near)
        parts.append((found.rotations.view(-1, k, 4), found.uncertainty.view(-1, k)))
    turns, uncertainty = map(torch.cat, zip(*parts, strict=True))
    return turn(rotations[indices], turns, model.config.frame), uncertainty


def _shortlist(model: CapsIE, blocks: list[Block], objects: Tensor, queries: Block) -> tuple[Tensor, Tensor]:
    """(N, k) entries, and whether each shows the query's object, which may have fewer than k."""
    count = ROLLS if model.config.frame == "camera" else 1
    rolls = about_axis(torch.tensor([0.0, 0, 1]), torch.arange(count) * 360 / count)
    poses = from_columns(model, {name: queries[name] for name in ("embedding", "poses", "pose_length")}).poses
    parts = []
    for rows in torch.arange(len(poses)).split(max(1, SCORES_AT_ONCE // (count * len(objects)))):
        rolled = model.predict(poses[rows].repeat_interleave(count, dim=0), rolls.repeat(len(rows), 1))
        by_pose = all_products(blocks, "poses", normalize(rolled.flatten(1))).unflatten(0, (-1, count)).amax(1)
        by_look = all_products(blocks, "embedding", queries["embedding"][rows])
        is_own = objects == objects[by_look.argmax(1)].unsqueeze(1)
        parts.append(by_pose.where(is_own, -torch.inf).topk(min(SHORTLIST, len(objects))))
    scores, indices = map(torch.cat, zip(*parts, strict=True))
    return indices, scores.isfinite()
