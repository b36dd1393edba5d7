"""What a run leaves behind: its models and their validation scores."""

import json
from pathlib import Path

from tqdm import tqdm

from capsie_hub import CapsIE
from capsie_hub.store.files import write_text
from capsie_train.evaluation.monitor import TITLES, Monitor
from capsie_train.evaluation.sets.trained_objects import write_trained_objects
from capsie_train.run.export import models_in
from capsie_train.run.folder import SCORES_NAME
from capsie_train.run.logs import RunLog
from capsie_train.run.trainer import Trainer


def finish(trainer: Trainer, monitor: Monitor | None, log: RunLog, out: Path) -> None:
    log.bar.close()
    if trainer.step < trainer.steps:
        print(f"Stopped at step {trainer.step:,} and saved. The same command resumes.")
        return
    scores = {}
    for index, model in enumerate(models_in(trainer.state())):
        folder = out / ("model" if index == 0 else f"model-{model.config.capsules}")
        _save_once(model, folder)
        write_trained_objects(folder, trainer.inputs["trained_objects"])
        print(f"Model: {folder}")
        if monitor is not None:
            model.to(trainer.world.device)
            scores[folder.name] = validate(monitor, model, log if index == 0 else None, trainer.step, final=True)
    start = next((record for record in log.records if record["step"] == 0), {})  # only an adapted model has one
    final = scores.get("model", {})
    if shared := [name for name in TITLES if name in final and f"val/{name}" in start]:
        gains = (f"{TITLES[name]} {start[f'val/{name}']:.3f} to {final[name]:.3f}" for name in shared)
        print(f"From the starting model to the adapted one: {', '.join(gains)}")
    if scores:
        write_text(out / SCORES_NAME, json.dumps(scores, indent=2) + "\n")
    log.draw_curves()


def _save_once(model: CapsIE, folder: Path) -> None:
    """An export made on the way must neither be replaced unasked nor pass for the result."""
    if not (folder / "config.json").exists():
        model.save_pretrained(folder)
        return
    found = CapsIE.from_pretrained(folder).state_dict()
    final = model.state_dict()
    if found.keys() != final.keys() or not all(found[name].equal(final[name]) for name in final):
        raise FileExistsError(
            f"The run is finished and saved, but {folder} holds other weights than its final ones. "
            "Move that folder away, and repeat the command."
        )


def validate(monitor: Monitor, model: CapsIE, log: RunLog | None, step: int, *, final: bool) -> dict[str, float]:
    report = monitor.score(model, final=final)
    tqdm.write("\n".join([f"Step {step:,}: {report.summary}", *(f"Warning: {text}" for text in report.warnings)]))
    if log is not None:
        log.record(step, {f"val/{name}": value for name, value in report.scores.items()})
        if not final:
            log.draw_curves()
    return report.scores
