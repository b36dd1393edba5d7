"""Training straight from a user's mesh files."""

import json

import numpy as np
import pytest

from capsie_train.cli import main
from capsie_train.data.sources import open_views
from capsie_train.evaluation.protocol import evaluate_model
from capsie_train.render.meshes.sources import warn_if_up_is_unused
from capsie_train.run.state import read_state
from helpers.mesh_samples import WEDGE, wedge
from helpers.tiny_runs import arguments, write_views


def test_a_z_up_file_gives_the_views_of_its_y_up_twin(tmp_path):
    y_up = open_views([wedge(tmp_path / "y/part.obj")], "all", image_size=16)
    folder = wedge(tmp_path / "z/part.obj", WEDGE[:, [0, 2, 1]] * (1, -1, 1))
    told, untold = (open_views([folder], "all", image_size=16, up=up).read(0, [0]).images for up in "zy")
    np.testing.assert_array_equal(told, y_up.read(0, [0]).images)
    assert not np.array_equal(told, untold)


def test_a_comparison_and_an_evaluation_score_the_meshes_as_they_were_trained_on(tmp_path):
    for name in ("door", "window", "wedge"):
        data = wedge(tmp_path / "data" / f"{name}.obj")
    shared = ["--data", str(data), "--up", "z", "--tasks", "retrieval", "--device", "cpu"]
    sizes = ["--steps", "1", "--images-per-step", "16", "--encoder", "test_resnet", "--image-size", "32"]
    main(["compare", "quick", *shared, *sizes, "--out", str(tmp_path / "runs")])
    main(["evaluate", str(tmp_path / "runs/quick/model"), *shared, "--out", str(tmp_path / "scores")])
    compared = json.loads((tmp_path / "runs/comparison.json").read_text())["recipes"]["quick"]
    evaluated = json.loads((tmp_path / "scores/results.json").read_text())
    lying = evaluate_model(tmp_path / "runs/quick/model", data, tasks=["retrieval"], device="cpu")
    fingerprints = [results["sets"]["val"]["fingerprint"] for results in (compared, evaluated, lying)]
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]
    assert read_state(tmp_path / "runs/quick")["inputs"]["up"] == "z"


def test_up_without_mesh_files_is_named(tmp_path, caplog):
    open_views([write_views(tmp_path)], "train", image_size=16, up="z")
    assert "--up z has no effect" in caplog.text


def test_up_is_named_where_a_dated_folder_looks_like_shapenet(tmp_path, caplog):
    warn_if_up_is_unused([wedge(tmp_path / "scans/mug/model.obj")], "z")
    assert not caplog.text
    warn_if_up_is_unused([wedge(tmp_path / "20240131/mug/model.obj")], "z")
    assert "--up z has no effect on files in ShapeNet's layout" in caplog.text


@pytest.mark.parametrize("names", [["door"], ["door", "window", "wedge"]])
def test_a_run_takes_an_up_axis_and_all_objects(tmp_path, capsys, names):
    for name in names:
        data = wedge(tmp_path / "data" / f"{name}.obj")
    command = arguments(data, tmp_path / "run", 1, "--up", "z", "--evaluate-objects", 5)
    main([*command, "--no-hold-out"])
    inputs = read_state(tmp_path / "run")["inputs"]
    assert inputs["objects"] == len(names)
    assert inputs["data_fingerprint"] == open_views([data], "all", image_size=32, up="z").fingerprint
    assert json.loads((tmp_path / "run/scores.json").read_text()) == {"model": {}}
    with pytest.raises(SystemExit):
        main(command)
    assert "hold_out was False" in capsys.readouterr().err
