"""The examples in the package's docstrings run, in an empty folder, and print what they show.

An example may use `CapsIE`, `model`, which is the bundled capsie-32, and `samples` and `chair` from `load_samples`.
"""

import doctest
import importlib

import pytest

from capsie_hub import CapsIE
from capsie_hub.samples import load_samples
from helpers.paths import ROOT

MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("capsie_hub/**/*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("module", MODULES)
def test_examples_run(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    samples = load_samples()
    names = {"CapsIE": CapsIE, "model": CapsIE.from_pretrained("capsie-32"), "samples": samples}
    names["chair"] = samples["chair"]
    failed, tried = doctest.testmod(importlib.import_module(module), extraglobs=names, optionflags=doctest.ELLIPSIS)
    assert tried and not failed
