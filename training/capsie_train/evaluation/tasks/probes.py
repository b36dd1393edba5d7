"""The paper's three probes: heads fitted on the training objects' frozen features, and scored on the held-out ones'."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from capsie_hub.layers.projector import CAPSULE_GRID
from capsie_hub.probe.heads import HeadKind, head_for
from capsie_hub.probe.targets import r2, top1
from capsie_hub.probe.training import Settings, fit, seeded
from capsie_hub.rotations import inverse, multiply, relative
from capsie_train.data.views.latents import rotations_from_latents
from capsie_train.data.views.view_set import FLOOR_HUE, LIGHT_HUE
from capsie_train.evaluation.features.extraction import Features
from capsie_train.evaluation.metrics import Score, Scores, Unsupported, median_degrees, r2_paper
from capsie_train.evaluation.options import Preset

BATCH = 256
LINEAR_CLASSIFIER_BATCH = 64
SCALING_EXAMPLES = 4096

Target = Callable[[Features, Tensor], Tensor]  # from rows of shape (N, views)


class Probes(NamedTuple):
    train: Features
    val: Features
    preset: Preset
    device: torch.device

    def classification(self, name: str) -> Scores:
        """Chance is always answering the commonest class of the training objects."""
        objects = [torch.tensor(features.views.labels >= 0) for features in (self.train, self.val)]
        known = torch.tensor(self.train.views.labels)[objects[0]]
        if len(known.unique()) < 2 or not objects[1].any():
            raise Unsupported("it takes training objects of two classes, and held-out objects with a label")
        kind: HeadKind = "capsule" if name == CAPSULE_GRID else "linear"
        logits, classes = self._predict(name, kind, _classes, objects, 1, self.preset.classification_epochs)
        commonest = known.bincount().argmax()
        return {"top1": Score(top1(logits, classes).mean().item(), (classes == commonest).float().mean().item())}

    def rotation(self, name: str) -> Scores:
        objects = [features.counts > 1 for features in (self.train, self.val)]
        if not all(usable.any() for usable in objects):
            raise Unsupported("no object has two views")
        found = self._predict(name, "mlp", object_frame_rotations, objects, 2, self.preset.rotation_epochs)
        return _beside_constant({"r2_paper": r2_paper, "r2": r2, "median_degrees": median_degrees}, *found)

    def colour(self, name: str) -> Scores:
        objects = [(f.counts > 1) & f.take("latents", f.starts).isfinite().all(1) for f in (self.train, self.val)]
        if not all(usable.any() for usable in objects):
            raise Unsupported("the data has no latents, which hold the hues of the floor and the light")
        found = self._predict(name, "linear", _hue_changes, objects, 2, self.preset.colour_epochs)
        return _beside_constant({"r2_paper": r2_paper, "r2": r2}, *found)

    def _predict(
        self, name: str, kind: HeadKind, target: Target, usable: list[Tensor], views: int, epochs: int
    ) -> tuple[Tensor, Tensor]:
        """Outputs and targets for every view of the usable held-out objects, paired at random if `views` is 2."""
        train, val, preset, device = self
        objects = usable[0].nonzero()[:, 0]

        def examples(indices: Tensor) -> tuple[Tensor, Tensor]:
            chosen = objects[indices]
            rows = _with_partners(train, train.starts[chosen] + _below(train.counts[chosen]), views)
            return train.take(name, rows), target(train, rows)

        with seeded(0):
            held_out = _with_partners(val, usable[1][val.owners].nonzero()[:, 0], views)
            sample, targets = examples(torch.randint(len(objects), (1 if kind == "capsule" else SCALING_EXAMPLES,)))
            outputs = targets.shape[1] if targets.is_floating_point() else len(train.views.classes)
            head = head_for(kind, sample, outputs, width=preset.mlp_width).to(device)
            rate = preset.capsule_learning_rate if kind == "capsule" else preset.learning_rate
            batch_size = LINEAR_CLASSIFIER_BATCH if (kind, views) == ("linear", 1) else BATCH
            fit(head, examples, len(objects), Settings(epochs, rate, batch_size, anneal=False))
        with torch.no_grad():
            found = [head(val.take(name, rows).to(device)).cpu() for rows in held_out.split(BATCH)]
        return torch.cat(found), target(val, held_out)


def object_frame_rotations(features: Features, pairs: Tensor) -> Tensor:
    """With the signs that Euler angles give, as in the papers, where there are latents; otherwise with w >= 0."""
    first, second = features.take("rotations", pairs).unbind(1)
    turns = relative(first, second, "object")
    latents = features.take("latents", pairs)
    if (known := latents.isfinite().flatten(1).all(1)).any():
        first, second = (torch.from_numpy(rotations_from_latents(side.numpy())) for side in latents[known].unbind(1))
        turns[known] = multiply(inverse(first), second)
    return turns


def _classes(features: Features, rows: Tensor) -> Tensor:
    return torch.from_numpy(features.views.labels[features.owners[rows[:, 0]].numpy()])


def _hue_changes(features: Features, pairs: Tensor) -> Tensor:
    return features.take("latents", pairs)[..., [FLOOR_HUE, LIGHT_HUE]].diff(dim=1)[:, 0]


def _below(limits: Tensor) -> Tensor:
    return torch.randint(1 << 40, limits.shape) % limits


def _with_partners(features: Features, rows: Tensor, views: int) -> Tensor:
    """(N, views): each row and, for two views, another of the same object."""
    if views == 1:
        return rows.unsqueeze(1)
    counts = features.counts[features.owners[rows]]
    own = features.view_numbers[rows]
    return torch.stack([rows, rows - own + (own + 1 + _below(counts - 1)) % counts], dim=1)


def _beside_constant(
    metrics: dict[str, Callable[[Tensor, Tensor], float]], predictions: Tensor, targets: Tensor
) -> Scores:
    """Chance is always answering the mean target."""
    constant = targets.mean(0).expand_as(targets)
    return {name: Score(metric(predictions, targets), metric(constant, targets)) for name, metric in metrics.items()}
