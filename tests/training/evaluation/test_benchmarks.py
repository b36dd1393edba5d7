import gc
import platform
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from capsie_hub import CapsIE
from capsie_hub.images import read_image
from capsie_hub.layers.routing import SelfRouting
from capsie_hub.mesh import render
from capsie_hub.pose.sample import load_pose_sample
from capsie_train.benchmarks import gpu, pose, speed
from capsie_train.benchmarks.measure import cost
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


def test_speed_measures_every_comparison_and_prints_what_it_measured(capsys, monkeypatch):
    small = tiny_model()
    monkeypatch.setattr(speed, "ENCODER", "test_resnet")
    monkeypatch.setattr(CapsIE, "from_pretrained", lambda name: small)
    encoders = record_calls(monkeypatch, speed.timm, "create_model", lambda name, **_: name)
    results = speed.benchmark_speed(images=4, size=32, repeats=1, device="cpu")
    printed = [float(seconds) for seconds in re.findall(r"(?m)^  \S.*?  +(\d\S+)", capsys.readouterr().out)]
    assert [len(costs) for costs in results.values()] == [2, 4, 3, 3] and set(encoders) == {"test_resnet"}
    assert printed == pytest.approx([one.seconds for costs in results.values() for one in costs.values()], abs=6e-4)


def test_the_two_sides_of_the_step_comparison_take_the_same_steps(monkeypatch):
    monkeypatch.setattr(speed, "ENCODER", "test_resnet")
    recipe = replace(speed.paper_recipe(4, 32), precision="full")
    losses = []
    for plain in (False, True):
        step = speed.step_work(recipe, 8, torch.device("cpu"), plain=plain)
        losses.append([step()["loss"].item() for _ in range(2)])
    assert losses[0] == pytest.approx(losses[1], rel=1e-3) and losses[0][0] != losses[0][1]


def test_the_gpu_benchmark_halves_a_batch_that_does_not_fit(capsys):
    def prepare(images, device):
        if images > 20:
            raise torch.OutOfMemoryError
        return speed.routing_work(SelfRouting(4, 2), images)

    gpu._train("routing", prepare, 40, 1, torch.device("cpu"), loaded=0)
    assert re.fullmatch(r"  routing +10 .* is too slow\n", capsys.readouterr().out)


def test_the_bare_backbone_runs_only_the_blocks_that_poses_does(monkeypatch):
    model = tiny_model(encoder="test_vit", blocks=(1, 2))
    blocks = record_calls(monkeypatch, type(model.encoder.blocks[0]), "forward", lambda *_, **__: None)
    for work in speed._inference_works(model, 4).values():
        blocks.clear()
        work()
        assert len(blocks) == 2 < len(model.encoder.blocks)


def test_the_pose_benchmark_times_a_large_mesh_and_a_large_picture(monkeypatch, capsys):
    sample = load_pose_sample()
    calls = []

    class Recorder:
        def __init__(self, model, mesh, templates=None):
            self.mesh = mesh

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
