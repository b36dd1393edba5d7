"""Writing a model as ONNX, to run where there is no PyTorch."""

import copy
import importlib.util
import json
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from capsie_hub.errors import CapsIEError
from capsie_hub.model import CapsIE, Encoding
from capsie_hub.store.files import atomic_path, refuse_existing

VERSION_KEY = "capsie_format_version"
OPSET = 18
FORMAT_VERSION = 1
MAX_BYTES = 2_000_000_000  # what one ONNX file can hold


class _FromPixels(nn.Module):
    def __init__(self, model: CapsIE) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        batch = (pixels.permute(0, 3, 1, 2).float() - self.model.pixel_mean) / self.model.pixel_std
        return tuple(output for output in self.model(batch) if output is not None)


class _FromAnyQuaternion(nn.Module):
    def __init__(self, predictor: nn.Module) -> None:
        super().__init__()
        self.predictor = predictor

    def forward(self, poses: Tensor, quaternions: Tensor) -> Tensor:
        return self.predictor(poses, nn.functional.normalize(quaternions))


def write_onnx(model: CapsIE, folder: str | Path, *, overwrite: bool = False) -> list[Path]:
    """Write model.onnx and, if the model has a predictor, predictor.onnx. Returns their paths."""
    if not all(importlib.util.find_spec(package) for package in ("onnx", "onnxscript")):
        raise CapsIEError("Exporting needs two more packages. Run: pip install onnx onnxscript")
    if 4 * sum(parameter.numel() for parameter in model.parameters()) > MAX_BYTES:
        raise CapsIEError("This model's weights are over the 2 GB that an ONNX file holds. Export a smaller one.")
    model = copy.deepcopy(model).to("cpu", torch.float32).eval()
    size = model.config.image_size
    pixels = torch.zeros(2, size, size, 3, dtype=torch.uint8)  # the exporter would take a batch of 1 for fixed
    example = model.encode(pixels)
    outputs = [name for name in Encoding._fields if getattr(example, name) is not None]
    graphs: dict[str, tuple[nn.Module, dict[str, Tensor], list[str]]] = {
        "model.onnx": (_FromPixels(model), {"pixels": pixels}, outputs)
    }
    if model.predictor is not None:
        inputs = {"poses": example.poses, "quaternions": torch.ones(2, 4)}
        graphs["predictor.onnx"] = (_FromAnyQuaternion(model.predictor), inputs, ["predicted"])

    folder = Path(folder).expanduser()
    paths = [folder / name for name in graphs]
    predictor_path = folder / "predictor.onnx"
    for path in (*paths, predictor_path):
        if not overwrite:
            refuse_existing(path)
        if path.is_file() and VERSION_KEY.encode() not in path.read_bytes():
            raise FileExistsError(f"{path} is no export of a CapsIE model, so it is kept. Choose another folder.")
    metadata = {VERSION_KEY: str(FORMAT_VERSION), "capsie_config": json.dumps(model.config.to_dict())}
    with ExitStack() as written:  # neither file appears until both are complete, and model.onnx's lock covers both
        for path in paths:
            _export(*graphs[path.name], metadata, written.enter_context(atomic_path(path, overwrite=overwrite)))
        if predictor_path not in paths:  # an earlier model's would pass for this one's
            predictor_path.unlink(missing_ok=True)
    return paths


def _export(
    module: nn.Module, inputs: Mapping[str, Tensor], outputs: Sequence[str], metadata: Mapping[str, str], path: Path
) -> None:
    batch = torch.export.Dim("batch")
    with _quiet_exporter(), torch.no_grad():
        program = torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes={name: {0: batch} for name in inputs},
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props.update(metadata)
    program.save(path, external_data=False)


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
