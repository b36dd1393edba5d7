"""`capsie export-onnx`"""

from pathlib import Path


def export_onnx(model: str, folder: Path, /, *, overwrite: bool = False) -> None:
    """Write a model for ONNX Runtime, with a script that finds embeddings and rotations without PyTorch.

    Args:
        model: A zoo name, a folder or a Hub id.
        folder: Where the graphs and capsie_onnx.py go.
        overwrite: Replace those files if they exist.
    """
    from capsie_hub.model import CapsIE
    from capsie_hub.onnx_export import write_onnx

    for path in write_onnx(CapsIE.from_pretrained(model), folder, overwrite=overwrite):
        print(f"Wrote {path} ({path.stat().st_size / 1e6:.2f} MB)")
