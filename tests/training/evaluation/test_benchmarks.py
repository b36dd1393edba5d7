import gc
import math
import platform
import re
import runpy
import sys
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from capsie_hub import CapsIE, Gallery
from capsie_hub.images import read_image
from capsie_hub.layers.routing import SelfRouting
from capsie_hub.mesh import load_mesh, render
from capsie_hub.pose.sample import load_pose_sample
from capsie_train.benchmarks import measure, pose, scaling, speed
from capsie_train.benchmarks.measure import Cost, cost
from capsie_train.cli import main
from helpers.tiny import tiny_model


@pytest.fixture(autouse=True)
def skip_collecting(monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda: 0)  # each pass takes longer than the work measured here


def record_calls(monkeypatch, owner, name, describe):
    calls = []
    original = getattr(owner, name)

    def recorded(*args, **kwargs):
        calls.append(describe(*args, **kwargs))
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, recorded)
    return calls


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's peak is measured")
def test_peak_memory_counts_what_was_freed_again():
    assert 0.09 < cost(lambda: torch.ones(25_000_000).sum(), torch.device("cpu")).gigabytes < 0.2


def test_speed_runs_every_comparison_on_one_encoder_and_prints_its_ratios(capsys, monkeypatch):
    def side_by_side(works, device, repeats):
        for work in works.values():
            work()
        return {name: Cost(2.0 * number, 0.5) for number, name in enumerate(works, 1)}

    small = tiny_model()
    monkeypatch.setattr(speed, "ENCODER", "test_resnet")
    monkeypatch.setattr(speed, "side_by_side", side_by_side)
    monkeypatch.setattr(CapsIE, "from_pretrained", lambda name: small)
    encoders = record_calls(monkeypatch, speed.timm, "create_model", lambda name, **_: name)
    main(["benchmark", "--images", "4", "--size", "32", "--repeats", "1", "--device", "cpu"])
    rows = dict(re.findall(r"(?m)^  (\S.*?)  +(\d.*)", capsys.readouterr().out))
    assert set(encoders) == {"test_resnet"}
    assert rows["ours"].split() == rows["our encoder alone"].split() == ["4.000", "0.50", "2.00", "0.50"]
    assert rows["32 capsules, plain, fp32"] == rows["poses(precision='fast')"] != rows["64 capsules"]


def test_our_encoder_alone_takes_the_path_of_poses(monkeypatch):
    model = tiny_model()
    passes = record_calls(monkeypatch, CapsIE, "features", lambda _, batch, **how: (batch.shape, batch.stride(), how))
    works = speed._inference_works(model, 4)
    works["our encoder alone"]()
    works["poses(precision='full')"]()
    assert len(passes) == 2 and passes[0] == passes[1]


def test_the_bare_backbone_runs_only_the_blocks_that_poses_does(monkeypatch):
    model = tiny_model(encoder="test_vit", blocks=(1, 2))
    blocks = record_calls(monkeypatch, type(model.encoder.blocks[0]), "forward", lambda *_, **__: None)
    for work in speed._inference_works(model, 4).values():
        blocks.clear()
        work()
        assert len(blocks) == 2 < len(model.encoder.blocks)


def test_scaling_measures_each_work_at_ten_times_its_size(monkeypatch):
    def size_of(work, device):
        sizes.clear()
        work()
        return Cost(max(sizes), 0.0)

    sizes = []
    monkeypatch.setattr(scaling, "SelfRouting", lambda *_: SelfRouting(4, 2))
    monkeypatch.setattr(scaling, "cost", size_of)
    record_calls(monkeypatch, SelfRouting, "forward", lambda _, activations, poses: sizes.append(len(poses)))
    record_calls(monkeypatch, Gallery, "search", lambda searched, queries: sizes.append(len(searched)))
    record_calls(monkeypatch, CapsIE, "embed", lambda _, folder: sizes.append(len(list(folder.iterdir()))))
    results = scaling.benchmark_scaling(batch=1, entries=10, files=2)
    measured = {name: [size for size, _ in costs] for name, costs in results.items()}
    assert measured == {"routing": [1, 10], "gallery": [10, 100], "folder": [2, 20]}


def test_the_gallery_benchmark_needs_no_unix_module(monkeypatch):
    monkeypatch.setitem(sys.modules, "resource", None)
    peak_gigabytes = runpy.run_path(measure.__file__)["peak_gigabytes"]
    monkeypatch.setattr(sys, "platform", "win32")
    assert math.isnan(peak_gigabytes())


def test_the_pose_benchmark_times_a_large_mesh_and_a_large_picture(monkeypatch, capsys):
    sample = load_pose_sample()
    calls = []

    class Recorder:
        def __init__(self, model, mesh, templates=None):
            self.mesh = mesh if templates else load_mesh(mesh)

        def estimate(self, image, box, intrinsics=None):
            calls.append((self.mesh, read_image(image).size, box, intrinsics))
            return SimpleNamespace(matrix=sample.pose)

    monkeypatch.setattr(pose, "PoseEstimator", Recorder)
    monkeypatch.setattr(CapsIE, "from_pretrained", lambda *args, **options: SimpleNamespace(device="cpu"))
    main(["benchmark", "pose", "--faces", "30000", "--megapixels", "1.2288", "--repeats", "1"])
    assert [(size[0], box is None) for _, size, box, _ in calls[1:]] == [
        (width, is_search) for width in (640, 1280, 640) for is_search in (False, True, True)
    ]
    _, _, box, intrinsics = calls[4]
    large = calls[-1][0]
    assert len(large.faces) >= 30_000
    drawn = Image.fromarray(render(large, sample.pose, intrinsics, (1280, 960)).mask)
    assert drawn.getbbox() == pytest.approx(box, abs=1)
    assert "1280 x 960" in capsys.readouterr().out
