"""`compare --table`, on a stand-in for 3DIEBench."""

import json
import socket
from dataclasses import replace

import pytest
import torch

from capsie_hub import CapsIE
from capsie_train.cli import main
from capsie_train.compare import command
from capsie_train.compare.tables import SIZE, TABLES
from capsie_train.evaluation.options import PRESETS, Preset
from capsie_train.evaluation.tasks.table import TASKS
from capsie_train.methods import create_method
from capsie_train.recipes import RECIPES
from capsie_train.run.logs import RunLog
from helpers.tiny_runs import start, torchrun, write_views

FLAGS = """--steps 1 --images-per-step 8 --encoder test_resnet --image-size 16 --capsules 2 --projector-width 8
    --device cpu --evaluate-objects 0""".split()  # noqa: SIM905
SCRIPT = """
import sys, pytest, test_paper_tables
test_paper_tables.be_quick(pytest.MonkeyPatch())
test_paper_tables.main(sys.argv[1:])
"""


def be_quick(patch):
    patch.setattr(RunLog, "draw_curves", lambda log: None)
    patch.setattr(command, "draw_plot", lambda *_: None)
    brief = Preset(classification_epochs=1, rotation_epochs=1, colour_epochs=1, mlp_width=4)
    patch.setitem(PRESETS, "paper", brief)


def arguments(folder, table, *more):
    return ["compare", *more, "--table", table, "--data", str(folder / "data"), "--out", str(folder / "out"), *FLAGS]


def written(folder, table):
    lines = (folder / f"out/table-{table}.md").read_text(encoding="utf-8").splitlines()
    rows = [line[2:-2].split(" | ") for line in lines if line.startswith("|")]
    return [dict(zip(rows[0], row, strict=True)) for row in rows[2:]]


@pytest.mark.parametrize("name", TABLES)
def test_every_cell_has_a_recipe_and_a_task(name):
    for recipe, tasks in TABLES[name].tasks().items():
        assert recipe in RECIPES and set(tasks) <= {*TASKS, SIZE}


@pytest.mark.slow
def test_table_3_under_torchrun_and_then_table_1_from_the_same_runs(tmp_path, monkeypatch):
    write_views(tmp_path / "data")
    (tmp_path / "script.py").write_text(SCRIPT)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        job = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    environment = {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
    node = start(torchrun, tmp_path / "log", environment, *job, tmp_path / "script.py", *arguments(tmp_path, "3"))
    node.join(600)
    assert node.exitcode == 0 and (tmp_path / "log").read_text().count("2 ranks take 2, 2 objects") == 4
    sie = json.loads((tmp_path / "out/comparison.json").read_text())["recipes"]["sie"]
    rows = written(tmp_path, "3")
    assert [row["Method"] for row in rows] == ["EquiMod", "Only Equivariance", "SIE", "CapsIE", "*chance*"]
    assert rows[2]["MRR, train"] == f"{sie['scores']['train/retrieval']['mrr']:.3f} (0.51)"
    assert rows[2]["MRR, val"] == f"{sie['scores']['retrieval']['mrr']:.3f} (0.41)"
    assert sie["scores"]["train/retrieval"] != sie["scores"]["retrieval"]
    assert rows[4]["H@1, train"] == "0.250" and not any(cell.startswith("-") for row in rows for cell in row.values())

    be_quick(monkeypatch)
    unsupervised = {title: rows[:2] for title, rows in TABLES["1"].sections.items() if title != "Supervised"}
    monkeypatch.setitem(TABLES, "1", TABLES["1"]._replace(sections=unsupervised))
    trained = (tmp_path / "out/sie/state.pt").stat().st_mtime_ns
    main(arguments(tmp_path, "1", "only-equivariance"))
    assert (tmp_path / "out/sie/state.pt").stat().st_mtime_ns == trained
    scores = json.loads((tmp_path / "out/comparison.json").read_text())["recipes"]["sie"]["scores"]
    assert scores.items() > sie["scores"].items()
    _, _, capsules, _, hidden, _, _, added, _ = written(tmp_path, "1")
    assert hidden["Top-1 %, Equi."] == f"{100 * scores['classification/equivariant-hidden']['top1']:.2f} (77.64)"
    assert [capsules[column] for column in ("Dims, Inv.", "Dims, Equi.", "Top-1 %, Inv.")] == [
        "2 (16)",
        "32 (256)",
        "-",
    ]
    assert [added[column] for column in ("Method", "Dims, Inv.", "Dims, Equi.")] == ["only-equivariance", "-", "8"]


def test_rows_that_need_meshes_are_left_out_for_stored_images(tmp_path, monkeypatch):
    write_views(tmp_path / "data")
    planned = {}
    monkeypatch.setattr(command, "_train_and_score", lambda plans, _: planned.update(plans))
    monkeypatch.setattr(command, "CapsIE", lambda config: None)
    monkeypatch.setattr(command, "select_tasks", lambda *_: None)
    main(arguments(tmp_path, "10"))
    assert set(TABLES["10"].tasks()) - set(planned) == {"vicreg-same-rotation", "simclr-same-rotation"}


def test_the_frozen_rows_differ_only_in_their_heads_and_losses():
    recipes = [RECIPES[name] for name in TABLES["frozen"].tasks()]
    changed = {line.split()[0] for recipe in recipes for line in recipe.differences(recipes[0].to_dict())}
    heads = {"method", "model.capsules", "model.projector", "model.predictor", "model.pose_size", "routing_noise"}
    assert {name for name in changed if not name.startswith("objective.")} <= heads
    assert recipes[0].objective == RECIPES["paper-16"].objective
    with torch.device("meta"):
        model = CapsIE(recipes[0].model)
    head = [tensor for name, tensor in model.state_dict().items() if not name.startswith("encoder.")]
    assert sum(tensor.nbytes for tensor in head) < 8e6


def test_a_baseline_on_a_pooled_map_reads_every_cell_and_needs_no_embedding():
    config = replace(RECIPES["dino-sie"].model, encoder="test_resnet", blocks=(), full_positions=False, image_size=128)
    method = create_method(replace(RECIPES["dino-sie"], model=config), 0).eval()
    (model,) = method.models
    maps = model.features(torch.randn(1, 3, 128, 128)).maps.requires_grad_()
    assert maps.shape[2:] == (2, 2) and not method.reads_embedding
    for output in model.projector(maps, None):
        assert torch.autograd.grad(output.sum(), maps)[0].all()
