"""BOP data sets as they are published: test splits without true poses, other layouts, and boxes."""

import json
import shutil

import pytest

from capsie_hub import CapsIEError
from capsie_train.cli import main
from capsie_train.data.readers.bop_files import Benchmark
from helpers.pose_samples import photograph, placed, tiny_model, write_bop


@pytest.fixture
def withheld(tmp_path):
    root = write_bop(tmp_path / "toy", [placed(0), placed(1)])
    shutil.copytree(root / "test", root / "train_pbr")
    for file in root.glob("test/*/scene_gt*.json"):
        file.unlink()
    (root / "test_targets_bop19.json").write_text(
        json.dumps([{"scene_id": 2, "im_id": 1, "obj_id": 7, "inst_count": 1}])
    )
    return root


def test_a_box_ends_after_its_last_pixel(withheld):
    rows, columns = photograph(placed(0))[1].nonzero()
    stored = json.loads((withheld / "train_pbr/000002/scene_gt_info.json").read_text())["0"][0]["bbox_visib"]
    assert stored == [columns.min(), rows.min(), columns.max() - columns.min(), rows.max() - rows.min()]
    box = Benchmark(withheld / "train_pbr").frames()[0].instances[0].box
    assert box == (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)


def test_a_test_split_without_true_poses_gives_bops_csv(withheld, tmp_path, capsys):
    model = tiny_model().save_pretrained(tmp_path / "model")
    command = ["evaluate", str(model), "--bop", str(withheld), "--bop-templates", "2", "--out", str(tmp_path / "out")]
    with pytest.raises(SystemExit):
        main([*command, "--bop-task", "boxes"])
    assert "no true poses or boxes" in capsys.readouterr().err
    main(command)
    (results,) = (tmp_path / "out").iterdir()
    assert results.name == "capsie_toy-test.csv"
    assert [row.split(",")[:3] for row in results.read_text().splitlines()[1:]] == [["2", "1", "7"]]


def test_other_layouts_are_named_and_never_replaced_by_a_training_split(withheld):
    (withheld / "test_targets_bop19.json").unlink()
    with pytest.raises(CapsIEError, match="not listed is not supported"):
        Benchmark(withheld).frames()
    (withheld / "test/000002/scene_camera.json").rename(withheld / "test/000002/scene_camera_cam1.json")
    with pytest.raises(CapsIEError, match="several cameras"):
        Benchmark(withheld)
