"""The table of tasks: what each needs, and how it is run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from torch import Tensor

from capsie_hub import CapsIE, CapsIEError
from capsie_hub.layers.projector import CAPSULE_GRID, CELLS, HIDDEN
from capsie_hub.probe.features import INVARIANT
from capsie_train.evaluation.features.extraction import HALVES, Features, array_shapes
from capsie_train.evaluation.presets import Preset
from capsie_train.evaluation.tasks.invariance import capsules_in_use, identity, one_shot_identity
from capsie_train.evaluation.tasks.orientation import orientation_from_references
from capsie_train.evaluation.tasks.probes import Probes
from capsie_train.evaluation.tasks.retrieval import (
    from_first_view,
    moderate_turns,
    prediction_retrieval_error,
    relative_rotations,
    view_retrieval,
)
from capsie_train.evaluation.tasks.scores import Scores
from capsie_train.evaluation.tasks.uncertainty import error_detection

PRINTED_TASK = "printed/relative-rotation"
ROLES_TASK = "photographs/orientation/by-role"
TRAINING_RETRIEVAL = "train/retrieval"
ON_REQUEST = (TRAINING_RETRIEVAL, INVARIANT, *HIDDEN)  # the ends of the tasks that only the paper's tables need


@dataclass
class Evaluation:
    """One model's features of the sets that `open_inputs` names, as far as the chosen tasks need them."""

    model: CapsIE
    preset: Preset
    sets: dict[str, Features]
    gallery_views: Tensor  # for each photographed object
    roles: tuple[Tensor, Tensor] | None = None  # for each photograph: whether it is a reference, and a query
    errors: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)  # angles and errors, for the picture

    def probe(self, *, method: Callable[[Probes, str], Scores], feature: str) -> Scores:
        return method(Probes(self.sets["train"], self.sets["val"], self.preset, self.model.device), feature)

    def retrieval(self, *, source: str) -> Scores:
        return view_retrieval(self.model, self.sets[source], self._pairs(source))

    def pre(self, *, source: str, galleries: Sequence[str]) -> Scores:
        return prediction_retrieval_error(self.model, self.sets[source], [self.sets[name] for name in galleries])

    def relative_rotation(self, *, source: str) -> Scores:
        scores, self.errors[source] = relative_rotations(self.model, self.sets[source], self._pairs(source))
        return scores

    def identity(self, *, source: str, feature: str) -> Scores:
        if source == "photographs":
            return one_shot_identity(self.sets[source], feature, self.gallery_views)
        return identity(self.sets[source], feature)

    def capsules(self) -> Scores:
        return capsules_in_use(self.sets["val"])

    def uncertainty(self) -> Scores:
        return error_detection(self.model, self.sets["photographs"])

    def orientation(self, *, every: int | None) -> Scores:
        features = self.sets["photographs"]
        if every is None:
            assert self.roles is not None
            return orientation_from_references(self.model, features, *self.roles)
        is_reference = features.view_numbers % every == 0
        return orientation_from_references(self.model, features, is_reference, ~is_reference)

    def _pairs(self, source: str) -> Tensor:
        return (from_first_view if source in ("train", "val") else moderate_turns)(self.sets[source])


class Task(NamedTuple):
    needs: tuple[str, ...]  # sets, features, "predictor", "labels", "roles". Only a model with a pair stage has cells
    run: Callable[[Evaluation], Scores]


def _table() -> dict[str, Task]:
    tasks = {}
    regressed = ("embedding", *HALVES, "primary", "poses", INVARIANT, *HIDDEN)
    for method, features, needs in (
        (Probes.classification, (*regressed, "activations", CAPSULE_GRID), ("labels",)),
        (Probes.rotation, regressed, ()),
        (Probes.colour, regressed, ()),
    ):
        for feature in features:
            name = f"{method.__name__}/{'capsule-head' if feature == CAPSULE_GRID else feature}"
            run = partial(Evaluation.probe, method=method, feature=feature)
            tasks[name] = Task(("val", "train", feature, *needs), run)
    for source, gallery in (("train", "train"), ("val", "val"), ("val", "all")):
        galleries = ("val", "train") if gallery == "all" else (gallery,)
        run = partial(Evaluation.pre, source=source, galleries=galleries)
        tasks[f"pre/{source}-{gallery}"] = Task((*galleries, "predictor"), run)
    tasks[TRAINING_RETRIEVAL] = Task(("train", "predictor"), partial(Evaluation.retrieval, source="train"))
    tasks["capsules"] = Task(("val", "activations"), Evaluation.capsules)
    for source, prefix in (("val", ""), ("photographs", "photographs/")):
        for name, measure in (("retrieval", Evaluation.retrieval), ("relative-rotation", Evaluation.relative_rotation)):
            tasks[prefix + name] = Task((source, "predictor"), partial(measure, source=source))
        for feature in ("embedding", "activations"):
            run = partial(Evaluation.identity, source=source, feature=feature)
            tasks[f"{prefix}identity/{feature}"] = Task((source, feature), run)
    for name, measure in (("retrieval", Evaluation.retrieval), ("relative-rotation", Evaluation.relative_rotation)):
        tasks[f"photographs/upside-down/{name}"] = Task(
            ("upside-down", "predictor"), partial(measure, source="upside-down")
        )
    tasks["photographs/uncertainty"] = Task(("photographs", "predictor", "activations"), Evaluation.uncertainty)
    for every in (2, 4):
        run = partial(Evaluation.orientation, every=every)
        tasks[f"photographs/orientation/every-{every}"] = Task(("photographs", "predictor"), run)
    tasks[ROLES_TASK] = Task(("photographs", "predictor", "roles"), partial(Evaluation.orientation, every=None))
    tasks[PRINTED_TASK] = Task(("printed", "predictor"), partial(Evaluation.relative_rotation, source="printed"))
    with_stage = [name for name in tasks if {"relative-rotation", "uncertainty", "orientation"} & {*name.split("/")}]
    return tasks | {name: tasks[name]._replace(needs=(*tasks[name].needs, CELLS)) for name in with_stage}


TASKS = _table()


def select_tasks(model: CapsIE, wanted: Sequence[str], unwanted: Sequence[str]) -> dict[str, Task]:
    """A name stands for the tasks below it too. Those on request, and halves that the model lacks, go by full name."""

    def named(names: Sequence[str]) -> set[str]:
        found = set()
        for name in [names] if isinstance(names, str) else names:
            if not (matches := {task for task in TASKS if f"{task}/".startswith(f"{name}/")}):
                raise CapsIEError(f"There is no task {name!r}. Give these, or their first parts: {', '.join(TASKS)}.")
            found |= matches
        return found

    chosen = (named(wanted) if wanted else set(TASKS)) - named(unwanted)
    unusual = ON_REQUEST if model.config.projector == "split" else (*ON_REQUEST, *HALVES)
    chosen = {name for name in chosen if not name.endswith(unusual) or name in wanted}
    return {name: task for name, task in TASKS.items() if name in chosen}


def lacking_in(model: CapsIE) -> dict[str, str]:
    """The needs that this model cannot meet, each with the reason."""
    reasons = dict.fromkeys(("activations", "primary", CAPSULE_GRID), "the model has no capsules")
    reasons["poses"] = "the model has no equivariant output"
    reasons[INVARIANT] = "the model has no invariant output"
    reasons |= dict.fromkeys(HIDDEN, "the model has no such MLP")
    present = array_shapes(model, list(reasons))
    lacking = {need: reason for need, reason in reasons.items() if need not in present}
    if model.config.projector != "split":
        lacking |= dict.fromkeys(HALVES, "the model's embedding is not split")
    if model.predictor is None:
        is_hue = model.config.transformation == "hue"
        lacking["predictor"] = "the model predicts hue, not rotation" if is_hue else "the model has no predictor"
    return lacking
