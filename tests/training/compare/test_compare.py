import json
import re
import shutil
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from capsie_hub import CapsIE
from capsie_hub.layers.encoders.backbones import create_encoder
from capsie_train.cli import main
from capsie_train.compare import command as compare
from capsie_train.compare import plots
from capsie_train.compare.report import markdown
from capsie_train.evaluation import monitor
from capsie_train.evaluation.options import PRESETS, Preset
from capsie_train.evaluation.protocol import evaluate_model
from capsie_train.run import pretrain
from helpers.command_lines import overridden
from helpers.paths import FIXTURES
from helpers.tiny_runs import write_views

FIXTURE = FIXTURES / "comparison-v1.json"
FLAGS = """--steps 2 --images-per-step 16 --encoder test_resnet --image-size 32 --capsules 2 --projector-width 8
    --device cpu --evaluate-objects 0 --tasks classification/embedding retrieval""".split()  # noqa: SIM905


def run(recipes, data, out, *more):
    main(overridden(["compare", *recipes.split(), "--data", data, "--out", out, *FLAGS], more))
    return json.loads((out / "comparison.json").read_text())


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit):
        run(*arguments)
    return capsys.readouterr().err.splitlines()[-1]


@pytest.fixture(autouse=True, scope="module")
def quickly():
    brief = Preset(classification_epochs=1, rotation_epochs=1, mlp_width=4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(monitor, "HEADS", brief)
        patch.setitem(PRESETS, "quick", brief)
        yield


@pytest.fixture(scope="module")
def compared(quickly, tmp_path_factory):
    """The data, folder and rows of a comparison in which one recipe of three fails."""
    data, out = write_views(tmp_path_factory.mktemp("data")), tmp_path_factory.mktemp("out")
    with pytest.raises(SystemExit), redirect_stderr(StringIO()) as errors:
        run("vicreg equicaps-4x4 fast", data, out)
    assert "1 of 3 recipes failed" in errors.getvalue()
    return data, out, json.loads((out / "comparison.json").read_text())["recipes"]


@pytest.mark.slow
def test_recipes_train_at_an_equal_budget_from_random_weights(compared):
    *_, rows = compared
    assert [(row["recipe"]["objects_per_step"], row["recipe"]["steps"]) for row in rows.values()] == [(8, 2), (2, 2)]
    assert rows["fast"]["recipe"]["encoder_weights"] is None


@pytest.mark.slow
def test_the_table_shows_scores_gaps_and_chance(compared):
    _, out, rows = compared
    lines = (out / "comparison.md").read_text(encoding="utf-8").splitlines()
    cells = {line.split(" | ")[0][2:]: line.strip("| ").split(" | ")[1:] for line in lines if line.startswith("|")}
    assert cells["Recipe"][1].startswith("MRR")
    assert cells["fast"][1] == f"{rows['fast']['scores']['retrieval']['mrr']:.3f}"
    assert cells["vicreg"][1] == "-" and "retrieval" in rows["vicreg"]["skipped"]
    assert cells["*chance*"][1] == f"{(1 + 1 / 2 + 1 / 3 + 1 / 4) / 4:.3f}"


@pytest.mark.slow
def test_a_failed_recipe_is_explained_and_the_others_are_drawn(compared):
    _, out, _ = compared
    assert re.search("(?m)^- equicaps-4x4 failed.*translation", (out / "comparison.md").read_text(encoding="utf-8"))
    with Image.open(out / "comparison.png") as plot:
        assert plot.convert("L").getextrema()[0] < 128


@pytest.mark.slow
def test_a_further_recipe_is_added_without_training_or_scoring_the_others(compared, tmp_path, monkeypatch):
    data, first, rows = compared
    out = shutil.copytree(first, tmp_path / "out")
    scored, evaluate = [], compare.evaluate_model
    monkeypatch.setattr(compare, "evaluate_model", lambda *a, **k: scored.append(a[0]) or evaluate(*a, **k))
    monkeypatch.setattr(compare, "draw_plot", lambda *_: None)
    saved = (out / "vicreg" / "state.pt").stat().st_mtime_ns
    extended = run("vicreg sie", data, out)["recipes"]
    assert extended == rows | {"sie": extended["sie"]}
    assert scored == [out / "sie" / "model"]
    assert (out / "vicreg" / "state.pt").stat().st_mtime_ns == saved


@pytest.mark.slow
def test_other_tasks_are_scored_anew_and_other_training_is_refused(compared, tmp_path, capsys, monkeypatch):
    data, first, _ = compared
    out = shutil.copytree(first, tmp_path / "out")
    monkeypatch.setattr(compare, "draw_plot", lambda *_: None)
    assert "--seed was 0" in refusal(capsys, "simclr", data, out, "--seed", "1")
    assert list(run("fast", data, out, "--tasks", "retrieval")["recipes"]["fast"]["scores"]) == ["retrieval"]
    shutil.copytree(out / "fast", tmp_path / "unrecorded/fast")
    assert "steps was 2" in refusal(capsys, "fast", data, tmp_path / "unrecorded", "--steps", "3")


@pytest.mark.parametrize(
    ("recipes", "flags", "message"),
    [
        ("sie nothing", [], "no recipe 'nothing'"),
        ("sie fast", ["--images-per-step", "20"], "multiple of 8"),
        ("sie", ["--tasks", "nothing"], "no task 'nothing'"),
        ("sie", ["--encoder", "nothing"], "encoder is 'nothing'"),
        ("sie", ["--steps", "0"], "at least 1"),
        ("sie", ["--table", "5"], "no table of results '5'"),
        ("sie", ["--table", "4"], "no task 'classification/embedding'"),
        ("sie", ["--vary", "learning-rate"], "then its values"),
        ("sie", ["--vary", "model.capsule", "2"], "no setting 'model.capsule'"),
        ("sie", ["--vary", "learning-rate", "0.1", "fast"], "cannot take --learning_rate fast"),
        ("sie", ["--settings", "mirror"], "NAME=VALUE"),
        ("sie", ["--seed", "1", "--seeds", "2"], "both given"),
    ],
)
def test_mistakes_show_before_any_training(recipes, flags, message, tmp_path, capsys):
    assert message in refusal(capsys, recipes, "builtin", tmp_path, *flags)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("comparison.md", "mine", "another --out"),
        ("curves.png", "mine", "another --out"),
        ("comparison.json", "[]", "no comparison"),
        ("comparison.json", '{"format": "capsie-comparison", "format_version": 3}', "Upgrade"),
    ],
)
def test_other_files_are_kept(name, text, message, tmp_path, capsys):
    (tmp_path / name).write_text(text)
    assert message in refusal(capsys, "sie", "builtin", tmp_path)
    assert (tmp_path / name).read_text() == text


@pytest.mark.slow
def test_seeds_and_varied_rows_share_a_frozen_encoders_features(tmp_path, monkeypatch):
    torch.manual_seed(0)
    weights = create_encoder("test_resnet", 32).state_dict()
    monkeypatch.setattr(pretrain, "pretrained_encoder_weights", lambda *_: weights)
    encoded, features = [], CapsIE.encoder_features
    monkeypatch.setattr(CapsIE, "encoder_features", lambda *a, **k: encoded.append(len(a[1])) or features(*a, **k))
    monkeypatch.setattr(compare, "draw_plot", lambda *_: None)
    drawn = []
    monkeypatch.setattr(plots, "_save", lambda plot, path: drawn.append(plot))
    data, out = write_views(tmp_path / "data"), tmp_path / "out"
    shared = "--frozen all --encoder-weights r160_in1k --evaluate-objects 15 --evaluate-every 1"
    run("paper-16", data, out, *shared.split(), "--vary", "learning-rate", "0.1")
    assert sum(count for count in encoded if count > 1) == 36 + 48  # for training, and for scoring
    encoded.clear()
    runs = run("paper-16", data, out, *shared.split(), "--vary", "learning-rate", "0.1", "0.2", "--seeds", "1", "0")
    runs = runs["recipes"]
    assert set(encoded) == {1}  # a blank picture, for the sizes of the outputs
    assert {name: (run["recipe"]["learning_rate"], run["recipe"]["seed"]) for name, run in runs.items()} == {
        "paper-16,learning_rate=0.1": (0.1, 0),
        "paper-16,learning_rate=0.1,seed=1": (0.1, 1),
        "paper-16,learning_rate=0.2,seed=1": (0.2, 1),
        "paper-16,learning_rate=0.2": (0.2, 0),
    }

    mrr = [run["scores"]["retrieval"]["mrr"] for name, run in runs.items() if "0.2" in name]
    alone = evaluate_model(out / "paper-16,learning_rate=0.2/model", data, tasks=["retrieval"])
    assert alone["scores"]["retrieval"]["mrr"] == mrr[1] != mrr[0]
    row = f"| paper-16 learning_rate=0.2 | {np.mean(mrr):.3f} ± {np.std(mrr, ddof=1):.3f} |"
    assert row in (out / "comparison.md").read_text(encoding="utf-8")
    (panel,) = drawn[-1].axes  # a frozen embedding's curves would be flat
    assert [list(line.get_xdata()) for line in panel.lines] == [[1, 2], [1, 2]]
    assert panel.lines[1].get_ydata()[-1] == pytest.approx(np.mean(mrr))


def test_a_version_1_comparison_goes_on_without_scoring_again(tmp_path, monkeypatch):
    monkeypatch.setattr(compare, "draw_plot", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    stored = json.loads(FIXTURE.read_text())
    shutil.copy(FIXTURE, tmp_path / "comparison.json")
    monkeypatch.setattr(compare, "pretrain", lambda *_: None)
    monkeypatch.setattr(compare, "find_model", lambda _: SimpleNamespace(**stored["recipes"]["sie"]))
    resumed = run("sie", write_views(Path("data")), tmp_path)
    assert resumed["format_version"] == 2 and resumed["recipes"]["sie"].items() > stored["recipes"]["sie"].items()


def test_rows_are_not_added_once_the_pictures_have_changed(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(compare, "draw_plot", lambda *_: None)
    data = write_views(tmp_path / "data")
    run("vicreg", data, tmp_path / "out")
    picture = next(path for path in sorted(Path(data).rglob("*"), reverse=True) if path.suffix in (".jpg", ".png"))
    Image.new("RGB", (32, 32)).save(picture)
    assert "have changed" in refusal(capsys, "sie", data, tmp_path / "out")
    assert not (tmp_path / "out/sie").exists()


def test_version_1_opens(tmp_path, capsys):
    assert "\n| sie | " in markdown(compare.read_comparison(FIXTURE))
    shutil.copy(FIXTURE, tmp_path / "comparison.json")
    assert "--data was ['data']" in refusal(capsys, "sie", "builtin", tmp_path)
