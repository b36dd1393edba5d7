"""What a run reports: a progress bar, JSON Lines, a picture of the curves and, if asked, TensorBoard."""

import json
import math
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from tqdm import tqdm

from capsie_hub.errors import CapsIEError
from capsie_hub.store.files import atomic_path, write_text

LOG_NAME = "metrics.jsonl"
CURVES_NAME = "curves.png"


class RunLog:
    """A record is one line: {"step": ..., name: value, ...}. Held-out scores are named val/..."""

    def __init__(self, folder: Path, step: int, steps: int, *, tensorboard: bool = False) -> None:
        self.path = folder / LOG_NAME
        # Steps after the saved state are about to be taken again. A run that starts anew also scores its start anew.
        self.records = [record for record in read_records(self.path) if step and record["step"] <= step]
        write_text(self.path, "".join(json.dumps(record) + "\n" for record in self.records))
        self.board = _open_tensorboard(folder / "tensorboard", step) if tensorboard else None
        interval = 0.5 if sys.stderr.isatty() else 15  # a cluster's log file keeps every redraw
        self.bar = tqdm(total=steps, initial=step, unit="step", mininterval=interval, maxinterval=60, smoothing=0.05)

    def record(self, step: int, values: dict[str, float]) -> None:
        self.records.append({"step": step, **values})
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(self.records[-1]) + "\n")
        if self.board is not None:
            for name, value in values.items():
                self.board.add_scalar(name, value, step)
        if "loss" in values:
            self.bar.set_postfix_str(f"loss {values['loss']:.3f}, {values['images_per_second']:.0f} images/s", False)

    def draw_curves(self) -> None:
        from matplotlib.figure import Figure

        curves = defaultdict(list)
        for record in self.records:
            for name in record.keys() - {"step"}:
                curves[name].append((record["step"], record[name]))
        columns = 4
        rows = max(1, math.ceil(len(curves) / columns))
        figure = Figure(figsize=(3.2 * columns, 2.2 * rows), layout="constrained")
        for place, name in enumerate(sorted(curves, key=lambda name: (name != "loss", "/" not in name, name)), 1):
            axes = figure.add_subplot(rows, columns, place, title=name, xlabel="step")
            axes.plot(*zip(*curves[name], strict=True), marker="." if len(curves[name]) < 30 else None)
        with atomic_path(self.path.with_name(CURVES_NAME)) as partial:
            figure.savefig(partial, dpi=80)

    def close(self) -> None:
        self.bar.close()
        if self.board is not None:
            self.board.close()


def read_records(path: Path) -> list[dict[str, Any]]:
    lines = path.read_text(encoding="utf-8").splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("}\n")]  # a kill can cut the last line short


def _open_tensorboard(folder: Path, step: int) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise CapsIEError("--tensorboard needs TensorBoard. Run `pip install tensorboard`.") from None
    return SummaryWriter(folder, purge_step=step + 1)
