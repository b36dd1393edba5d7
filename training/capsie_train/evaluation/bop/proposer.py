"""Rotations from the capsules: the predictor turns each template's poses until they match the picture's."""

import numpy as np
from torch import Tensor

from capsie_hub.layers.predictors import WignerPredictor
from capsie_hub.rotation_search import even_rotations, search_rotations
from capsie_hub.rotations import to_matrix

GRID_STEPS = 9  # 2,916 rotations, 20 degrees apart
CLIMBED_TEMPLATES = 3


class Proposer:
    """Rotations take the shape to the axes of the window through which a template or a picture was seen."""

    def __init__(self, poses: Tensor, rotations: np.ndarray) -> None:
        self._poses = poses
        self._rotations = rotations
        self._predictor = WignerPredictor()
        grid = even_rotations(GRID_STEPS)
        self._turns = to_matrix(grid).double().numpy()
        self._wigner = self._predictor.matrices(grid).flatten(1)

    def best(self, poses: Tensor) -> np.ndarray:
        """(3, 3): the highest peak over all templates, for one picture's (C, 4, 4) poses."""
        chosen = self._scores(poses).amax(1).topk(min(CLIMBED_TEMPLATES, len(self._poses))).indices
        peaks = search_rotations(self._predictor, self._poses[chosen], poses.expand(len(chosen), -1, -1, -1))
        winner = peaks.scores.argmax()
        return to_matrix(peaks.rotations[winner, 0]).double().numpy() @ self._rotations[int(chosen[winner])]

    def _scores(self, poses: Tensor) -> Tensor:
        """(templates, grid) cosines. Each is linear in the Wigner matrix, so one product gives them all."""
        return self._predictor.correlation(self._poses, poses.unsqueeze(0)) @ self._wigner.T
