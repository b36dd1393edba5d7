"""The triangles and the vertex attributes of one glTF primitive."""

import DracoPy
import numpy as np

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh.formats.common.polygons import split_runs
from capsie_hub.mesh.formats.gltf.document import Document, Json, extension

TRIANGLES, STRIP, FAN = 4, 5, 6
DRACO = "KHR_draco_mesh_compression"


def face_count(document: Document, primitive: Json) -> int:
    """Without reading any data. Points and lines have none."""
    if "POSITION" not in primitive["attributes"]:
        return 0
    corners = document.count(primitive.get("indices", primitive["attributes"]["POSITION"]))
    counts = {TRIANGLES: corners // 3, STRIP: corners - 2, FAN: corners - 2}
    return max(counts.get(primitive.get("mode", TRIANGLES), 0), 0)


class Primitive:
    """Holds only the vertices that its faces use, since many primitives may share one long accessor."""

    def __init__(self, document: Document, primitive: Json, morph_weights: tuple[float, ...]) -> None:
        self.document = document
        self.json = primitive
        self._morphs = list(zip(morph_weights, primitive.get("targets", ()), strict=False))
        self._decoded: dict[str, np.ndarray] = {}
        draco = extension(primitive, DRACO)
        self.rows, faces = np.unique((self._decode(draco) if draco else self._faces()).ravel(), return_inverse=True)
        self.faces = faces.reshape(-1, 3)

    def attribute(self, name: str) -> np.ndarray | None:
        """With the morph targets applied."""
        if name not in self.json["attributes"]:
            return None
        values = self.document.floats(self.json["attributes"][name], self.rows, self._decoded.get(name))
        for weight, target in self._morphs:
            if weight and name in target:
                change = self.document.floats(target[name], self.rows)
                values[:, : change.shape[1]] += weight * change[:, : values.shape[1]]
        return values

    def _faces(self) -> np.ndarray:
        if "indices" in self.json:
            corners = self.document.stored(self.json["indices"])[:, 0].astype(np.int64)
        else:
            corners = np.arange(self.document.count(self.json["attributes"]["POSITION"]))
        mode = self.json.get("mode", TRIANGLES)
        if mode == TRIANGLES:
            return corners[: len(corners) // 3 * 3].reshape(-1, 3)
        return corners[split_runs(np.array([len(corners)]), as_strips=mode == STRIP)]

    def _decode(self, draco: Json) -> np.ndarray:
        try:
            mesh = DracoPy.decode(bytes(self.document.view(draco["bufferView"])))
        except (DracoPy.FileTypeException, DracoPy.EncodingFailedException, ValueError) as error:
            raise CapsIEError(f"its Draco data is damaged ({error}). Export it again.") from error
        for name, identifier in draco["attributes"].items():
            self._decoded[name] = mesh.get_attribute_by_unique_id(identifier)["data"]
        return np.asarray(mesh.faces, np.int64)
