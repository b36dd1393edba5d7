"""Scoring every template at every roll against a window, without rendering anything."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample, normalize

from capsie_hub.layers.predictors import WignerPredictor
from capsie_hub.pose.cameras.geometry import rolls
from capsie_hub.pose.target.network import Features
from capsie_hub.pose.target.templates import Templates
from capsie_hub.rotations import from_matrix

ROLLS = 24  # of each template
POOLING = np.radians(22)  # how far apart two templates' views may be and still share their capsules' poses
ROLL_FOCUS = 5.0  # how strongly a candidate relies on the crop whose roll is nearest to its template's
CAPSULE_WEIGHT = 0.3
DESCRIPTOR_WEIGHT = 0.25
TOKEN_WEIGHT = 0.4
ASPECT_WEIGHT = 0.06  # against the logarithm of the ratio between a candidate's aspect and the box's


class Scores(NamedTuple):
    """One for each of the ranker's rotations."""

    patches: np.ndarray
    capsules: np.ndarray
    combined: np.ndarray


class Ranker:
    def __init__(self, templates: Templates, hull: np.ndarray, channels: slice) -> None:
        self._angles = np.arange(ROLLS) * 2 * np.pi / ROLLS
        turned = rolls(self._angles) @ templates.rotations.numpy()[:, None]
        self.rotations = turned.reshape(-1, 3, 3)  # from the shape to a window's axes
        self._predictor = WignerPredictor()
        self._roll_matrices = self._wigner(rolls(self._angles)).flatten(1)
        self._poses = self._pooled_poses(templates)

        flat = torch.from_numpy(turned[:, :, :2]).float().mT  # (T, ROLLS, 3, 2): as seen from afar
        low, high = (torch.from_numpy(hull).float() @ flat).aminmax(dim=2, keepdim=True)
        self._sides = (high - low)[:, :, 0]
        scale = self._sides.sum(2)[..., None, None]
        self._part_places = ((templates.part_points[:, None] @ flat - (low + high) / 2) / scale).transpose(1, 2)
        token_places = ((templates.token_points[:, None] @ flat - (low + high) / 2) / scale).transpose(1, 2)
        self._descriptors = templates.descriptors.flatten(0, 1)

        self._channels = channels
        tokens = templates.tokens[..., channels].float()
        self._means = _mean_tokens(tokens, templates.cover)
        is_kept = templates.cover > 0.2 * templates.cover.amax(1, keepdim=True)
        weights = normalize(templates.cover * is_kept, p=1, dim=1)
        self._tokens = (weights.unsqueeze(2) * normalize(tokens - self._means, dim=2))[is_kept]
        self._token_places = token_places[is_kept]
        self._token_owners = is_kept.nonzero()[:, 0]

    def scores(self, features: Features, angles: np.ndarray, sides: np.ndarray) -> Scores:
        """`features` are of one window, rolled by each of the `angles`. The object's box has the (2,) `sides`."""
        poses = normalize(features.poses.flatten(1)).unflatten(1, (-1, 16)) @ self._wigner(rolls(angles))
        mean = poses.mean(0, keepdim=True)  # shorter where the rolled windows disagree
        capsules = mean.norm() * self._predictor.correlation(self._poses, mean) @ self._roll_matrices.T
        aspects = (self._sides[..., 0] / self._sides[..., 1] * (sides[1] / sides[0])).log().abs()
        combined = CAPSULE_WEIGHT * capsules - ASPECT_WEIGHT * aspects
        patches = torch.zeros_like(combined)
        # The encoder's features change as the picture rolls, so each is compared where the rolls nearly agree.
        shares = torch.from_numpy(ROLL_FOCUS * np.cos(self._angles + angles[:, None])).float().softmax(0)
        for index, roll in enumerate(torch.from_numpy(rolls(angles)[:, :2, :2] * sides.sum()).float()):
            near = (shares[index] > 0.02).nonzero()[:, 0]
            places = self._part_places[:, :, near].flatten(0, 1) @ roll.T
            parts = _cosines_at(self._descriptors, features.descriptors[index], places)
            seen = normalize(features.tokens[index].flatten(0, 1)[:, self._channels] - self._means)
            tokens = _cosines_at(self._tokens, seen, self._token_places[:, near] @ roll.T)
            by_template = parts.view(len(combined), -1, len(near)).mean(1)
            combined[:, near] += DESCRIPTOR_WEIGHT * shares[index, near] * by_template
            by_tokens = torch.zeros_like(by_template).index_add(0, self._token_owners, tokens)
            patches[:, near] += shares[index, near] * by_tokens
        return Scores._make(score.flatten().numpy() for score in (patches, capsules, combined + TOKEN_WEIGHT * patches))

    def _wigner(self, rotations: np.ndarray) -> Tensor:
        return self._predictor.matrices(from_matrix(torch.from_numpy(rotations)).float())

    def _pooled_poses(self, templates: Templates) -> Tensor:
        """(T, C, 16): the predictor turns nearby templates' poses to each view, and their mean is less noisy."""
        wigner = self._wigner(templates.rotations.numpy())
        in_shape_frame = normalize(templates.poses.flatten(1)).unflatten(1, (-1, 16)) @ wigner
        sight_lines = templates.rotations[:, 2].float()
        weights = ((sight_lines @ sight_lines.T - 1) / POOLING**2).softmax(1)
        return normalize(weights @ in_shape_frame.flatten(1)).unflatten(1, (-1, 16)) @ wigner.mT


def _mean_tokens(tokens: Tensor, cover: Tensor) -> Tensor:
    """(places, channels): the object's mean token, plus what each place adds, which would favour one roll."""
    on, off = ((shares.unsqueeze(2) * tokens).sum((0, 1)) / (shares.sum() + 1e-6) for shares in (cover, 1 - cover))
    return tokens.mean(0) + (1 - cover.mean(0)).unsqueeze(1) * (on - off)


def _cosines_at(stored: Tensor, seen: Tensor, places: Tensor) -> Tensor:
    """(N, K): between each of N stored vectors and the (cells, D) seen ones at each of its (N, K, 2) places."""
    side = round(len(seen) ** 0.5)
    cosines = (stored @ seen.T).view(-1, 1, side, side)
    return grid_sample(cosines, places.unsqueeze(2), align_corners=False, padding_mode="border")[:, 0, :, 0]
