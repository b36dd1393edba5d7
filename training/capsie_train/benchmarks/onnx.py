"""An exported model's speed under ONNX Runtime, beside PyTorch's."""

import tempfile
from functools import partial

import numpy as np
import torch

from capsie_hub import CapsIE, CapsIEError
from capsie_hub.onnx_export import write_onnx
from capsie_train.benchmarks.measure import printed, timed


def benchmark_onnx(*, model: str = "capsie-32", batch_size: int = 64, repeats: int = 10) -> dict[str, float]:
    """Time both on the CPU with equally many threads, from pixels to all outputs, for one image and for a batch.

    Args:
        model: A zoo name, a folder or a Hub id.
        batch_size: Images in the batch.
        repeats: Timed passes, of which the median counts.
    """
    try:
        import onnxruntime
    except ImportError:
        raise CapsIEError("This benchmark needs ONNX Runtime. Run: pip install onnxruntime") from None
    if min(batch_size, repeats) < 1:
        raise CapsIEError("batch_size and repeats must be at least 1.")
    loaded = CapsIE.from_pretrained(model)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        path = write_onnx(loaded, folder)[0]
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    size = loaded.config.image_size
    pixels = np.random.default_rng(0).integers(0, 256, (batch_size, size, size, 3), dtype=np.uint8)
    figures: dict[str, float] = {"threads": torch.get_num_threads()}
    for count in sorted({1, batch_size}):
        runs = {
            "PyTorch": partial(loaded.encode, pixels[:count], batch_size=count),
            "ONNX Runtime": partial(session.run, None, {"pixels": pixels[:count]}),
        }
        for name, run in runs.items():
            run()  # warms up
            figures[f"{name}, batch {count}, images/s"] = count / timed(run, repeats)[1]
    expected = [values.numpy() for values in loaded.encode(pixels) if values is not None]
    pairs = zip(session.run(None, {"pixels": pixels}), expected, strict=True)
    figures["largest difference"] = max(float(np.abs(found - wanted).max()) for found, wanted in pairs)
    return printed(figures)
