"""Users' text stays text in Markdown reports."""

from capsie_train.compare.record import read_comparison
from capsie_train.compare.report import markdown
from capsie_train.evaluation.report import format_report
from helpers.paths import FIXTURES

PATH = "my_data/<b>\n# _a_|[x](y)"
SHOWN = r"my_data/&lt;b&gt; \# \_a\_\|\[x\](y)"


def test_paths_are_text_in_the_results():
    results = {
        "model": {"source": PATH},
        "data": [PATH],
        "photographs": {"source": PATH, "gallery": PATH, "split": "val"},
        "preset": {},
        "sets": {"photographs": dict.fromkeys(("objects", "of_objects", "views", "of_views"), 1)},
        "scores": {},
        "skipped": {"pre/val-val": f"No object of {PATH} is in the split."},
        "warnings": [],
    }
    assert format_report(results).count(SHOWN) == 5


def test_paths_are_text_in_a_comparison():
    comparison = read_comparison(FIXTURES / "comparison-v1.json")
    comparison["failed"] = {"sie": f"{PATH} holds no data."}
    comparison["training"]["encoder_weights"] = PATH
    assert markdown(comparison).count(SHOWN) == 2
