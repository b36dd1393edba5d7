"""Held-out scores during and after pretraining: a small part of the evaluation, on one rank."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from capsie_hub import CapsIE, CapsIEError
from capsie_train.data.views.view_set import ViewSet
from capsie_train.distributed import World
from capsie_train.evaluation.features.cache import from_shared_encoder, shares_encoder
from capsie_train.evaluation.features.extraction import Features, NonFiniteFeatures, features_in_memory
from capsie_train.evaluation.metrics import Score, Scores, Unsupported
from capsie_train.evaluation.options import Preset, choose
from capsie_train.evaluation.tasks.invariance import capsules_in_use, collapse_warnings, identity
from capsie_train.evaluation.tasks.probes import Probes
from capsie_train.evaluation.tasks.retrieval import from_first_view, view_retrieval

HEADS = Preset(classification_epochs=30, rotation_epochs=30, mlp_width=128)
TRAIN_VIEWS = 4
TITLES = {
    "mrr": "MRR",
    "h@1": "H@1",
    "h@5": "H@5",
    "top1": "class top-1",
    "rotation_r2": "rotation R^2",
    "identity": "identity",
}


@dataclass(frozen=True)
class Report:
    scores: dict[str, float]
    summary: str
    warnings: list[str]


class Monitor:
    """The final score uses `objects` held-out objects, and those on the way a fifth of them."""

    def __init__(self, train: ViewSet, val: ViewSet | None, objects: int, *, frozen_encoder: bool = False) -> None:
        self.train = choose(train, 2 * objects, TRAIN_VIEWS)
        self.val = val
        self.objects = objects
        self.frozen_encoder = frozen_encoder

    def _features(self, model: CapsIE, views: ViewSet, names: tuple[str, ...]) -> Features:
        if self.frozen_encoder and shares_encoder(model, views):
            with suppress(OSError, CapsIEError):  # a full cache must not end the run
                return from_shared_encoder(model, views, names, World(model.device))
        return features_in_memory(model, views, names)

    def score(self, model: CapsIE, *, final: bool) -> Report:
        """Changes neither the model nor any random stream."""
        if not self.val:
            return Report({}, "no objects are held out, so there is nothing to score", [])
        chosen = choose(self.val, self.objects if final else math.ceil(self.objects / 5))
        try:
            val = self._features(model, chosen, ("embedding", "activations", "poses"))
            probes = Probes(self._features(model, self.train, ("embedding",)), val, HEADS, model.device)
        except NonFiniteFeatures as error:
            return Report({}, "the model could not be scored", [str(error)])

        scores: Scores = {}
        if model.predictor is not None:
            with suppress(Unsupported):
                scores |= view_retrieval(model, val, from_first_view(val))
        others: dict[str, Callable[[], Score]] = {
            "top1": lambda: probes.classification("embedding")["top1"],
            "rotation_r2": lambda: probes.rotation("embedding")["r2"],
            "identity": lambda: identity(val, "embedding")["top1"],
        }
        for name, measure in others.items():
            with suppress(Unsupported):
                scores[name] = measure()
        scores = {name: score for name, score in scores.items() if math.isfinite(score.value)}
        figures = [f"{TITLES[name]} {value:.3f} (chance {abs(chance):.3f})" for name, (value, chance) in scores.items()]
        if "activations" in val.arrays:
            scores["capsules_in_use"] = used = capsules_in_use(val)["in_use"]
            figures.append(f"{used.value} of {used.chance} capsules in use")
        summary = f"on {len(chosen)} unseen objects, {', '.join(figures) or 'no score applies'}"
        return Report({name: score.value for name, score in scores.items()}, summary, collapse_warnings(val))
