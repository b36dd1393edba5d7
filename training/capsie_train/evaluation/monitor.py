"""Held-out scores during and after pretraining: a small part of the evaluation, on one rank."""

import math
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from capsie_hub import CapsIE, CapsIEError
from capsie_train.data.views.view_set import ViewSet
from capsie_train.distributed import World
from capsie_train.evaluation.features.cache import from_shared_encoder, shares_encoder
from capsie_train.evaluation.features.extraction import Features, NonFiniteFeatures, features_in_memory
from capsie_train.evaluation.metrics import Scores, Unsupported
from capsie_train.evaluation.options import Preset, choose
from capsie_train.evaluation.sets.inputs import Inputs
from capsie_train.evaluation.tasks.invariance import collapse_warnings
from capsie_train.evaluation.tasks.table import TASKS, Evaluation

HEADS = Preset(classification_epochs=30, rotation_epochs=30, mlp_width=128)
TRAIN_VIEWS = 4
MEASURES = {  # by their names in a run's log: the title, the task and its metric
    **{metric: (metric.upper(), "retrieval", metric) for metric in ("mrr", "h@1", "h@5")},
    "top1": ("class top-1", "classification/embedding", "top1"),
    "rotation_r2": ("rotation R^2", "rotation/embedding", "r2"),
    "identity": ("identity", "identity/embedding", "top1"),
}
TITLES = {name: title for name, (title, _, _) in MEASURES.items()}


class Report(NamedTuple):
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
            train = self._features(model, self.train, ("embedding",))
        except NonFiniteFeatures as error:
            return Report({}, "the model could not be scored", [str(error)])

        run = cache(lambda task: TASKS[task].run(Evaluation(model, HEADS, {"train": train, "val": val}, Inputs())))
        scores: Scores = {}
        for name, (_, task, metric) in MEASURES.items():
            with suppress(Unsupported):
                if (task != "retrieval" or model.predictor is not None) and math.isfinite(run(task)[metric].value):
                    scores[name] = run(task)[metric]
        figures = [f"{TITLES[name]} {value:.3f} (chance {abs(chance):.3f})" for name, (value, chance) in scores.items()]
        if "activations" in val.arrays:
            scores["capsules_in_use"] = used = run("capsules")["in_use"]
            figures.append(f"{used.value} of {used.chance} capsules in use")
        summary = f"on {len(chosen)} unseen objects, {', '.join(figures) or 'no score applies'}"
        return Report({name: score.value for name, score in scores.items()}, summary, collapse_warnings(val))
