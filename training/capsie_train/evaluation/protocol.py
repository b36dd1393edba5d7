"""The whole evaluation, from a model and data to its results."""

import logging
import math
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from tqdm import tqdm

from capsie_hub import CapsIE, CapsIEError
from capsie_hub.layers.projector import CAPSULE_GRID, CELLS, HIDDEN
from capsie_hub.probe.features import INVARIANT
from capsie_train.data.views.view_set import Split, Up
from capsie_train.distributed import World, join_world
from capsie_train.evaluation.features.cache import cached_features, model_key
from capsie_train.evaluation.features.extraction import VECTORS, Features
from capsie_train.evaluation.features.rivals import RIVAL_SIZE
from capsie_train.evaluation.features.shared_encoder import from_shared_encoder, shares_encoder
from capsie_train.evaluation.pictures import draw_pictures
from capsie_train.evaluation.presets import PRESETS, Preset
from capsie_train.evaluation.sets.inputs import Inputs, PhotographSettings, first_table, open_inputs, open_photographs
from capsie_train.evaluation.subjects import load_subject
from capsie_train.evaluation.tasks.invariance import collapse_warnings
from capsie_train.evaluation.tasks.rival_scores import check_rivals_fit, score_rivals
from capsie_train.evaluation.tasks.scores import Unsupported
from capsie_train.evaluation.tasks.table import PRINTED_TASK, ROLES_TASK, Evaluation, Task, lacking_in, select_tasks

FORMAT_VERSION = 1
GPU_WORKERS = 8

logger = logging.getLogger(__name__)


def evaluate_model(
    model: CapsIE | str | Path,
    data: Sequence[str | Path] | str | Path = (),
    *,
    up: Up = "y",
    preset: Literal["quick", "paper"] | Preset = "quick",
    tasks: Sequence[str] = (),
    skip: Sequence[str] = (),
    photographs: str | Path | None = None,
    photograph_split: Split | None = None,
    gallery_view: str | None = None,
    references: int | None = None,
    crop: bool | None = None,
    rivals: bool = False,
    print_photographs: str | Path | None = None,
    image_size: int | None = None,
    pictures: str | Path | None = None,
    device: str = "auto",
    workers: int | None = 0,
    frozen_encoder: bool = False,
) -> dict[str, Any]:
    """`results["scores"][task][metric]`, the same in `results["chance"]`, and `results["skipped"][task]`: the reason.

    The arguments are those of `capsie-train evaluate`; `pictures` is the folder to draw into. Under torchrun every rank
    must call this, and all but the first get an empty dict. `workers=None` chooses as the command does; a script that
    uses workers needs an `if __name__ == "__main__"` guard. `frozen_encoder` saves time where several models have
    the same encoder, by caching its own features too.
    """
    data = [data] if isinstance(data, str | os.PathLike) else list(data)
    if not data and photographs is None and print_photographs is None:
        raise CapsIEError("No data was given. Pass --data with a folder or 'builtin', or --photographs.")
    if not isinstance(preset, Preset) and preset not in PRESETS:
        raise CapsIEError(f"There is no preset {preset!r}. Choose from: {', '.join(PRESETS)}.")
    if workers is not None and workers < 0:
        raise CapsIEError(f"workers is {workers}. Give 0 or more.")
    settings = preset if isinstance(preset, Preset) else PRESETS[preset]
    photographs = photographs or first_table(data)
    of_photographs = {"rivals": rivals, "crop": crop, "gallery-view": gallery_view, "references": references}
    if photographs is None and (flags := [flag for flag, value in of_photographs.items() if value]):
        raise CapsIEError(f"--{flags[0]} applies to photographs. Name a folder with a views.csv in --photographs.")
    if photograph_split and photographs is None:
        logger.warning("--photograph-split has no effect: no photographs were given.")
    if references is not None and references < 1:
        raise CapsIEError(f"--references is {references}. Give 1 or more.")

    with join_world(device) as world:
        with world.first_rank_first():
            subject = load_subject(model, image_size, world.device)
            if crop and not subject.projector.finds_object:
                raise CapsIEError("This model cannot crop. Leave --crop out, or use capsie-dino-224.")
            crop = photographs is not None and subject.projector.finds_object if crop is None else crop
            shown = None
            if photographs is not None:
                shown = PhotographSettings(photographs, photograph_split, gallery_view, references, crop)
            chosen = select_tasks(subject, tasks, skip)
            inputs = open_inputs(subject, settings, data, up, shown, print_photographs)
        if rivals:
            check_rivals_fit(inputs.sets["photographs"])
        for name, need in ((PRINTED_TASK, "printed"), (ROLES_TASK, "roles")):
            if need in inputs.lacking and name not in tasks:
                chosen.pop(name, None)
        lacking = lacking_in(subject) | inputs.lacking
        reasons = {name: [lacking[need] for need in task.needs if need in lacking] for name, task in chosen.items()}
        possible = {name: task for name, task in chosen.items() if not reasons[name]}
        workers = 0 if crop else workers  # cropping runs the model
        sets = _extract(subject, inputs, possible, world, workers, frozen_encoder)
    if not world.is_first:
        return {}

    evaluation = Evaluation(subject, settings, sets, inputs.gallery_views, inputs.roles)
    scores = {}
    chance = {}
    for name, task in (bar := tqdm(possible.items(), leave=False, unit="task", disable=None)):
        bar.set_description(name)
        try:
            found = task.run(evaluation)
        except Unsupported as reason:
            reasons[name].append(str(reason))
            continue
        scores[name] = {metric: _finite(score.value) for metric, score in found.items()}
        chance[name] = {metric: _finite(score.chance) for metric, score in found.items()}
    conditions = {"gallery": gallery_view, "references": references, "crop": crop, "left_out": inputs.left_out}
    rival_scores = {}
    if rivals and shown:
        rival_scores = score_rivals(open_photographs(subject, shown, RIVAL_SIZE)[0], inputs.gallery_views)
    unseen = sets.get("val") or sets.get("photographs")
    return {
        "format": "capsie-evaluation",
        "format_version": FORMAT_VERSION,
        "model": {"source": None if model is subject else subject.name or str(model), "key": model_key(subject)},
        "data": [str(source) for source in data],
        "up": up,
        "photographs": photographs and {"source": str(photographs), "split": photograph_split, **conditions},
        "preset": {"name": preset if isinstance(preset, str) else "custom", **asdict(settings)},
        "sets": {name: inputs.sizes[name] | {"fingerprint": sets[name].views.fingerprint} for name in sets},
        "scores": scores,
        "chance": chance,
        "rivals": rival_scores,
        "skipped": {name: found[0] for name, found in reasons.items() if found},
        "warnings": collapse_warnings(unseen) if unseen else [],
        "pictures": draw_pictures(evaluation, unseen, Path(pictures)) if pictures and unseen else [],
    }


def _extract(
    model: CapsIE, inputs: Inputs, tasks: dict[str, Task], world: World, workers: int | None, frozen_encoder: bool
) -> dict[str, Features]:
    """All the vectors, so that a later evaluation finds them cached; the others only if a task reads them."""
    if workers is None:
        workers = 0 if model.device.type == "cpu" else min(GPU_WORKERS, os.cpu_count() or 1)
    sets = {}
    for name, views in inputs.sets.items():
        needs = {need for task in tasks.values() if name in task.needs for need in task.needs}
        if needs:
            features = (*VECTORS, *(other for other in (CAPSULE_GRID, CELLS, INVARIANT, *HIDDEN) if other in needs))
            extract = from_shared_encoder if frozen_encoder and shares_encoder(model, views) else cached_features
            sets[name] = extract(model, views, features, world, workers=workers)
    return sets


def _finite(value: float) -> float | None:
    """JSON has no NaN. R^2 is undefined where the targets never vary."""
    return value if math.isfinite(value) else None
