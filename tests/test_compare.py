import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from capsie_train.cli import main
from capsie_train.compare import command as compare
from capsie_train.compare.report import markdown
from command_lines import overridden
from tiny_runs import write_views

FIXTURE = Path(__file__).parent / "fixtures" / "comparison-v1.json"
FLAGS = """--steps 2 --images-per-step 16 --encoder test_resnet --image-size 32 --capsules 2 --projector-width 8
    --device cpu --tasks classification/embedding retrieval""".split()  # noqa: SIM905


def run(recipes, data, out, *more):
    main(overridden(["compare", *recipes.split(), "--data", data, "--out", out, *FLAGS], more))
    return json.loads((out / "comparison.json").read_text())


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit):
        run(*arguments)
    return capsys.readouterr().err.splitlines()[-1]


def test_trains_scores_resumes_and_extends(tmp_path, capsys, monkeypatch):
    data, out = write_views(tmp_path / "data"), tmp_path / "out"
    assert "1 of 3 recipes failed" in refusal(capsys, "vicreg equicaps-4x4 fast", data, out)
    rows = json.loads((out / "comparison.json").read_text())["recipes"]
    assert [(row["recipe"]["objects_per_step"], row["recipe"]["steps"]) for row in rows.values()] == [(8, 2), (2, 2)]
    assert rows["fast"]["recipe"]["encoder_weights"] is None
    assert "retrieval" in rows["vicreg"]["skipped"]

    lines = (out / "comparison.md").read_text(encoding="utf-8").splitlines()
    cells = {line.split(" | ")[0][2:]: line.strip("| ").split(" | ")[1:] for line in lines if line.startswith("|")}
    assert cells["Recipe"][1].startswith("MRR")
    assert cells["fast"][1] == f"{rows['fast']['scores']['retrieval']['mrr']:.3f}"
    assert cells["vicreg"][1] == "-"
    assert cells["*chance*"][1] == f"{(1 + 1 / 2 + 1 / 3 + 1 / 4) / 4:.3f}"
    assert any(line.startswith("- equicaps-4x4 failed") and "translation" in line for line in lines)
    with Image.open(out / "comparison.png") as plot:
        assert plot.convert("L").getextrema()[0] < 128

    scored, evaluate = [], compare.evaluate_model
    monkeypatch.setattr(compare, "evaluate_model", lambda *a, **k: scored.append(a[0]) or evaluate(*a, **k))
    monkeypatch.setattr(compare, "draw_plot", lambda *_: None)
    saved = (out / "vicreg" / "state.pt").stat().st_mtime_ns
    extended = run("vicreg sie", data, out)["recipes"]
    assert extended == rows | {"sie": extended["sie"]}
    assert scored == [out / "sie" / "model"]
    assert (out / "vicreg" / "state.pt").stat().st_mtime_ns == saved

    assert "--seed was 0" in refusal(capsys, "simclr", data, out, "--seed", "1")
    assert list(run("sie", data, out, "--tasks", "retrieval")["recipes"]["sie"]["scores"]) == ["retrieval"]


@pytest.mark.parametrize(
    ("recipes", "flags", "message"),
    [
        ("sie nothing", [], "no recipe 'nothing'"),
        ("sie fast", ["--images-per-step", "20"], "multiple of 8"),
        ("sie", ["--tasks", "nothing"], "no task 'nothing'"),
        ("sie", ["--encoder", "nothing"], "encoder is 'nothing'"),
        ("sie", ["--steps", "0"], "at least 1"),
    ],
)
def test_mistakes_show_before_any_training(recipes, flags, message, tmp_path, capsys):
    assert message in refusal(capsys, recipes, "builtin", tmp_path, *flags)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("comparison.md", "mine", "another --out"),
        ("comparison.json", "[]", "no comparison"),
        ("comparison.json", '{"format": "capsie-comparison", "format_version": 2}', "Upgrade"),
    ],
)
def test_other_files_are_kept(name, text, message, tmp_path, capsys):
    (tmp_path / name).write_text(text)
    assert message in refusal(capsys, "sie", "builtin", tmp_path)
    assert (tmp_path / name).read_text() == text


def test_version_1_opens(tmp_path, capsys):
    assert "\n| sie | " in markdown(compare.read_comparison(FIXTURE))
    shutil.copy(FIXTURE, tmp_path / "comparison.json")
    assert "--data was ['data']" in refusal(capsys, "sie", "builtin", tmp_path)
