"""Two commands that write results into one folder at the same time."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import pytest

from capsie_train.compare import command as comparing
from capsie_train.data.pack import command as packing
from capsie_train.evaluation import command as evaluating
from helpers.data_samples import write_layout


def in_two_threads(work, names):
    """`work` gets a name, and a function that waits a moment for the other thread to reach the same place."""
    barrier = threading.Barrier(2)

    def meet():
        with suppress(threading.BrokenBarrierError):
            barrier.wait(0.2)

    with ThreadPoolExecutor(2) as pool:
        return [call.exception() for call in [pool.submit(work, name, meet) for name in names]]


@pytest.mark.parametrize("overwrite", [False, True])
def test_results_and_pictures_come_from_one_evaluation(overwrite, tmp_path, monkeypatch):
    def evaluate_model(model, *, pictures, data, **_):
        (pictures / model).write_text(model)
        data()
        return {"format": "capsie-evaluation", "pictures": [model]}

    monkeypatch.setattr(evaluating, "evaluate_model", evaluate_model)
    monkeypatch.setattr(evaluating, "format_report", lambda results: results["pictures"][0])
    errors = in_two_threads(
        lambda name, meet: evaluating.evaluate(
            name, options=evaluating.Options(data=meet), out=tmp_path, overwrite=overwrite
        ),
        ["retrieval.png", "capsules.png"],
    )
    assert [type(error) for error in errors if error] == ([] if overwrite else [FileExistsError])
    (picture,) = json.loads((tmp_path / "results.json").read_text())["pictures"]
    assert (tmp_path / "results.md").read_text() == picture
    assert {path.name for path in tmp_path.iterdir()} == {"results.json", "results.md", picture}


def test_another_programs_results_are_not_replaced(tmp_path):
    (tmp_path / "results.json").write_text('{"accuracy": 0.9}')
    with pytest.raises(FileExistsError, match="not a capsie-evaluation file"):
        evaluating.evaluate("capsie-16.v1", out=tmp_path, overwrite=True)


def test_two_comparisons_keep_both_rows(tmp_path, monkeypatch):
    own = threading.local()

    def pretrain(recipe, options):
        options.out.mkdir()
        (options.out / "recipe.json").write_text(json.dumps({"recipe": recipe.to_dict()}))
        own.meet()

    def compare(name, meet):
        own.meet = meet
        comparing.compare((name,), out=tmp_path, steps=1, encoder="test_resnet", image_size=32)

    scores = {"scores": {}, "chance": {}, "skipped": {}, "warnings": [], "sets": {}}
    monkeypatch.setattr(comparing, "pretrain", pretrain)
    monkeypatch.setattr(comparing, "open_views", lambda *_, **__: SimpleNamespace(fingerprint="same"))
    monkeypatch.setattr(comparing, "find_model", lambda folder: SimpleNamespace(checksums={}))
    monkeypatch.setattr(comparing, "evaluate_model", lambda *_, **__: scores)
    monkeypatch.setattr(comparing, "draw_plot", lambda *_: None)
    assert in_two_threads(compare, ["sie", "vicreg"]) == [None, None]
    assert set(comparing.read_comparison(tmp_path / "comparison.json")["recipes"]) == {"sie", "vicreg"}


def test_of_two_packs_into_one_folder_the_second_is_refused(tmp_path, monkeypatch):
    own = threading.local()
    journal = packing.Journal

    def pack(size, meet):
        own.meet = meet
        packing.pack(tmp_path / "set", out=tmp_path / "pack", size=size)

    write_layout(tmp_path / "set")
    monkeypatch.setattr(packing, "Journal", lambda *given, **how: own.meet() or journal(*given, **how))
    assert [type(error) for error in in_two_threads(pack, [8, 12]) if error] == [FileExistsError]
