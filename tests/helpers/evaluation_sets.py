"""View sets that cost nothing to read, and features with known answers."""

import numpy as np
import torch

from capsie_hub.rotations import relative
from capsie_train.data.views.latents import rotations_from_latents
from capsie_train.data.views.view_set import Views, ViewSet
from capsie_train.evaluation.features.extraction import Features


class NoiseViews(ViewSet):
    """3DIEBench's latents, three classes, and pictures of noise. `reads` counts the images read."""

    def __init__(self, view_counts, seed=0):
        rng = np.random.default_rng(seed)
        self.view_counts, self.seed, self.reads = np.array(view_counts, dtype=np.int64), seed, 0
        self.names = [f"object{index}" for index in range(len(view_counts))]
        self.classes, self.labels = ["a", "b", "c"], np.arange(len(view_counts)) % 3
        self.fingerprint = repr((view_counts, seed))
        latents = rng.uniform([-np.pi / 2] * 3 + [0] * 4, [np.pi / 2] * 3 + [1] * 4, (sum(view_counts), 7))
        cuts = self.view_counts.cumsum()[:-1]
        self.latents = np.split(latents.astype(np.float32), cuts)
        self.rotations = np.split(rotations_from_latents(latents), cuts) if view_counts else []

    def read(self, index, views=None):
        count = self.view_counts[index]
        chosen = list(range(count) if views is None else views)
        self.reads += len(chosen)
        blocks = np.random.default_rng([self.seed, index]).integers(0, 256, (count, 4, 4, 3), dtype=np.uint8)
        images = blocks[chosen].repeat(8, 1).repeat(8, 2)
        return Views(images, self.rotations[index][chosen], self.latents[index][chosen])


def exact_features(model, views):
    """An invariant embedding and activations, and poses that turn exactly as the model's predictor says."""
    rng, owners = np.random.default_rng(1), np.arange(len(views)).repeat(views.view_counts)
    rotations = np.concatenate(views.rotations)
    unturned = torch.tensor(rng.normal(size=(len(views), *model.projector.pose_shape))[owners])
    turns = relative(torch.tensor([0.0, 0, 0, 1]), torch.tensor(rotations), model.config.frame)
    arrays = {
        "embedding": rng.normal(size=(len(views), 16))[owners],
        "activations": np.eye(4)[owners % 4],
        "poses": model.predict(unturned, turns).flatten(1).numpy(),
        "rotations": rotations,
        "latents": np.concatenate(views.latents),
    }
    return Features(views, {name: values.astype(np.float32) for name, values in arrays.items()})


def with_arrays(features, change):
    changed = {name: change(features.arrays[name]) for name in ("embedding", "activations", "poses")}
    return Features(features.views, features.arrays | changed)
