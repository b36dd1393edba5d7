"""How far off a relative rotation is likely to be.

A pair of views gives a few cues, such as how well the best rotation fits and how many others fit nearly as well. A
small network, fitted on renders of objects that the zoo's models never trained on, turns them into an angle that the
error stays below in 68% of the cases, as it would below one standard deviation. Rare half turns would rule a mean.
A model with a pair stage gives that angle itself.
"""

import functools
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import normalize

from capsie_hub.config import ModelConfig
from capsie_hub.layers.predictors import WignerPredictor
from capsie_hub.rotation_search import RotationModes, even_rotations
from capsie_hub.rotations import to_matrix
from capsie_hub.store.zoo import WEIGHTS_FOLDER

CALIBRATION_FILE = WEIGHTS_FOLDER / "uncertainty.safetensors"
COVERAGE = 0.68
TEMPERATURES = (0.015, 0.04, 0.1)
CUES = 7 + 3 * len(TEMPERATURES)
PAIRS_AT_ONCE = 512


class RelativeRotations(RotationModes):
    """Unpacks as `rotations, scores`."""

    uncertainty: Tensor  # (N,): degrees, a 68% bound on the best rotation's error


class Seen(NamedTuple):
    """What a relative rotation and its uncertainty need of each picture."""

    poses: Tensor
    activations: Tensor
    contrast: Tensor  # (N,)
    cells: Tensor | None = None  # for a pair stage

    def repeated(self, count: int) -> "Seen":
        """One picture's values for `count` pairs, without a copy."""
        return Seen._make(None if values is None else values.expand(count, *values.shape[1:]) for values in self)


class Calibration(nn.Sequential):
    """From cues to degrees."""

    def __init__(self) -> None:
        super().__init__(nn.BatchNorm1d(CUES, affine=False), nn.Linear(CUES, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, cues: Tensor) -> Tensor:
        return 180 * super().forward(cues).squeeze(1).sigmoid()


def picture_contrast(batch: Tensor) -> Tensor:
    """For normalised (N, 3, S, S) images: how much the most detailed tenth of a 16 x 16 copy departs from a ramp."""
    small = nn.functional.adaptive_avg_pool2d(batch.float(), 16)
    curvature = (small[..., 1:-1, 1:-1] - nn.functional.avg_pool2d(small, 3, 1)).abs().amax(1)
    return curvature.flatten(1).topk(20).values.mean(1)


@torch.no_grad()
def error_bounds(config: ModelConfig, a: Seen, b: Seen, best: RotationModes) -> Tensor:
    """In degrees; NaN without the Wigner predictor. Each kind of projector has one calibration, the zoo's."""
    if config.predictor != "wigner" or not len(best.scores):
        return torch.full((len(best.scores),), torch.nan)
    return _calibration(config.projector)(rotation_cues(a, b, best))


def rotation_cues(a: Seen, b: Seen, best: RotationModes) -> Tensor:
    """(N, CUES). Swapping a and b leaves them as they are."""
    rotations = best.rotations[:, 0]
    first, second = (normalize(seen.poses.flatten(1)).unflatten(1, (-1, 16)) for seen in (a, b))
    unturned = torch.tensor([0.0, 0, 0, 1]).expand_as(rotations)
    # A symmetric object's poses also match themselves after a turn.
    symmetries = torch.stack([_spreads(poses, poses, unturned) for poses in (first, second)])
    strengths = torch.stack([seen.poses.flatten(1).square().mean(1).add(1e-6).log() for seen in (a, b)])
    cues = [
        best.scores[:, 0],
        2 * rotations[:, 3].clamp(0, 1).acos(),
        to_matrix(rotations)[:, 2, 2],  # a roll about the camera's axis hides nothing, however large it is
        *strengths.aminmax(dim=0),
        likeness(a.activations, b.activations),
        (torch.minimum(a.contrast, b.contrast) + 0.02).log(),
    ]
    return torch.cat([torch.stack(cues, dim=1), _spreads(first, second, rotations), *symmetries.aminmax(dim=0)], dim=1)


def likeness(activations_a: Tensor, activations_b: Tensor) -> Tensor:
    """(N,): near 1 for two views of one object."""
    even = 1 / activations_a.shape[1]
    return torch.cosine_similarity(activations_a - even, activations_b - even)


def _spreads(first: Tensor, second: Tensor, centres: Tensor) -> Tensor:
    """(N, temperatures): the log of the mean angle from each centre to all rotations, weighted by their fit."""
    grid, matrices = _grid()
    spreads = []
    for a, b, centre in zip(*(values.split(PAIRS_AT_ONCE) for values in (first, second, centres)), strict=True):
        scores = (b.mT @ a).flatten(1) @ matrices.T
        angles = 2 * (centre @ grid.T).abs().clamp_max(1).acos()
        spreads.append(torch.stack([((scores / t).softmax(1) * angles).sum(1) for t in TEMPERATURES], dim=1))
    return (torch.cat(spreads) + 0.1).log()


@functools.cache
def _grid() -> tuple[Tensor, Tensor]:
    grid = even_rotations(11)
    return grid, WignerPredictor().matrices(grid).flatten(1)


@functools.cache
def _calibration(projector: str) -> Calibration:
    with torch.device("meta"):
        calibration = Calibration()
    stored = load_file(CALIBRATION_FILE)
    weights = {name: stored[f"{projector}.{name}"] for name in calibration.state_dict()}
    calibration.load_state_dict(weights, assign=True)
    return calibration.eval()
