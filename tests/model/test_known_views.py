import json
import shutil

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from capsie_hub import CapsIEError
from capsie_hub.rotations import angle_between, to_matrix
from capsie_hub.viewpoints.angles import from_viewpoints, to_viewpoints
from capsie_hub.viewpoints.folders import read_views
from capsie_train.data.sources import open_views
from helpers.paths import FIXTURES


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "images").mkdir()
    for name in "abc":
        (tmp_path / f"images/{name}.png").touch()
    return tmp_path


def test_a_table_needs_no_object_column_and_one_without_rotations_is_passed_over(folder):
    (folder / "views.csv").write_text("File;Azimuth;Elevation\nimages\\b.png;90;22,5\nimages/a.png;0;0\n")
    views = read_views(folder)
    assert [file.name for file in views.files] == ["b.png", "a.png"] and views.objects is None
    torch.testing.assert_close(to_viewpoints(views.rotations)[0], torch.tensor([90, 22.5, 0]), atol=1e-3, rtol=0)
    (folder / "images/a.png").unlink()
    with pytest.raises(CapsIEError, match=r"a.png is missing"):
        read_views(folder)
    (folder / "views.csv").write_text("file,price\nimages/b.png,3\n")
    assert read_views(folder).rotations is None


def test_nerfstudios_cameras_have_y_up_and_look_backwards(folder):
    on_x = np.eye(4)  # a level camera on the +X axis of a world with Z up: its right, up and back are the columns
    on_x[:3] = [[0, 0, 1, 4], [1, 0, 0, 0], [0, 1, 0, 0]]
    frames = [{"file_path": "./images/a", "transform_matrix": on_x.tolist()}]
    (folder / "transforms.json").write_text(json.dumps({"frames": frames}), encoding="utf-8-sig")
    views = read_views(folder)
    assert views.files == [folder / "images/a.png"]
    assert to_matrix(views.rotations[0]).round().tolist() == [[0, 1, 0], [0, 0, -1], [-1, 0, 0]]
    (folder / "transforms.json").write_text('{"frames": [{"file_path": "a"}]}')
    with pytest.raises(CapsIEError, match="transform_matrix"):
        read_views(folder)


def test_a_render_folder_gives_its_rotations_and_objects(tmp_path):
    shutil.copytree(FIXTURES / "render-v1/rendered", tmp_path / "views")
    views = read_views(tmp_path / "views")
    truth = open_views([tmp_path / "views"], "train", image_size=32).read(0).rotations
    assert angle_between(views.rotations, torch.from_numpy(truth)).max() < 0.01
    assert len(set(views.objects)) == 1


def test_a_picture_turned_clockwise_has_a_positive_roll():
    level = Rotation.from_quat(from_viewpoints(torch.tensor(200.0), torch.tensor(-35.0)))
    rolled = Rotation.from_euler("z", 40, degrees=True) * level  # x right turns towards y down
    assert to_viewpoints(torch.tensor(rolled.as_quat()[None])).round().tolist() == [[200, -35, 40]]
