"""Routers, methods and recipes from other packages."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from capsie_hub import CapsIE, CapsIEError, ModelConfig, cli
from capsie_hub.layers.routing import ROUTERS, SelfRouting
from capsie_hub.plugins import Registry
from capsie_train.objectives import CapsIEObjective
from capsie_train.recipe import Recipe
from helpers.paths import ROOT
from helpers.tiny import tiny_config
from helpers.tiny_runs import FLAGS, start, write_views

EXAMPLE = ROOT / "examples/plugin"


def where_installed(folder, commands):
    """In a new process, in which only the entry points lead to the plug-in."""
    os.chdir(folder)
    sys.path.append(str(folder / "site"))
    if any(program == "capsie-train" for program, *_ in commands):
        from capsie_train import cli as train_cli
        from capsie_train.compare import command
        from capsie_train.run.logs import RunLog

        RunLog.draw_curves = command.draw_plot = lambda *_: None
    for program, *arguments in commands:
        (cli if program == "capsie" else train_cli).main(arguments)
    assert Path(sys.modules["capsie_rigid"].__file__).parent == folder / "site"


def run(folder, *lines):
    process = start(where_installed, folder, [line.split() for line in lines])
    process.join(600)
    assert process.exitcode == 0


@pytest.mark.slow
def test_the_example_trains_is_compared_and_loads(tmp_path):
    assert len((EXAMPLE / "capsie_rigid.py").read_text().splitlines()) < 60
    source = shutil.copytree(EXAMPLE, tmp_path / "source")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=source, check=True)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    write_views(tmp_path / "data")
    run(
        tmp_path,
        f"capsie-train pretrain quick --method rigid --objective.rigidity 7 --model.routing shared {' '.join(FLAGS)} "
        "--model.routing-settings temperature=0.5 --data data --steps 1 --out run",
        "capsie-train compare quick-rigid --vary objective.rigidity 0 3 --data data --steps 1 --images-per-step 16 "
        "--out compared --encoder test_resnet --image-size 16 --capsules 2 --tasks retrieval --evaluate-objects 0",
    )
    assert json.loads((tmp_path / "run/recipe.json").read_text())["recipe"]["objective"]["rigidity"] == 7
    without, weighted = (json.loads(log.read_text()) for log in sorted(tmp_path.glob("compared/*/metrics.jsonl")))
    assert weighted["loss"] - without["loss"] == pytest.approx(3 * weighted["rigidity"], rel=1e-3) != 0
    assert "| quick-rigid objective.rigidity=3 | 0." in (tmp_path / "compared/comparison.md").read_text()

    run(tmp_path, "capsie embed data/class0/object0-0 --model run/model --out embedded.npz")
    assert (tmp_path / "embedded.npz").exists()
    with pytest.raises(CapsIEError, match=r"routing is 'shared'.*install the plug-in"):
        CapsIE.from_pretrained(tmp_path / "run/model")


def test_a_router_can_be_added_in_code_and_takes_its_settings(monkeypatch):
    monkeypatch.setitem(ROUTERS, "mine", SelfRouting)
    assert ModelConfig(routing="mine").routing == "mine"
    config = tiny_config(routing="dynamic", routing_settings=("iterations=5",))
    assert CapsIE(ModelConfig.from_dict(json.loads(json.dumps(config.to_dict())))).projector.routing.iterations == 5
    for setting in ("iterations=1.5", "iterations=99999", "outputs=2", "iterations"):
        with pytest.raises(CapsIEError, match="takes iterations=INT"):
            CapsIE(replace(config, routing_settings=(setting,)))


def test_own_loss_settings_reach_loader_processes_and_guard_resuming():
    recipe = Recipe(objective=CapsIEObjective() | {"variance": 2.0, "margin": -0.5})
    assert isinstance(recipe.objective, CapsIEObjective) and pickle.loads(pickle.dumps(recipe)) == recipe
    changed = replace(recipe, objective=replace(recipe.objective, margin=1.0))
    assert changed.differences(recipe.to_dict()) == ["objective.margin was -0.5 and is now 1.0"]


def test_a_faulty_plug_in_is_named_and_affects_only_its_users(tmp_path, monkeypatch, caplog):
    points = {"a": "broken = no_such_module:x\nwrong = math:pi\nmine = math:sin\ntwice = math:cos\nown = math:tan"}
    for package, lines in (points | {"b": "twice = math:tan"}).items():
        (folder := tmp_path / f"{package}-1.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {package}\nVersion: 1\n")
        (folder / "entry_points.txt").write_text(f"[capsie.things]\n{lines}\n")
    monkeypatch.syspath_prepend(tmp_path)
    things = Registry("thing", callable, {"own": abs})
    assert things["mine"](0) == 0 and things["own"] is abs and "'own' is a built-in thing" in caplog.text
    faults = {
        "broken": "no_such_module:x .ModuleNotFound",
        "wrong": "is no thing",
        "twice": "Uninstall",
        "x": "own, mine",
    }
    for name, message in faults.items():
        with pytest.raises(CapsIEError, match=message):
            things[name]
