"""The whole evaluation, from a model and data to its results."""

import logging
import math
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from capsie_hub import CapsIE, CapsIEError
from capsie_hub.layers.projector import CAPSULE_GRID, CELLS, HIDDEN
from capsie_hub.probe.features import INVARIANT
from capsie_train.data.loading import default_workers
from capsie_train.data.readers import listed_photographs
from capsie_train.distributed import World, join_world
from capsie_train.evaluation.features.cache import cached_features, from_shared_encoder, model_key, shares_encoder
from capsie_train.evaluation.features.extraction import VECTORS, Features
from capsie_train.evaluation.metrics import Unsupported
from capsie_train.evaluation.options import PRESETS, Options
from capsie_train.evaluation.pictures import draw_pictures
from capsie_train.evaluation.rivals import RIVAL_SIZE, score_rivals
from capsie_train.evaluation.sets.inputs import Inputs, open_inputs, open_photographs
from capsie_train.evaluation.subjects import load_subject
from capsie_train.evaluation.tasks.invariance import collapse_warnings
from capsie_train.evaluation.tasks.table import PRINTED_TASK, ROLES_TASK, Evaluation, Task, lacking_in, select_tasks

FORMAT_VERSION = 1

logger = logging.getLogger(__name__)


def evaluate_model(
    model: CapsIE | str | Path,
    data: Sequence[str | Path] | str | Path = (),
    *,
    pictures: str | Path | None = None,
    device: str = "auto",
    workers: int | None = 0,
    frozen_encoder: bool = False,
    **flags: Any,
) -> dict[str, Any]:
    """`results["scores"][task][metric]`, the same in `results["chance"]`, and `results["skipped"][task]`: the reason.

    `flags` are the fields of `Options`, and `pictures` is the folder to draw into. Under torchrun every rank must call
    this, and all but the first get an empty dict. `workers=None` chooses as `capsie-train evaluate` does; a script that
    uses workers needs an `if __name__ == "__main__"` guard. `frozen_encoder` saves time where several models have
    the same encoder, by caching its own features too.
    """
    sources: Any = (data,) if isinstance(data, str | os.PathLike) else tuple(data)
    flags["photographs"] = flags.get("photographs") or next(filter(listed_photographs, sources), None)
    options = Options(data=sources, **flags)
    _check(options, workers)
    with join_world(device) as world:
        with world.first_rank_first():
            subject = load_subject(model, options.image_size, world.device)
            if options.crop is None:
                options = replace(options, crop=bool(options.photographs) and subject.projector.finds_object)
            elif options.crop and not subject.projector.finds_object:
                raise CapsIEError("This model cannot crop. Leave --crop out, or use one like capsie-32.v2.")
            chosen = select_tasks(subject, options.tasks, options.skip)
            inputs = open_inputs(subject, options)
        for name, need in ((PRINTED_TASK, "printed"), (ROLES_TASK, "roles")):
            if need in inputs.lacking and name not in options.tasks:
                chosen.pop(name, None)
        lacking = lacking_in(subject) | inputs.lacking
        reasons = {name: [lacking[need] for need in task.needs if need in lacking] for name, task in chosen.items()}
        possible = {name: task for name, task in chosen.items() if not reasons[name]}
        workers = 0 if options.crop else workers  # cropping runs the model
        sets = _extract(subject, inputs, possible, world, workers, frozen_encoder)
    if not world.is_first:
        return {}

    evaluation = Evaluation(subject, PRESETS[options.preset], sets, inputs)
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
    conditions = {"source": str(options.photographs), "split": options.photograph_split, "left_out": inputs.left_out}
    conditions |= {"gallery": options.gallery_view, "references": options.references, "crop": options.crop}
    for_rivals = open_photographs(subject, options, RIVAL_SIZE)[0] if options.rivals else None
    unseen = sets.get("val") or sets.get("photographs")
    return {
        "format": "capsie-evaluation",
        "format_version": FORMAT_VERSION,
        "model": {"source": None if model is subject else subject.name or str(model), "key": model_key(subject)},
        "data": [str(source) for source in sources],
        "up": options.up,
        "photographs": options.photographs and conditions,
        "preset": {"name": options.preset, **asdict(evaluation.preset)},
        "sets": {name: inputs.sizes[name] | {"fingerprint": sets[name].views.fingerprint} for name in sets},
        "scores": scores,
        "chance": chance,
        "rivals": score_rivals(for_rivals, inputs.gallery_views) if for_rivals else {},
        "skipped": {name: found[0] for name, found in reasons.items() if found},
        "warnings": collapse_warnings(unseen) if unseen else [],
        "pictures": draw_pictures(evaluation, unseen, Path(pictures)) if pictures and unseen else [],
    }


def _check(options: Options, workers: int | None) -> None:
    if not (options.data or options.photographs or options.print_photographs):
        raise CapsIEError("No data was given. Pass --data with a folder or 'builtin', or --photographs.")
    if options.preset not in PRESETS:
        raise CapsIEError(f"There is no preset {options.preset!r}. Choose from: {', '.join(PRESETS)}.")
    if workers is not None and workers < 0:
        raise CapsIEError(f"workers is {workers}. Give 0 or more.")
    for name in ("rivals", "crop", "gallery_view", "references"):
        if getattr(options, name) and not options.photographs:
            flag = name.replace("_", "-")
            raise CapsIEError(f"--{flag} applies to photographs. Name a folder with a views.csv in --photographs.")
    if options.photograph_split and not options.photographs:
        logger.warning("--photograph-split has no effect: no photographs were given.")
    if options.references is not None and options.references < 1:
        raise CapsIEError(f"--references is {options.references}. Give 1 or more.")


def _extract(
    model: CapsIE, inputs: Inputs, tasks: dict[str, Task], world: World, workers: int | None, frozen_encoder: bool
) -> dict[str, Features]:
    """All the vectors, so that a later evaluation finds them cached; the others only if a task reads them."""
    workers = default_workers(model.device) if workers is None else workers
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
