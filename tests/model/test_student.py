"""A model as the recipe distil makes it, a CNN with a pair stage that ranks, works wherever a transformer does."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image

from capsie_hub import CapsIE, Probe
from capsie_hub.cli import main
from capsie_hub.images import cropping
from capsie_hub.matching.running import model_batches
from capsie_train import cli as training
from capsie_train.recipes import RECIPES
from helpers.tiny import random_images, tiny_model
from helpers.tiny_runs import write_views

SMALLER = {"encoder": "test_resnet", "image_size": 64, "projector_width": 32, "neck_layers": 1, "pair_layers": 1}
FILES = [f"part/{kind}/{number}.png" for kind in "ab" for number in range(3)]


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for file, pixels in zip(map(Path, FILES), random_images(6, 96), strict=True):
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(file)
    model = tiny_model(**vars(replace(RECIPES["distil"].model, **SMALLER)))
    model.save_pretrained("student")
    return model


def test_the_commands_draw_their_sheets(capsys):
    Path("part/views.csv").write_text("file,azimuth,elevation\na/0.png,0,0\na/1.png,90,10\n")
    for line in (
        "rotation part/a/0.png part/a/1.png --model student --modes 3 --sheet 1.png",
        "inspect part/a --model student --crop --out 2.png",
        "orient part part/b --model student --save-gallery index --sheet 3.png",
        "search index part/b --axis-angle 0 1 0 30 --sheet 4.png",
    ):
        main(line.split())
        assert "student" in "".join(capsys.readouterr())
        assert Path(line.split()[-1]).is_file()


def test_a_fine_tuned_probe_crops_as_it_did_for_its_fit(model, capsys, monkeypatch):
    # Random weights find no object, so let the windows follow any change in their masks.
    monkeypatch.setattr(cropping, "mask_windows", lambda masks: masks[:, 0, :3] * [0.5, 0.5, 0] + [0, 0, 0.5])
    main("probe fit part --out probe --model student --crop --finetune --epochs 5 --learning-rate 0.01".split())  # noqa: SIM905
    probe = Probe.from_pretrained("probe")
    boxes = model.extract(FILES).boxes
    assert probe.finder.extract(FILES).boxes.equal(boxes) and not probe.model.extract(FILES).boxes.equal(boxes)
    crops = torch.cat([batch.pixels for batch in model_batches(model, FILES, crop=True)])
    expected = probe.probabilities(crops, crop=False)
    torch.testing.assert_close(probe.probabilities(FILES), expected)
    capsys.readouterr()
    main(["probe", "predict", "probe", "part"])
    printed = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert printed == pytest.approx(expected.amax(1).tolist(), abs=1e-3)


@pytest.mark.slow
def test_init_adapts_its_head_and_its_pair_stage(model, tmp_path):
    data = write_views(tmp_path / "data")
    flags = f"--data {data} --out run --steps 2 --objects-per-step 2 --views-per-object 3 --evaluate-objects 0"
    training.main(["pretrain", "--init", "student", "--device", "cpu", *flags.split()])
    adapted = CapsIE.from_pretrained("run")
    assert adapted.config == model.config and adapted.embed(FILES).allclose(model.embed(FILES))
    assert not adapted.projector.pairs.rank.equal(model.projector.pairs.rank)
