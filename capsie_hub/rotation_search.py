"""Finding the rotations under which a predictor best turns one view's poses into another's."""

import copy
import functools
import math
from collections.abc import Callable
from itertools import chain
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from capsie_hub.errors import CapsIEError
from capsie_hub.layers import predictors
from capsie_hub.layers.predictors import WignerPredictor
from capsie_hub.rotations import angle_between, canonical, multiply

MAX_MODES = 64
MODE_SEPARATION = 20  # degrees; nearer peaks are one mode

_GRID_STEPS = 9  # 4 * 9^3 rotations, 20 degrees apart
_GRID_NEIGHBOURS = 14
_GRID_SHORTFALL = 0.25  # how far below a peak its nearest grid point may score
_PROBE = 0.02  # radians, as are the next two
_FIRST_RADIUS = 0.3
_TOLERANCE = 1e-3
_MAX_STEPS = 20
_PAIRS_AT_ONCE = 512
_PREDICTIONS_AT_ONCE = 4096

Predictor = Callable[[Tensor, Tensor], Tensor]


class RotationModes(NamedTuple):
    """Best first. Where a pair has fewer peaks than were asked for, the rest repeat the best with a score of -inf."""

    rotations: Tensor  # (N, modes, 4) xyzw, w >= 0
    scores: Tensor  # (N, modes): the cosine between the predicted and the observed poses


@torch.no_grad()
def search_rotations(predictor: Predictor, poses_a: Tensor, poses_b: Tensor, *, modes: int = 1) -> RotationModes:
    """For each pair, the peaks over q of the cosine between `predictor(poses_a, q)` and `poses_b`."""
    if not isinstance(modes, Integral) or not 1 <= modes <= MAX_MODES:
        raise CapsIEError(f"modes is {modes!r}; choose a whole number from 1 to {MAX_MODES}.")
    if poses_a.shape != poses_b.shape:
        raise CapsIEError(f"The poses have shapes {tuple(poses_a.shape)} and {tuple(poses_b.shape)}. Pass pairs.")
    if not (poses_a.isfinite().all() and poses_b.isfinite().all()):
        raise CapsIEError("The poses hold NaN or infinity. Pass what poses() returned.")
    predictor = _in_float32(predictor)
    device = poses_a.device
    found = RotationModes(*(torch.empty(len(poses_a), modes, *rest, device=device).float() for rest in ([4], [])))
    with torch.autocast(device.type, enabled=False):
        for start in range(0, len(poses_a), _PAIRS_AT_ONCE):
            rows = slice(start, start + _PAIRS_AT_ONCE)
            a, b = poses_a[rows].float(), poses_b[rows].float()
            if isinstance(predictor, predictors.Predictor) and (solved := predictor.solve(a, b)):
                peaks = RotationModes(*solved)
            else:
                scorer = _WignerScorer if isinstance(predictor, WignerPredictor) else _Scorer
                peaks = _find_peaks(scorer(predictor, a, b), modes)  # type: ignore[arg-type]
            found.rotations[rows], found.scores[rows] = _distinct(peaks, modes)
    return found


def _in_float32(predictor: Predictor) -> Predictor:
    if isinstance(predictor, nn.Module):
        tensors = chain(predictor.parameters(), predictor.buffers())
        if any(tensor.is_floating_point() and tensor.dtype != torch.float32 for tensor in tensors):
            return copy.deepcopy(predictor).float()
    return predictor


class _Scorer:
    """Scores rotations for any predictor, by running it on each."""

    def __init__(self, predictor: Predictor, a: Tensor, b: Tensor) -> None:
        self.predictor = predictor
        self.a = a
        self.b = normalize(b.flatten(1))
        self.device = a.device

    def everywhere(self, grid: Tensor) -> Tensor:
        """(grid, pairs)"""
        pairs = torch.arange(len(self.a), device=self.device)
        return self._score(pairs, grid.expand(len(pairs), -1, -1)).T.contiguous()

    def around(self, pairs: Tensor, centres: Tensor, nudges: Tensor) -> Tensor:
        """(centres, nudges): each centre, for its pair, followed by each nudge."""
        return self._score(pairs, multiply(nudges, centres[:, None]))

    def _score(self, pairs: Tensor, rotations: Tensor) -> Tensor:
        rows = pairs.repeat_interleave(rotations.shape[1]).split(_PREDICTIONS_AT_ONCE)
        scores = [
            (normalize(self.predictor(self.a[row], canonical(turns)).flatten(1)) * self.b[row]).sum(1)
            for row, turns in zip(rows, rotations.flatten(0, 1).split(_PREDICTIONS_AT_ONCE), strict=True)
        ]
        return torch.cat(scores).view(rotations.shape[:2])


class _WignerScorer:
    """The same scores as matrix products: D is orthogonal, so the cosine is <D(q), b^T a>; and D(n q) = D(n) D(q)."""

    def __init__(self, predictor: WignerPredictor, a: Tensor, b: Tensor) -> None:
        a, b = (normalize(poses.flatten(1)).view(len(poses), -1, 16) for poses in (a, b))
        self.matrices = predictor.matrices
        self.correlation = b.mT @ a
        self.device = a.device

    def everywhere(self, grid: Tensor) -> Tensor:
        return self.matrices(grid).flatten(1) @ self.correlation.flatten(1).T

    def around(self, pairs: Tensor, centres: Tensor, nudges: Tensor) -> Tensor:
        return (self.correlation[pairs] @ self.matrices(centres).mT).flatten(1) @ self.matrices(nudges).flatten(1).T


def even_rotations(steps: int) -> Tensor:
    """4 * steps^3 rotations, 180 / steps degrees apart for odd steps: a hypercube's positive faces, normalised."""
    ticks = torch.tan((torch.arange(steps).float() - steps // 2) * math.pi / 2 / steps)
    face = nn.functional.pad(torch.cartesian_prod(ticks, ticks, ticks), (0, 1), value=1)
    return canonical(normalize(torch.cat([face.roll(shift, 1) for shift in range(4)])))


@functools.cache
def _grid() -> tuple[Tensor, Tensor]:
    """The rotations that a search starts from, and each one's neighbours."""
    grid = even_rotations(_GRID_STEPS)
    return grid, (grid @ grid.T).abs_().topk(_GRID_NEIGHBOURS + 1).indices[:, 1:]


def _find_peaks(scorer: _Scorer | _WignerScorer, modes: int) -> RotationModes:
    """Climb from the grid's best local maxima. Unused places score -inf."""
    grid, neighbours = (table.to(scorer.device) for table in _grid())
    on_grid = scorer.everywhere(grid)
    surroundings = functools.reduce(torch.maximum, (on_grid[column] for column in neighbours.T))
    scores, starts = on_grid.masked_fill_(on_grid < surroundings, -math.inf).T.contiguous().topk(2 * modes + 10)
    if modes == 1:
        scores[scores < scores[:, :1] - _GRID_SHORTFALL] = -math.inf
    rotations = grid[starts]
    live = scores.isfinite()
    rotations[live], scores[live] = _climb(scorer, live.nonzero()[:, 0], rotations[live])
    return RotationModes(rotations, scores)


def _climb(scorer: _Scorer | _WignerScorer, pairs: Tensor, rotations: Tensor) -> tuple[Tensor, Tensor]:
    """Newton's method in a trust region, on a quadratic fitted to 13 scores around each rotation."""
    axes = torch.eye(3).to(rotations)
    offsets = torch.cat([axes, axes + axes.roll(1, 1)])
    nudges = _from_rotation_vector(_PROBE * torch.cat([0 * axes[:1], offsets, -offsets]))
    values = scorer.around(pairs, rotations, nudges)
    radius = rotations.new_full((len(pairs), 1), _FIRST_RADIUS)
    active = torch.arange(len(pairs), device=pairs.device)
    for _ in range(_MAX_STEPS):
        step = _newton_step(values[active], radius[active])
        length = step.norm(dim=1, keepdim=True)
        trial = normalize(multiply(_from_rotation_vector(step), rotations[active]))
        tried = scorer.around(pairs[active], trial, nudges)
        better = tried[:, 0] >= values[active, 0]
        rotations[active[better]] = trial[better]
        values[active[better]] = tried[better]
        radius[active[~better]] = length[~better] / 4
        active = active[length[:, 0] > _TOLERANCE]
        if not len(active):
            break
    return rotations, values[:, 0]


def _newton_step(values: Tensor, radius: Tensor) -> Tensor:
    centre, forward, backward = values.split([1, 6, 6], dim=1)
    slope = (forward - backward)[:, :3] / (2 * _PROBE)
    xx, yy, zz, along_xy, along_yz, along_zx = ((forward + backward - 2 * centre) / _PROBE**2).unbind(1)
    xy, yz, zx = (along_xy - xx - yy) / 2, (along_yz - yy - zz) / 2, (along_zx - zz - xx) / 2
    hessian = torch.stack([xx, xy, zx, xy, yy, yz, zx, yz, zz], dim=1).view(-1, 3, 3)
    curvature, basis = (part.to(values) for part in torch.linalg.eigh(hessian.cpu()))
    slope = (slope[:, None] @ basis)[:, 0]
    # Where the score is flat or curves upwards, as along a symmetric object's axis, go uphill by the radius.
    step = slope / torch.maximum(-curvature, slope.abs() / radius).clamp_min(1e-3)
    return (basis @ step[..., None])[..., 0]


def _from_rotation_vector(vectors: Tensor) -> Tensor:
    half_angle = vectors.norm(dim=-1, keepdim=True) / 2
    return torch.cat([vectors / 2 * torch.sinc(half_angle / math.pi), half_angle.cos()], dim=-1)


def _distinct(peaks: RotationModes, modes: int) -> RotationModes:
    rows = torch.arange(len(peaks.scores), device=peaks.scores.device)
    remaining = peaks.scores
    rotations: list[Tensor] = []
    scores = []
    for _ in range(modes):
        score, best = remaining.max(1)
        rotation = canonical(peaks.rotations[rows, best])
        rotations.append(torch.where(score[:, None].isfinite(), rotation, rotations[0]) if rotations else rotation)
        scores.append(score)
        remaining = remaining.masked_fill(
            angle_between(peaks.rotations, rotation[:, None]) < MODE_SEPARATION, -math.inf
        )
    return RotationModes(torch.stack(rotations, 1), torch.stack(scores, 1))
