from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageColor

from capsie_hub import ViewFeatures
from capsie_hub.cli import main
from capsie_hub.commands.inspect.sheet import ACCENT, SIZE, draw_bars, draw_capsule, draw_surfaces, pose_path
from helpers.tiny import random_images, tiny_model


@pytest.fixture(autouse=True)
def pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("views").mkdir()
    for number, pixels in enumerate(random_images(7)):
        Image.fromarray(pixels[:24]).save(f"views/{number}.png")
    return sorted(Path("views").iterdir())


def test_one_picture_and_several_views_are_drawn(pictures, capsys):
    geometric, routed = tiny_model(projector="geometric", projector_width=32), tiny_model()
    geometric.save_pretrained("geometric")
    routed.save_pretrained("routed")
    main(["inspect", "views/0.png", "--model", "geometric", "--out", "one.png", "--capsules", "1", "--crop"])
    busiest = geometric.capsule_maps(pictures[0], crop=True).sum((2, 3)).argmax()
    assert f"routed weight: {busiest} (" in capsys.readouterr().out
    main(["inspect", "views", "--model", "routed", "--out", "all.jpg"])
    with Image.open("one.png") as one, Image.open("all.jpg") as several:
        assert several.format == "JPEG" and several.height > 2 * one.height


def test_tiles_show_where_a_capsule_gets_its_weight_and_the_surface():
    black = torch.zeros(1, 8, 8, 3, dtype=torch.uint8)
    picture, caption = draw_capsule(1, torch.tensor([[0, 0.6], [0.1, 0]]), black[0])
    assert "70.0% of the routed weight" in caption
    brightness = np.asarray(picture).sum(2)
    assert np.argwhere(brightness == brightness.max()).min(0).tolist() == [0, SIZE // 2]
    cells = torch.ones(1, 4, 56)
    cells[0, 0, 4], cells[..., 5:8] = 0, torch.tensor([0, 0, -1])  # a near cell, and the normals
    views = ViewFeatures(torch.ones(1, 4), None, None, cells)
    tiles = {caption.split()[0]: picture for picture, caption in draw_surfaces(views, black)[0]}
    assert list(tiles) == ["Mask", "Depth", "Normals", "Parts"]
    assert tiles["Depth"].getpixel((0, 0)) == (250, 230, 60)  # yellow is near
    assert tiles["Normals"].getpixel((0, 0)) == (128, 128, 255)  # blue is frontal
    cells[..., 0] *= 0.01
    assert "no object found" in draw_surfaces(views, black)[0][0][1]


def test_the_three_highest_activations_are_coloured_and_named():
    picture, caption = draw_bars(torch.tensor([0.2, 0.1, 0.4, 0.3]), 0.4)
    is_coloured = (np.asarray(picture) == ImageColor.getrgb(ACCENT)).all(2)
    heights = is_coloured.mean(0)[picture.width // 8 :: picture.width // 4]
    assert heights == pytest.approx([0.475, 0, 0.95, 0.713], abs=0.01) and caption.endswith("2, 3, 0")


def test_poses_that_turn_in_a_plane_draw_a_circle_and_still_ones_a_point():
    angles = torch.arange(12) * torch.pi / 6
    plane = torch.linalg.qr(torch.randn(20, 2, generator=torch.Generator().manual_seed(0))).Q.T
    path, share = pose_path(5 + torch.stack([angles.cos(), angles.sin()], dim=1) @ plane)
    assert path.norm(dim=1).tolist() == pytest.approx([1] * 12, abs=1e-4) and share == pytest.approx(1, abs=1e-4)
    assert not pose_path(torch.ones(3, 20) + 1e-7 * torch.arange(3).unsqueeze(1))[0].any()


def test_mistakes_are_named_and_nothing_is_lost(pictures, capsys):
    tiny_model(projector="mlp", projector_width=8, predictor="none").save_pretrained("plain")
    before = pictures[1].read_bytes()
    for flags, message in {
        "views/0.png --out views/1.png": "already exists",
        "views --out views/1.png --overwrite": "one of the images to read",
        "views --out out.pdf": "must end in",
        "views --out out.png --capsules 0": "from 1 to 16",
        "views " * 52 + "--out out.png": "up to 360 views",
        "views --out out.png": "no capsules",
    }.items():
        with pytest.raises(SystemExit):
            main(f"inspect {flags} --model plain".split())
        assert message in capsys.readouterr().err
    assert pictures[1].read_bytes() == before and not Path("out.png").exists()
