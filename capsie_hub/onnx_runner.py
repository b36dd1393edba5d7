"""Runs an ONNX export. `write_onnx` joins this module and those that it imports into one script without PyTorch."""

import argparse
import json
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

from capsie_hub.images.cropping import cut_windows, find_objects
from capsie_hub.images.fit import DETAIL, detailed_square, fit_image
from capsie_hub.images.read import ImageSource, read_image

Outputs = dict[str, np.ndarray]


class ExportedModel:
    """The files that `capsie export-onnx` wrote into a folder. Each call takes one picture, or one pair."""

    def __init__(self, folder: str | Path = Path(__file__).parent, providers: Sequence[str] | None = None) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3  # errors only; its warnings concern the folding of constants

        def load(name: str) -> onnxruntime.InferenceSession:
            return onnxruntime.InferenceSession(Path(folder, name), options, providers)

        names = {path.name for path in Path(folder).iterdir()}
        self._views = load("views.onnx" if "views.onnx" in names else "model.onnx")
        self._masks = load("masks.onnx") if "masks.onnx" in names else None
        self._rotation = load("rotation.onnx") if "rotation.onnx" in names else None
        self.config = json.loads(self._views.get_modelmeta().custom_metadata_map["capsie_config"])

    def encode(self, image: ImageSource) -> Outputs:
        """The `embedding`, `activations` and `poses` of the whole picture, each with a batch axis of one."""
        return self.extract(image, crop=False)

    def extract(self, image: ImageSource, *, crop: bool = True) -> Outputs:
        """The same for `relative_rotation`, after cropping to the object if the model can."""
        size, resize = self.config["image_size"], self.config["resize"]
        picture = read_image(image, min_size=DETAIL * size if resize == "pad" else None)
        if crop and (masks := self._masks):
            squares = [Image.fromarray(detailed_square(picture, size, resize))]
            look_size = masks.get_inputs()[0].shape[1]
            windows = find_objects(squares, look_size, lambda pixels: masks.run(None, {"pixels": pixels})[0])
            pixels = cut_windows(squares, windows, size)
        else:
            pixels = fit_image(picture, size, resize)[None]
        names = [output.name for output in self._views.get_outputs()]
        return dict(zip(names, self._views.run(None, {"pixels": pixels}), strict=True))

    def relative_rotation(self, a: ImageSource | Outputs, b: ImageSource | Outputs) -> tuple[np.ndarray, float]:
        """The xyzw quaternion from view a to view b, and its uncertainty in degrees. Give pictures or `extract`s."""
        if self._rotation is None:
            raise ValueError("There is no rotation.onnx. Export a model that predicts rotations.")
        inputs: Outputs = {}
        for side, view in (("a", a), ("b", b)):
            outputs = view if isinstance(view, dict) else self.extract(view)
            inputs |= {f"{name}_{side}": values for name, values in outputs.items()}
        needed = {one.name: inputs[one.name] for one in self._rotation.get_inputs()}
        rotation, uncertainty = self._rotation.run(["rotation", "uncertainty"], needed)
        return rotation[0], float(uncertainty[0])


def main() -> None:
    parser = argparse.ArgumentParser(description="Print the rotation between two views of an object, as JSON.")
    parser.add_argument("before")
    parser.add_argument("after")
    arguments = parser.parse_args()
    try:
        quaternion, uncertainty = ExportedModel().relative_rotation(arguments.before, arguments.after)
    except (ValueError, OSError) as error:
        parser.exit(1, f"{error}\n")
    degrees = math.degrees(2 * math.acos(min(quaternion[3], 1)))
    print(json.dumps({"quaternion": quaternion.tolist(), "degrees": degrees, "uncertainty": uncertainty}))


if __name__ == "__main__":
    main()
