from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from capsie_hub.cli import main
from capsie_hub.commands.inspect.charts import pose_path
from capsie_hub.commands.inspect.tiles import SIZE, draw_tiles
from capsie_hub.commands.inspect.views import Views, read_views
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

    views = read_views(geometric, pictures, crop=False)
    torch.testing.assert_close(views.surfaces["mask"][..., 0], geometric.masks(pictures))
    assert not views.routing_gives_activations and read_views(routed, pictures, crop=False).routing_gives_activations


def test_tiles_show_the_capsule_with_the_most_weight_where_it_gets_it():
    maps = torch.zeros(1, 2, 2, 2)
    maps[0, 1, 0, 1], maps[0, 0, 1, 0] = 0.7, 0.3
    surfaces = {"mask": torch.ones(1, 2, 2, 1), "depth": torch.tensor([0.0, 1, 1, 1]).view(1, 2, 2, 1)}
    surfaces |= {"normals": torch.tensor([0.0, 0, -1]).expand(1, 2, 2, 3), "descriptors": torch.ones(1, 2, 2, 48)}
    black = torch.zeros(1, 8, 8, 3, dtype=torch.uint8)
    views = Views(["a.png"], black, maps, torch.tensor([[0.9, 0.1]]), torch.ones(1, 4), surfaces)
    tiles = {kind.title: kind for kind in draw_tiles(views, [0], views.busiest(1))}
    assert list(tiles) == ["Picture", "Mask", "Depth", "Normals", "Parts", "Capsule 1"]
    assert tiles["Capsule 1"].captions == ["70.0% of the weight"]
    brightness = tiles["Capsule 1"].pixels[0].sum(2)
    assert np.argwhere(brightness == brightness.max()).min(0).tolist() == [0, SIZE // 2]
    assert tiles["Depth"].pixels[0, 0, 0].tolist() == [250, 230, 60]  # yellow is near
    assert tiles["Normals"].pixels[0, 0, 0].tolist() == [128, 128, 255]  # blue is frontal
    surfaces["mask"] *= 0.01
    assert draw_tiles(views, [0], [1])[1].captions == ["no object found"]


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
