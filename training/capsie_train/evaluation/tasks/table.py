"""The table of tasks: what each needs, and how it is run."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from capsie_hub import CapsIE, CapsIEError
from capsie_hub.layers.projector import CAPSULE_GRID, CELLS, HIDDEN
from capsie_hub.probe.features import INVARIANT
from capsie_train.evaluation.features.extraction import HALVES, Features, array_shapes
from capsie_train.evaluation.metrics import Scores
from capsie_train.evaluation.options import Preset
from capsie_train.evaluation.sets.inputs import Inputs
from capsie_train.evaluation.tasks.invariance import capsules_in_use, identity
from capsie_train.evaluation.tasks.probes import Probes
from capsie_train.evaluation.tasks.retrieval import from_first_view, moderate_turns, retrieval_error, view_retrieval
from capsie_train.evaluation.tasks.rotations import error_detection, orientation_from_references, relative_rotations

REGRESSED = ("embedding", *HALVES, "primary", "poses", INVARIANT, *HIDDEN)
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
    inputs: Inputs
    errors: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)  # angles and errors, for the picture

    def pairs(self, source: str) -> Tensor:
        return (from_first_view if source in ("train", "val") else moderate_turns)(self.sets[source])


class Task(NamedTuple):
    needs: tuple[str, ...]  # sets, features, "predictor", "labels", "roles". Only a model with a pair stage has cells
    run: Callable[[Evaluation], Scores]


def _probe(method: Callable[[Probes, str], Scores], feature: str, *needs: str) -> Task:
    return Task(
        ("val", "train", feature, *needs),
        lambda on: method(Probes(on.sets["train"], on.sets["val"], on.preset, on.model.device), feature),
    )


def _retrieval(source: str) -> Task:
    return Task((source, "predictor"), lambda on: view_retrieval(on.model, on.sets[source], on.pairs(source)))


def _pre(source: str, *others: str) -> Task:
    sets = (source, *others)
    return Task((*sets, "predictor"), lambda on: retrieval_error(on.model, on.sets[source], [on.sets[n] for n in sets]))


def _relative_rotation(source: str) -> Task:
    def run(on: Evaluation) -> Scores:
        scores, on.errors[source] = relative_rotations(on.model, on.sets[source], on.pairs(source))
        return scores

    return Task((source, "predictor", CELLS), run)


def _identity(source: str, feature: str) -> Task:
    if source == "val":
        return Task((source, feature), lambda on: identity(on.sets[source], feature))
    return Task((source, feature), lambda on: identity(on.sets[source], feature, on.inputs.gallery_views))


def _orientation(every: int | None, *needs: str) -> Task:
    def run(on: Evaluation) -> Scores:
        features = on.sets["photographs"]
        roles = (features.view_numbers % every == 0, features.view_numbers % every > 0) if every else on.inputs.roles
        assert roles is not None
        return orientation_from_references(on.model, features, *roles)

    return Task(("photographs", "predictor", *needs, CELLS), run)


TASKS = {
    **{f"classification/{name}": _probe(Probes.classification, name, "labels") for name in (*REGRESSED, "activations")},
    "classification/capsule-head": _probe(Probes.classification, CAPSULE_GRID, "labels"),
    **{f"rotation/{name}": _probe(Probes.rotation, name) for name in REGRESSED},
    **{f"colour/{name}": _probe(Probes.colour, name) for name in REGRESSED},
    "pre/train-train": _pre("train"),
    "pre/val-val": _pre("val"),
    "pre/val-all": _pre("val", "train"),
    TRAINING_RETRIEVAL: _retrieval("train"),
    "capsules": Task(("val", "activations"), lambda on: capsules_in_use(on.sets["val"])),
    "retrieval": _retrieval("val"),
    "relative-rotation": _relative_rotation("val"),
    **{f"identity/{name}": _identity("val", name) for name in ("embedding", "activations")},
    "photographs/retrieval": _retrieval("photographs"),
    "photographs/relative-rotation": _relative_rotation("photographs"),
    **{f"photographs/identity/{name}": _identity("photographs", name) for name in ("embedding", "activations")},
    "photographs/upside-down/retrieval": _retrieval("upside-down"),
    "photographs/upside-down/relative-rotation": _relative_rotation("upside-down"),
    "photographs/uncertainty": Task(
        ("photographs", "predictor", "activations", CELLS), lambda on: error_detection(on.model, on.sets["photographs"])
    ),
    **{f"photographs/orientation/every-{every}": _orientation(every) for every in (2, 4)},
    ROLES_TASK: _orientation(None, "roles"),
    PRINTED_TASK: _relative_rotation("printed"),
}


def tasks_named(names: Sequence[str], offered: Collection[str] = TASKS) -> set[str]:
    """A name stands for the tasks below it too."""
    found = set()
    for name in [names] if isinstance(names, str) else names:
        if not (matches := {task for task in offered if f"{task}/".startswith(f"{name}/")}):
            raise CapsIEError(f"There is no task {name!r}. Give these, or their first parts: {', '.join(offered)}.")
        found |= matches
    return found


def select_tasks(model: CapsIE, wanted: Sequence[str], unwanted: Sequence[str]) -> dict[str, Task]:
    """Those on request, and halves that the model lacks, go by their full names."""
    chosen = (tasks_named(wanted) or set(TASKS)) - tasks_named(unwanted)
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
