"""The whole evaluation, from a model and data to its results."""

import logging
import math
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from torch import Tensor
from tqdm import tqdm

from capsie_hub import CapsIE, CapsIEError
from capsie_hub.layers.projector import CAPSULE_GRID, CELLS, HIDDEN
from capsie_hub.probe.features import INVARIANT
from capsie_train.data.sources import open_views
from capsie_train.data.views.view_set import Split, Up
from capsie_train.distributed import World, join_world
from capsie_train.evaluation.cache import cached_features, model_key
from capsie_train.evaluation.features import VECTORS, Features
from capsie_train.evaluation.frozen import from_shared_encoder, shares_encoder
from capsie_train.evaluation.inputs import Inputs, first_table, open_inputs
from capsie_train.evaluation.pictures import draw_pictures
from capsie_train.evaluation.presets import PRESETS, Preset
from capsie_train.evaluation.rivals import RIVAL_SIZE
from capsie_train.evaluation.subjects import load_subject
from capsie_train.evaluation.tasks.invariance import collapse_warnings
from capsie_train.evaluation.tasks.rival_scores import TaskScores, check_rivals_fit, score_rivals
from capsie_train.evaluation.tasks.scores import Unsupported
from capsie_train.evaluation.tasks.table import PRINTED_TASK, Evaluation, Task, lacking_in, select_tasks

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
    photograph_split: Split = "all",
    gallery_view: str | None = None,
    crop: bool = False,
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
    if rivals and photographs is None:
        raise CapsIEError("--rivals are scored on photographs. Name a folder of them in --photographs.")
    if crop and (photographs is None or rivals):
        raise CapsIEError(
            "--crop applies to --photographs, and not to --rivals, which find no object. Change the flags."
        )
    if photograph_split != "all" and photographs is None:
        logger.warning("--photograph-split has no effect: no photographs were given.")

    with join_world(device) as world:
        with world.first_rank_first():
            subject = load_subject(model, image_size, world.device)
            if crop and not subject.projector.finds_object:
                raise CapsIEError("This model cannot crop. Leave --crop out, or use capsie-dino-224.")
            chosen = select_tasks(subject, tasks, skip)
            inputs = open_inputs(
                subject, settings, data, up, photographs, photograph_split, gallery_view, print_photographs, crop
            )
        if rivals:
            check_rivals_fit(inputs.sets["photographs"])
        if print_photographs is None and not tasks:
            chosen.pop(PRINTED_TASK, None)
        lacking = lacking_in(subject) | inputs.lacking
        reasons = {name: [lacking[need] for need in task.needs if need in lacking] for name, task in chosen.items()}
        possible = {name: task for name, task in chosen.items() if not reasons[name]}
        workers = 0 if crop else workers  # cropping runs the model
        sets = _extract(subject, inputs, possible, world, workers, frozen_encoder)
    if not world.is_first:
        return {}

    evaluation = Evaluation(subject, settings, sets, inputs.gallery_views)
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
    unseen = sets.get("val") or sets.get("photographs")
    return {
        "format": "capsie-evaluation",
        "format_version": FORMAT_VERSION,
        "model": {"source": None if model is subject else subject.name or str(model), "key": model_key(subject)},
        "data": [str(source) for source in data],
        "up": up,
        "photographs": photographs
        and {"source": str(photographs), "split": photograph_split, "gallery": gallery_view, "crop": crop},
        "preset": {"name": preset if isinstance(preset, str) else "custom", **asdict(settings)},
        "sets": {name: inputs.sizes[name] | {"fingerprint": sets[name].views.fingerprint} for name in sets},
        "scores": scores,
        "chance": chance,
        "rivals": _score_rivals(photographs, photograph_split, inputs.gallery_views) if rivals else {},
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


def _score_rivals(photographs: Any, split: Split, gallery_views: Tensor) -> dict[str, TaskScores]:
    return score_rivals(open_views([photographs], split, image_size=RIVAL_SIZE), gallery_views)


def _finite(value: float) -> float | None:
    """JSON has no NaN. R^2 is undefined where the targets never vary."""
    return value if math.isfinite(value) else None
