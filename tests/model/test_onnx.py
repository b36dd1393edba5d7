import io
import json
import runpy
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from capsie_hub import CapsIEError, onnx_export
from capsie_hub.cli import main
from capsie_hub.matching.running import foreground
from capsie_hub.onnx_export import write_onnx
from capsie_hub.rotations import angle_between
from helpers.tiny import random_images, short_search, tiny_model

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")
pytestmark = pytest.mark.slow
WITHOUT_TORCH = """
import runpy, sys
sys.modules.update(torch=None, capsie_hub=None, onnx=None, scipy=None)
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(scope="module", autouse=True)
def every_search_is_short():
    with short_search():
        yield


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A model that crops and has a pair stage. Each layer takes seconds to export, so it has few."""
    folder = tmp_path_factory.mktemp("onnx")
    model = tiny_model(
        encoder="test_vit",
        image_size=64,
        blocks=(1,),
        projector="geometric",
        projector_width=32,
        neck_layers=0,
        pair_layers=1,
        ranks_rotations=True,
    )
    model.encoder.blocks = model.encoder.blocks[:1]
    with torch.no_grad():
        model.projector.pairs.answer.normal_(std=0.1)
        model.projector.pairs.rank.normal_()
        model.projector.cells.weight[::72] *= 10  # sharper masks, in which some objects are found
        model.projector.cells.bias[::72] -= 3
    with mock.patch("capsie_hub.model.CapsIE.from_pretrained", return_value=model):
        main(["export-onnx", "model", str(folder)])
    return model, folder


@pytest.fixture(scope="module")
def script(exported):
    return runpy.run_path(str(exported[1] / "capsie_onnx.py"))["ExportedModel"]()


@pytest.mark.parametrize("count", [1, 5])
def test_the_model_matches_pytorch_at_any_batch_size(exported, count):
    model, folder = exported
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    pixels = random_images(count, 64)
    pixels[1:2] = 0
    for found, expected in zip(session.run(None, {"pixels": pixels}), model.encode(pixels), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-3, rtol=0)
    assert json.loads(session.get_modelmeta().custom_metadata_map["capsie_config"])["frame"] == "camera"


def test_the_script_crops_and_finds_the_rotations_of_pytorch(exported, script):
    model, _ = exported
    pictures = random_images(11, 96)[:, :80]
    views = model.extract(pictures)
    assert (views.boxes != model.extract(pictures, crop=False).boxes).any(), "no picture was cropped"
    expected = model.relative_rotation(views[:-1], views[1:], modes=1)
    extracted = [script.extract(picture) for picture in pictures]
    rotations, bounds = zip(*map(script.relative_rotation, extracted[:-1], extracted[1:]), strict=True)
    assert (angle_between(torch.tensor(np.stack(rotations)), expected.rotations[:, 0]) < 1).sum() >= 9
    assert (torch.tensor(bounds) - expected.uncertainty).abs().median() < 0.5


@pytest.mark.parametrize("form", ["cut-out", "16-bit grey"])
def test_the_script_reads_pictures_as_the_library_does(exported, script, form):
    pixels = random_images(1, 96)[0, :50]
    pixels = np.dstack([pixels, pixels[:, ::-1, 0]]) if form == "cut-out" else pixels[..., 0].astype(np.uint16) * 257
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    expected = exported[0].embed(file.getvalue())
    np.testing.assert_allclose(script.encode(file.getvalue())["embedding"], expected, atol=1e-4, rtol=0)


def test_the_script_runs_without_pytorch(exported, tmp_path):
    Image.fromarray(random_images(1)[0]).save(picture := tmp_path / "view.png")
    degrees = angle_between(exported[0].relative_rotation(picture, picture), torch.tensor([0.0, 0, 0, 1])).item()
    command = [sys.executable, "-c", WITHOUT_TORCH, exported[1] / "capsie_onnx.py", picture, picture]
    assert json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["degrees"] == pytest.approx(
        degrees, abs=1
    )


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


def without_exporting(monkeypatch, *kept):
    """Exports only the graphs that have one of the kept inputs or outputs."""
    export = onnx_export._export
    stand_in = mock.Mock(SerializeToString=onnx_export.VERSION_KEY.encode)
    monkeypatch.setattr(
        onnx_export, "_export", lambda *args: export(*args) if set(kept) & {*args[1], *args[2]} else stand_in
    )


def test_the_hypernetwork_and_its_rotations_match_pytorch(tmp_path, monkeypatch):
    without_exporting(monkeypatch, "poses", "poses_a")
    model = tiny_model(predictor="hypernetwork")
    write_onnx(model, tmp_path)
    assert_predicts_alike(model, tmp_path / "predictor.onnx")
    views = model.extract(random_images(2))
    inputs = {"poses_a": views[0].poses.numpy(), "poses_b": views[1].poses.numpy()}
    (found,) = onnxruntime.InferenceSession(tmp_path / "rotation.onnx").run(["rotation"], inputs)
    assert angle_between(torch.from_numpy(found), model.relative_rotation(views[0], views[1])) < 0.1


def test_a_cnn_of_several_stages_is_exported_with_the_papers_capsules(tmp_path, monkeypatch):
    without_exporting(monkeypatch, "pixels")
    model = tiny_model(blocks=(3, 4, 5), image_size=128)
    write_onnx(model, tmp_path)
    pixels = random_images(3, 128)
    (poses,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["poses"], {"pixels": pixels})
    np.testing.assert_allclose(poses, model.poses(pixels), atol=2e-3, rtol=0)


def test_a_cnn_of_several_stages_is_exported_at_the_smaller_size_of_its_masks(tmp_path, monkeypatch):
    without_exporting(monkeypatch, "masks")
    model = tiny_model(blocks=(3, 4, 5), image_size=128, projector="geometric", projector_width=32, neck_layers=0)
    write_onnx(model, tmp_path)
    small = random_images(3, 80)
    (masks,) = onnxruntime.InferenceSession(tmp_path / "masks.onnx").run(None, {"pixels": small})
    expected = foreground(model, model.normalize(torch.from_numpy(small))).detach()
    np.testing.assert_allclose(masks, expected, atol=1e-3, rtol=0)


def test_the_files_stand_alone_and_are_not_overwritten(exported):
    model, folder = exported
    assert {path.name for path in folder.iterdir()} == set(onnx_export.FILES)
    assert not any(b"capsie_hub/" in path.read_bytes() for path in folder.glob("*.onnx"))
    with pytest.raises(FileExistsError, match="overwrite"):
        write_onnx(model, folder)


def test_overwriting_leaves_no_graph_of_an_earlier_model(tmp_path, monkeypatch):
    without_exporting(monkeypatch)
    write_onnx(tiny_model(), tmp_path)
    write_onnx(tiny_model(predictor="none"), tmp_path, overwrite=True)
    assert {path.name for path in tmp_path.iterdir()} == {"model.onnx", "capsie_onnx.py"}


@pytest.mark.parametrize("name", ["model.onnx", "predictor.onnx", "capsie_onnx.py"])
def test_overwriting_keeps_another_network(tmp_path, name):
    (tmp_path / name).write_bytes(b"a detector")
    with pytest.raises(FileExistsError, match="no export of a CapsIE model"):
        write_onnx(tiny_model(predictor="none"), tmp_path, overwrite=True)
    assert (tmp_path / name).read_bytes() == b"a detector"


def test_a_missing_exporter_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(CapsIEError, match="pip install onnx onnxscript"):
        write_onnx(tiny_model(), tmp_path)
