"""Finding the rotations under which a predictor best turns one view's poses into another's.

The search scores a grid of rotations, and then climbs from the grid's best peaks. No shape and no branch depends on
the poses, so it never waits for a GPU, and ONNX can trace it.
"""

import copy
import functools
import math
from collections.abc import Callable
from itertools import chain, combinations_with_replacement
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from capsie_hub.errors import CapsIEError
from capsie_hub.layers import predictors
from capsie_hub.layers.precision import exact_dtype, no_autocast
from capsie_hub.layers.predictors import WignerPredictor
from capsie_hub.rotations import canonical, multiply

MAX_MODES = 64
MODE_SEPARATION = 20  # degrees; nearer peaks are one mode

_GRID_STEPS = 9  # 4 * 9^3 rotations, 20 degrees apart
_GRID_NEIGHBOURS = 14
_ROUNDS = 8
_ROUNDS_FOR_LESSER_PEAKS = 12  # these are flatter, and a start may lie far down a ridge
_PROBE = 0.04  # radians, as are the next
_TRUST_RADII = (0.5, 0.15, 0.01)
_ROUNDING = 3e-6  # of a score. Among steps that tie within it, the least damped is the most exact
_PAIRS_AT_ONCE = 64
_PREDICTIONS_AT_ONCE = 4096

Predictor = Callable[[Tensor, Tensor], Tensor]
Scorer = Callable[[Tensor], Tensor]  # from (pairs, K, 4) rotations to (pairs, K) cosines


class RotationModes(NamedTuple):
    """Best first. Where a pair has fewer peaks than were asked for, the rest repeat the best with a score of -inf."""

    rotations: Tensor  # (N, modes, 4) xyzw, w >= 0
    scores: Tensor  # (N, modes): the cosine between the predicted and the observed poses


class _Tables(NamedTuple):
    grid: Tensor  # (G, 4)
    neighbours: Tensor  # (14, G): indices into the grid
    products: Tensor  # (4, 16): a quaternion to the matrix that applies a turn after it
    probes: Tensor  # (13, 4): small turns, the first of which is none
    derivatives: Tensor  # (13, 12): the probes' scores to the gradient and the Hessian
    radii: Tensor  # (3, 1)
    wigner: Tensor  # (G, 256): the grid's matrices
    factors: Tensor  # (3, 4, 20): a quaternion to the three factors of each cubic monomial
    polynomial: Tensor  # (256, 400): a Wigner correlation to a quadratic form in those monomials


def search_rotations(predictor: Predictor, poses_a: Tensor, poses_b: Tensor, *, modes: int = 1) -> RotationModes:
    """For each pair, the peaks over q of the cosine between `predictor(poses_a, q)` and `poses_b`."""
    check_search(poses_a, poses_b, modes)
    batches = zip(poses_a.split(_PAIRS_AT_ONCE), poses_b.split(_PAIRS_AT_ONCE), strict=True)
    found = [find_modes(predictor, a, b, modes) for a, b in batches]
    return RotationModes(*map(torch.cat, zip(*found, strict=True)))


def check_search(poses_a: Tensor, poses_b: Tensor, modes: int) -> None:
    """Poses on a GPU are not checked for NaN, since that would wait for the device. Their results are NaN."""
    if not isinstance(modes, Integral) or not 1 <= modes <= MAX_MODES:
        raise CapsIEError(f"modes is {modes!r}; choose a whole number from 1 to {MAX_MODES}.")
    if poses_a.shape != poses_b.shape:
        raise CapsIEError(f"The poses have shapes {tuple(poses_a.shape)} and {tuple(poses_b.shape)}. Pass pairs.")
    if any(poses.is_cpu and not poses.isfinite().all() for poses in (poses_a, poses_b)):
        raise CapsIEError("The poses hold NaN or infinity. Pass what poses() returned.")


@torch.no_grad()
def find_modes(predictor: Predictor, poses_a: Tensor, poses_b: Tensor, modes: int) -> RotationModes:
    """`search_rotations` for one batch, without its checks."""
    if not len(poses_a):
        return RotationModes(poses_a.new_zeros(0, modes, 4).float(), poses_a.new_zeros(0, modes).float())
    dtype = exact_dtype(poses_a.device)
    predictor = _in_dtype(predictor, dtype)
    a, b = poses_a.to(dtype), poses_b.to(dtype)
    with no_autocast(a.device):
        peaks = predictor.solve(a, b) if isinstance(predictor, predictors.Predictor) else None
        rotations, scores = distinct_modes(*(peaks or _find_peaks(predictor, a, b, modes)), modes)
    return RotationModes(rotations.float(), scores.float())


def even_rotations(steps: int) -> Tensor:
    """4 * steps^3 rotations, 180 / steps degrees apart for odd steps: a hypercube's positive faces, normalised."""
    ticks = torch.tan((torch.arange(steps).float() - steps // 2) * math.pi / 2 / steps)
    face = pad(torch.cartesian_prod(ticks, ticks, ticks), (0, 1), value=1)
    return canonical(normalize(torch.cat([face.roll(shift, 1) for shift in range(4)])))


def _in_dtype(predictor: Predictor, dtype: torch.dtype) -> Predictor:
    if isinstance(predictor, nn.Module):
        tensors = chain(predictor.parameters(), predictor.buffers())
        if any(tensor.is_floating_point() and tensor.dtype != dtype for tensor in tensors):
            return copy.deepcopy(predictor).to(dtype)
    return predictor


@functools.cache
def _tables() -> _Tables:
    grid = even_rotations(_GRID_STEPS)
    neighbours = (grid.double() @ grid.double().T).abs_().float().topk(_GRID_NEIGHBOURS + 1).indices[:, 1:].T
    units = torch.eye(4).double()
    products = multiply(units, units.unsqueeze(1)).flatten(1)

    axes = units[:3, :3]
    directions = torch.cat([axes, axes + axes.roll(1, 1)])
    offsets = _PROBE * torch.cat([0 * axes[:1], directions, -directions])
    probes = normalize(pad(offsets / 2, (0, 1), value=1))
    taylor = pad(torch.cat([offsets, _outer(offsets) / 2], dim=1), (0, 1), value=1)
    derivatives = torch.linalg.pinv(taylor, rtol=1e-9)[:-1].T
    radii = torch.tensor(_TRUST_RADII).unsqueeze(1)

    # Wigner matrices up to degree 3 are polynomials of degree 6 in the quaternion, so this fit is exact.
    samples = normalize(grid.double())
    wigner = WignerPredictor().double().matrices(samples).flatten(1)
    factors = units[torch.tensor(list(combinations_with_replacement(range(4), 3)))].permute(1, 2, 0)
    polynomial = (torch.linalg.pinv(_outer(_cubics(samples[::13], factors)), rtol=1e-9) @ wigner[::13]).T
    tables = (products, probes, derivatives, radii, wigner, factors, polynomial)
    return _Tables(grid, neighbours.contiguous(), *(table.float() for table in tables))


@functools.cache
def _tables_on(device: torch.device) -> _Tables:
    """Kept there, since a copy of this size waits for the device."""
    return _Tables._make(table.to(device) for table in _tables())


def _outer(vectors: Tensor) -> Tensor:
    return (vectors.unsqueeze(2) * vectors.unsqueeze(1)).flatten(1)


def _cubics(quaternions: Tensor, factors: Tensor) -> Tensor:
    first, second, third = (quaternions @ factor for factor in factors.unbind())
    return first * second * third


def _wigner_scores(a: Tensor, b: Tensor, tables: _Tables) -> tuple[Tensor, Scorer]:
    """The (G, pairs) scores of the grid, and a function that scores any rotations."""
    correlation = WignerPredictor.correlation(a, b)
    form = (correlation @ tables.polynomial).unflatten(1, (20, 20))

    def score(rotations: Tensor) -> Tensor:
        cubics = _cubics(rotations, tables.factors)
        return (cubics @ form * cubics).sum(2)

    return tables.wigner @ correlation.T, score


def _predicted_scores(predictor: Predictor, a: Tensor, b: Tensor, grid: Tensor) -> tuple[Tensor, Scorer]:
    """The same for any predictor, by running it on each rotation."""
    targets = normalize(b.flatten(1))

    def score(rotations: Tensor) -> Tensor:
        turns = canonical(rotations).flatten(0, 1)
        pairs = torch.arange(len(turns), device=a.device) // rotations.shape[1]
        scores = [
            (normalize(predictor(a[rows], part).flatten(1)) * targets[rows]).sum(1)
            for rows, part in zip(pairs.split(_PREDICTIONS_AT_ONCE), turns.split(_PREDICTIONS_AT_ONCE), strict=True)
        ]
        return torch.cat(scores).view(len(a), -1)

    return score(grid.expand(len(a), -1, -1)).T.contiguous(), score


def _find_peaks(predictor: Predictor, a: Tensor, b: Tensor, modes: int) -> tuple[Tensor, Tensor]:
    """(N, K, 4) rotations, more than `modes`, and their scores. Those beyond the grid's local maxima score -inf."""
    on_device = _tables() if a.is_cpu else _tables_on(a.device)
    tables = _Tables._make(table.to(a.dtype) if table.is_floating_point() else table for table in on_device)
    if isinstance(predictor, WignerPredictor):
        on_grid, score = _wigner_scores(a, b, tables)
    else:
        on_grid, score = _predicted_scores(predictor, a, b, tables.grid)
    surroundings = functools.reduce(torch.maximum, (on_grid.index_select(0, rows) for rows in tables.neighbours))
    heights, starts = on_grid.masked_fill(on_grid < surroundings, -math.inf).T.contiguous().topk(2 * modes + 10)
    rotations = tables.grid[starts]
    for _ in range(_ROUNDS if modes == 1 else _ROUNDS_FOR_LESSER_PEAKS):
        rotations = _climb(score, rotations, tables)
    return rotations, score(rotations).masked_fill(heights == -math.inf, -math.inf)


def _climb(score: Scorer, rotations: Tensor, tables: _Tables) -> Tensor:
    """One round of Newton's method on (N, K, 4) rotations: the best of one step for each trust radius."""
    after = (rotations @ tables.products).unflatten(2, (4, 4))  # `turn @ after` is the rotation, and then the turn
    values = score((tables.probes @ after).flatten(1, 2)).view(*rotations.shape[:2], 1, -1)
    gradient, hessian = ((values - values[..., :1]) @ tables.derivatives).split([3, 9], dim=3)
    steps = _damped_steps(gradient, hessian.unflatten(3, (3, 3)), tables.radii)
    trials = normalize(pad(steps / 2, (0, 1), value=1), dim=3) @ after
    scores = score(trials.flatten(1, 2)).view(trials.shape[:3])
    best = (scores + _ROUNDING * tables.radii.T).argmax(2)
    return normalize(trials.gather(2, best[..., None, None].expand(-1, -1, 1, 4)).squeeze(2), dim=2)


def _damped_steps(gradient: Tensor, hessian: Tensor, radii: Tensor) -> Tensor:
    """Uphill steps that stay within the radii, also where the score is flat, as along a symmetric object's axis.

    Both the eigenvalue and the solution are in closed form, since ONNX and MPS in torch 2.6 have no linear algebra.
    """
    identity = torch.eye(3, dtype=hessian.dtype, device=hessian.device)
    mean = (hessian * identity).sum((-2, -1), keepdim=True) / 3
    centred = hessian - mean * identity
    spread = (centred.square().sum((-2, -1), keepdim=True) / 6 + 1e-12).sqrt()
    angle = (_adjugate_and_determinant(centred / spread)[1] / 2).clamp(-1, 1).acos() / 3
    largest_eigenvalue = mean + 2 * spread * angle.cos()
    least_curvature = (gradient.norm(dim=-1, keepdim=True) / radii).unsqueeze(-1) + 1e-3
    damping = (largest_eigenvalue + least_curvature).clamp_min(0)
    adjugate, determinant = _adjugate_and_determinant(damping * identity - hessian)
    return (adjugate / determinant * gradient.unsqueeze(-2)).sum(-1)


def _adjugate_and_determinant(symmetric: Tensor) -> tuple[Tensor, Tensor]:
    adjugate = torch.linalg.cross(symmetric.roll(-1, -2), symmetric.roll(1, -2))
    return adjugate, (symmetric * adjugate).sum((-2, -1), keepdim=True) / 3


def distinct_modes(rotations: Tensor, scores: Tensor, modes: int) -> tuple[Tensor, Tensor]:
    """The best peaks, each at least MODE_SEPARATION from those before it."""
    chosen, heights = [], []
    for _ in range(modes):
        height, best = scores.max(1, keepdim=True)
        chosen.append(rotations.gather(1, best.unsqueeze(2).expand(-1, 1, 4)))
        heights.append(height)
        is_near = (rotations * chosen[-1]).sum(2).abs() > math.cos(math.radians(MODE_SEPARATION) / 2)
        scores = scores.masked_fill(is_near, -math.inf)
    scores = torch.cat(heights, dim=1)
    return canonical(torch.cat(chosen, dim=1).where(scores.unsqueeze(2) > -math.inf, chosen[0])), scores
