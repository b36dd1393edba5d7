import json
import sys

import numpy as np
import pytest
import torch

from capsie_hub import CapsIEError, onnx_export
from capsie_hub.cli import main
from capsie_hub.onnx_export import write_onnx
from helpers.tiny import random_images, tiny_model

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("onnx")
    model = tiny_model(image_size=64, standardize_poses=True)
    main(["export-onnx", str(model.save_pretrained(folder / "model")), str(folder)])
    return model, folder


@pytest.mark.parametrize("count", [1, 5])
def test_the_model_matches_pytorch_at_any_batch_size(exported, count):
    model, folder = exported
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    pixels = random_images(count, 64)
    pixels[1:2] = 0
    outputs = session.run(["embedding", "activations", "poses"], {"pixels": pixels})
    for found, expected in zip(outputs, model.encode(pixels), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)
    assert json.loads(session.get_modelmeta().custom_metadata_map["capsie_config"])["frame"] == "camera"


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"encoder": "test_vit2"},
        {"encoder": "test_vit", "full_positions": True, "routed_activations": True, "pair_layers": 1},
    ],
)
def test_a_transformer_with_geometric_votes_matches_pytorch(settings, tmp_path):
    model = tiny_model(blocks=(1, 2), projector="geometric", projector_width=32, neck_layers=1, **settings)
    model.encoder.blocks = model.encoder.blocks[:3]  # each block takes seconds to export
    model.predictor = None
    pixels = random_images(3)
    outputs = onnxruntime.InferenceSession(write_onnx(model, tmp_path)[0]).run(None, {"pixels": pixels})
    for found, expected in zip(outputs, model.encode(pixels), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-3, rtol=0)


def assert_predicts_alike(model, path):
    poses = torch.randn(3, 4, 4, 4, generator=torch.Generator().manual_seed(0))
    quaternions = np.float32([[1, 2, 3, -4], [0, -1, 0, 0], [0.5, 0.5, 0.5, 0.5]])  # either sign, any length
    session = onnxruntime.InferenceSession(path)
    for count in (1, 3):
        (found,) = session.run(["predicted"], {"poses": poses[:count].numpy(), "quaternions": quaternions[:count]})
        np.testing.assert_allclose(found, model.predict(poses, quaternions)[:count], atol=1e-4, rtol=0)


def test_the_wigner_predictor_matches_pytorch(exported):
    model, folder = exported
    assert_predicts_alike(model, folder / "predictor.onnx")


def test_the_hypernetwork_matches_pytorch(tmp_path, monkeypatch):
    export = onnx_export._export

    def export_only_the_predictor(module, inputs, *rest):  # the encoder takes long, and is tested above
        if "poses" in inputs:
            export(module, inputs, *rest)

    monkeypatch.setattr(onnx_export, "_export", export_only_the_predictor)
    model = tiny_model(predictor="hypernetwork")
    assert_predicts_alike(model, write_onnx(model, tmp_path)[1])


def test_the_files_stand_alone_and_are_not_overwritten(exported):
    model, folder = exported
    assert sorted(path.name for path in folder.iterdir()) == ["model", "model.onnx", "predictor.onnx"]
    assert not any(b"capsie_hub/" in path.read_bytes() for path in folder.glob("*.onnx"))
    with pytest.raises(FileExistsError, match="overwrite"):
        write_onnx(model, folder)


def test_overwriting_leaves_no_predictor_of_an_earlier_model(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_export, "_export", lambda *args: args[-1].write_text(json.dumps(args[-2])))
    write_onnx(tiny_model(), tmp_path)
    write_onnx(tiny_model(predictor="none"), tmp_path, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


@pytest.mark.parametrize("name", ["model.onnx", "predictor.onnx"])
def test_overwriting_keeps_another_network(tmp_path, name):
    (tmp_path / name).write_bytes(b"a detector")
    with pytest.raises(FileExistsError, match="no export of a CapsIE model"):
        write_onnx(tiny_model(predictor="none"), tmp_path, overwrite=True)
    assert (tmp_path / name).read_bytes() == b"a detector"


def test_a_missing_exporter_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(CapsIEError, match="pip install onnx onnxscript"):
        write_onnx(tiny_model(), tmp_path)
