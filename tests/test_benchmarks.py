import math
import runpy
import sys

import torch

from capsie_train.benchmarks import gallery
from capsie_train.benchmarks.measure import cost
from capsie_train.benchmarks.scaling import benchmark_scaling
from capsie_train.cli import main


def test_peak_memory_counts_what_was_freed_again():
    gigabytes = cost(lambda: torch.ones(25_000_000).sum(), torch.device("cpu")).gigabytes
    assert math.isnan(gigabytes) or 0.09 < gigabytes < 0.2


def test_speed_reports_every_comparison(capsys):
    main(["benchmark", "--images", "4", "--size", "32", "--repeats", "1", "--device", "cpu"])
    printed = capsys.readouterr().out
    assert all(row in printed for row in ("Routing", "32 capsules, plain", "64 capsules", "poses(precision='fast')"))


def test_scaling_measures_two_sizes_of_each():
    results = benchmark_scaling(batch=1, entries=10, files=2)
    assert {name: len(costs) for name, costs in results.items()} == {"routing": 2, "gallery": 2, "folder": 2}


def test_the_gallery_benchmark_needs_no_unix_module(monkeypatch):
    monkeypatch.setitem(sys.modules, "resource", None)
    peak_gigabytes = runpy.run_path(gallery.__file__)["_peak_gigabytes"]
    monkeypatch.setattr(sys, "platform", "win32")
    assert math.isnan(peak_gigabytes())
