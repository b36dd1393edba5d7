"""Writing a model as ONNX, to run where there is no PyTorch."""

import copy
import importlib.util
import json
import logging
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from capsie_hub.errors import CapsIEError
from capsie_hub.matching.features import ViewFeatures, view_outputs
from capsie_hub.matching.relative import match_pairs
from capsie_hub.matching.running import foreground, mask_model
from capsie_hub.model import CapsIE
from capsie_hub.store.files import atomic_path, refuse_existing

VERSION_KEY = "capsie_format_version"
OPSET = 18
FORMAT_VERSION = 1
MAX_BYTES = 2_000_000_000  # what one ONNX file can hold
SCRIPT = "capsie_onnx.py"
FILES = ("model.onnx", "views.onnx", "masks.onnx", "predictor.onnx", "rotation.onnx", SCRIPT)
SCRIPT_MODULES = ("images/arrays", "images/colours", "images/read", "images/fit", "images/cropping", "onnx_runner")
SCRIPT_HEAD = f'''"""Runs the CapsIE model in this folder, with only onnxruntime, NumPy and Pillow.

    python {SCRIPT} before.jpg after.jpg

In Python, use `ExportedModel`, at the end of this file. The rest reads and crops pictures as CapsIE does.
"""

# {VERSION_KEY}: {FORMAT_VERSION}
'''


class _Graph(nn.Module):
    """A function of a model's layers, as the module that the exporter wants."""

    def __init__(self, model: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.model = model
        self.function = function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(self.model, *inputs)


def write_onnx(model: CapsIE, folder: str | Path, *, overwrite: bool = False) -> list[Path]:
    """Write model.onnx, the graphs for cropping and rotations that the model has, and the script that runs them."""
    if not all(importlib.util.find_spec(package) for package in ("onnx", "onnxscript")):
        raise CapsIEError("Exporting needs two more packages. Run: pip install onnx onnxscript")
    if 4 * sum(parameter.numel() for parameter in model.parameters()) > MAX_BYTES:
        raise CapsIEError("This model's weights are over the 2 GB that an ONNX file holds. Export a smaller one.")
    folder = Path(folder).expanduser()
    for path in (folder / name for name in FILES):
        if not overwrite:
            refuse_existing(path)
        if path.is_file() and VERSION_KEY.encode() not in path.read_bytes():
            raise FileExistsError(f"{path} is no export of a CapsIE model, so it is kept. Choose another folder.")
    paths = []
    with ExitStack() as written:  # no file appears until all are complete, and model.onnx's lock covers them all
        for name, content in _contents(copy.deepcopy(model).to("cpu", torch.float32).eval()):
            written.enter_context(atomic_path(folder / name, overwrite=overwrite)).write_bytes(content)
            paths.append(folder / name)
        for path in {folder / name for name in FILES} - set(paths):  # an earlier model's would pass for this one's
            path.unlink(missing_ok=True)
    return paths


def _contents(model: CapsIE) -> Iterator[tuple[str, bytes]]:
    metadata = {VERSION_KEY: str(FORMAT_VERSION), "capsie_config": json.dumps(model.config.to_dict())}
    pixels = _blank_pixels(model.config.image_size)
    views = model.extract(pixels, crop=False)
    outputs = [name for name in ("embedding", "activations", "poses") if getattr(views, name) is not None]
    outputs += ["cells"] if model.config.pair_layers else []

    def extract(model: CapsIE, pixels: Tensor) -> list[Tensor]:
        found = view_outputs(model, _normalised(model, pixels))
        return [values for values in found if values is not None][: len(outputs)]

    graph = _export(_Graph(model, extract), {"pixels": pixels}, outputs, metadata)
    with_cells = graph.SerializeToString() if "cells" in outputs else None
    if with_cells:  # programs unpack the outputs of model.onnx, so it keeps its three
        graph.graph.output.pop()
    yield "model.onnx", graph.SerializeToString()
    if with_cells:
        yield "views.onnx", with_cells

    if model.projector.finds_object:
        finder, size = mask_model(model)
        find = _Graph(finder, lambda model, pixels: foreground(model, _normalised(model, pixels)))
        yield "masks.onnx", _export(find, {"pixels": _blank_pixels(size)}, ["masks"], metadata).SerializeToString()
    if model.predictor is not None:
        predict = _Graph(model.predictor, lambda layer, poses, turns: layer(poses, nn.functional.normalize(turns)))
        inputs = {"poses": views.poses, "quaternions": torch.ones(2, 4)}
        yield "predictor.onnx", _export(predict, inputs, ["predicted"], metadata).SerializeToString()

        model.relative_rotation(views, views)  # makes the search's tables, which must not be traced
        names = ("poses", "activations", "cells") if model.config.pair_layers else ("poses",)
        inputs = {f"{name}_{side}": getattr(views[0], name) for name in names for side in "ab"}
        graph = _export(_Graph(model, _match), inputs, ["rotation", "score", "uncertainty"], metadata)
        yield "rotation.onnx", graph.SerializeToString()
    yield SCRIPT, _script().encode()


def _blank_pixels(size: int) -> Tensor:
    return torch.zeros(2, size, size, 3, dtype=torch.uint8)


def _normalised(model: CapsIE, pixels: Tensor) -> Tensor:
    return (pixels.permute(0, 3, 1, 2).float() - model.pixel_mean) / model.pixel_std


def _match(model: CapsIE, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The inputs alternate between the two views: poses, and for a pair stage activations and cells."""
    sides = ((*inputs[side::2], None, None)[:3] for side in (0, 1))
    a, b = (ViewFeatures(cast(Tensor, poses), activations, poses, cells) for poses, activations, cells in sides)
    rotations, scores, uncertainty = match_pairs(model, a, b, modes=1)
    return rotations[:, 0], scores[:, 0], uncertainty


def _script() -> str:
    """The package's own code for pictures, so that the script reads and crops them exactly as the library does."""
    source = "\n".join((Path(__file__).parent / f"{name}.py").read_text(encoding="utf-8") for name in SCRIPT_MODULES)
    source = source.replace(" | torch.Tensor", "").replace("CapsIEError", "ValueError")
    statement = re.compile(r"(?m)^(?:import|from) .*\n")
    imports = sorted({line for line in statement.findall(source) if not re.search("capsie_hub|torch", line)})
    body = re.sub(r'(?m)^"""(.*)"""\n+', r"\n# \1\n\n", statement.sub("", source))
    return f"{SCRIPT_HEAD}\n{''.join(imports)}\n{body}"


def _export(module: _Graph, inputs: Mapping[str, Tensor], outputs: Sequence[str], metadata: Mapping[str, str]) -> Any:
    """An ONNX ModelProto. Example inputs of one row give a graph for one row, and those of two a graph for any."""
    batch = torch.export.Dim("batch")
    with _quiet_exporter(), torch.no_grad():
        program = torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=(tuple({0: batch} if len(values) > 1 else None for values in inputs.values()),),
            opset_version=OPSET,
            dynamo=True,
            optimize="pixels" in inputs,  # slow for the search's many small nodes, and the runtime does it anyway
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props.update(metadata)
    return program.model_proto


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """The exporter's warnings concern its own internals."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
