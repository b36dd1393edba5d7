"""Stand-ins for the authors' checkpoints, against outputs of the authors' own code.

reference/NAME.keys.json lists every entry of the state dict that their training saves, with a rule to fill it.
"""

import json
import zlib
from argparse import Namespace
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy.spatial.transform import Rotation

from capsie_hub import CapsIE, CapsIEError, Gallery
from capsie_hub.cli import main
from capsie_hub.commands.convert.checkpoints import convert_checkpoint
from capsie_hub.rotations import angle_between
from helpers.paths import REFERENCE

IMAGES = np.random.RandomState(0).randint(0, 256, (2, 16, 16, 3)).astype("uint8").repeat(16, 1).repeat(16, 2)
TURN = Rotation.from_euler("xyz", [40, -25, 70], degrees=True)


def rules(kind):
    return json.loads((REFERENCE / f"{kind}.keys.json").read_text())


def filled(key, rule):
    if ".evaluator." in key:  # large, and no part of the model
        return torch.zeros(1).expand(rule["shape"])
    noise = np.random.RandomState(zlib.crc32(key.encode())).uniform(-1, 1, rule["shape"])
    return torch.from_numpy(np.asarray(rule["offset"] + rule["scale"] * noise).astype(rule["dtype"]))


@cache
def backbone():
    return {key: filled(key, rule) for key, rule in rules("sie").items() if ".backbone." in key}


def hollow(kind):
    """The right keys and shapes in a small file."""
    return {key: torch.zeros(()).expand(rule["shape"]) for key, rule in rules(kind).items()}


@pytest.fixture(scope="module", params=["sie", "equicaps_3x3", "equicaps_4x4"])
def converted(request, tmp_path_factory):
    kind, folder = request.param, tmp_path_factory.mktemp("convert")
    weights = {key: backbone()[key] if key in backbone() else filled(key, rule) for key, rule in rules(kind).items()}
    saved = weights if kind == "equicaps_4x4" else {"epoch": 3, "model": weights, "optimizer": {"state": {}}}
    torch.save(saved, folder / "model.pth")
    main(["convert", str(folder / "model.pth"), str(folder / "model")])
    assert "model.pth" in (folder / "model/README.md").read_text()
    model = CapsIE.from_pretrained(folder / "model")
    for large in (folder / "model.pth", folder / "model" / "model.safetensors"):
        large.unlink()
    return model, model.encode(IMAGES), load_file(REFERENCE / f"{kind}.outputs.safetensors")


def test_outputs_match_the_authors(converted):
    model, encoding, expected = converted
    found = encoding._asdict()
    if model.config.projector == "split":
        assert encoding.activations is None
        found["invariant"], found["equivariant"] = model.projector(encoding.embedding[..., None, None])
        found["rotation"], found["predicted"] = (
            expected["rotation"],
            model.predict(encoding.poses, expected["rotation"]),
        )
        torch.testing.assert_close(encoding.poses, expected["equivariant"], atol=1e-4, rtol=0)
    for name, values in expected.items():
        torch.testing.assert_close(found[name], values, atol=1e-4, rtol=0)
    assert model.config.frame == "object"


def test_rotations_work_in_the_objects_frame(converted, monkeypatch):
    model, encoding, _ = converted
    turned = model.predict(encoding.poses, TURN)
    if model.config.projector == "capsule":
        matrix = torch.eye(model.config.pose_size)
        matrix[:3, :3] = torch.from_numpy(TURN.as_matrix())
        torch.testing.assert_close(turned, encoding.poses @ matrix)

    gallery = Gallery(model, encoding)
    gallery.add(encoding._replace(poses=turned))
    assert gallery.search(encoding, rotation=TURN, k=1).indices.flatten().tolist() == [2, 3]

    # No stand-in has learnt to follow a real turn, so the turned views' poses are given.
    if model.config.projector == "capsule":
        turned = turned * torch.linspace(0.1, 10, 32).view(32, 1, 1)
        torch.testing.assert_close(model.comparable(turned).norm(dim=(2, 3)), torch.ones(2, 32))
    found = model.relative_rotation(encoding, encoding._replace(poses=turned), modes=1)
    assert angle_between(found.rotations, torch.tensor(TURN.as_quat()).float()).max() < 0.5
    assert found.scores.min() > 0.999


def test_sizes_are_read_from_the_file(tmp_path):
    weights = {key.removeprefix("module."): value for key, value in hollow("equicaps_3x3").items()}
    for key, value in weights.items():
        if key.startswith("projector.") and value.ndim:
            shape = [{32: 2, 288: 18, 2048: 8}.get(size, size) for size in value.shape]
            weights[key] = torch.zeros(shape)
    torch.save(weights, tmp_path / "small.pth")
    config = convert_checkpoint(tmp_path / "small.pth").config
    assert (config.capsules, config.pose_size, config.image_size) == (2, 3, 64)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("sie", {"module.backbone.layer1.0.downsample.0.weight": None}, "missing: backbone.layer1.0.downsample.0"),
        ("sie", {"module.head.weight": torch.zeros(1)}, "extra: head.weight"),
        ("equicaps_3x3", {"module.projector.fc.b2": torch.zeros(3)}, r"wrong shape: projector.fc.b2 \(3,\)"),
        ("equicaps_3x3", {"module.projector.fc.W2": torch.zeros(8, 2, 25)}, "pose_size 3 or 4"),
        ("sie", {"module.backbone.conv1.weight": torch.full((64, 3, 7, 7), torch.nan)}, "conv1.weight .* NaN"),
    ],
)
def test_keys_that_do_not_fit_are_named(kind, changes, message, tmp_path):
    torch.save({key: value for key, value in (hollow(kind) | changes).items() if value is not None}, tmp_path / "a.pth")
    with pytest.raises(CapsIEError, match=message):
        convert_checkpoint(tmp_path / "a.pth")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"backbone.conv1.weight": torch.zeros(1), "fc.weight": torch.zeros(1)}, "has neither"),
        ({"conv1.weight": torch.zeros(1), "layer1.0.conv1.weight": torch.zeros(1)}, "Convert the model.pth"),
        ({"state_dict": {}, "epoch": 1}, "no state dict"),
        ({"model": {}, "args": Namespace()}, "could run code"),
        ([1], "no state dict"),
        (b"<html>Not Found</html>", "no PyTorch checkpoint"),
        (b"", "truncated"),
        (None, "No such file"),
    ],
)
def test_other_files_are_refused_in_one_line(content, message, tmp_path, capsys):
    path = tmp_path / "other.pth"
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif content is not None:
        torch.save(content, path)
    with pytest.raises(SystemExit):
        main(["convert", str(path), str(tmp_path / "model")])
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "model").exists()


def test_an_existing_model_is_kept(tmp_path, capsys):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(SystemExit):
        main(["convert", "any.pth", str(tmp_path)])
    assert "--overwrite" in capsys.readouterr().err
    assert (tmp_path / "config.json").read_text() == "mine"


def test_overwrite_spares_a_readme_that_is_no_converted_models(tmp_path, capsys):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(SystemExit):
        main(["convert", "any.pth", str(tmp_path), "--overwrite"])
    assert "not the card of a converted model" in capsys.readouterr().err
