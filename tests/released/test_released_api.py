"""Every import path, call and flag that a released manual showed still works. New optional ones are welcome."""

import inspect
import pkgutil
import re

import pytest

from helpers.paths import ROOT

_, *PARTS = re.split(r"(?m)^\[\w+\]$", (ROOT / "tests/fixtures/released-api.txt").read_text(encoding="utf-8"))
CALLS, TABLES, COMMANDS = (re.findall(r"(?m)^\w.*", part) for part in PARTS)
PROGRAMS = {"capsie": "capsie_hub.cli:main", "capsie-train": "capsie_train.cli:main"}


@pytest.mark.parametrize("line", CALLS, ids=lambda line: line.partition("(")[0])
def test_a_released_call_still_binds(line):
    name, is_call, parameters = line.removesuffix(")").partition("(")
    target = pkgutil.resolve_name(name)
    if not is_call:
        return
    released = inspect.signature(eval(f"lambda {parameters}: None")).parameters.values()
    now = inspect.signature(target)
    positional = [p.name for p in released if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    assert list(now.bind_partial(*positional).arguments) == positional
    required = [p for p in released if p.default is p.empty]
    for given in (released, required):
        unnamed = [p for p in given if p.kind == p.POSITIONAL_ONLY]
        now.bind(*unnamed, **{p.name: p for p in given if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)})
    if hasattr(target, "_fields"):  # users unpack it
        assert list(target._fields) == positional


@pytest.mark.parametrize("line", TABLES, ids=lambda line: line.split()[0])
def test_released_names_are_still_in_their_table(line):
    table, *names = line.split()
    assert set(names) <= set(pkgutil.resolve_name(table))


@pytest.mark.parametrize("line", COMMANDS, ids=lambda line: line.partition(" --")[0])
def test_a_released_command_still_has_its_flags(line, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")  # a wide terminal gets several columns of options
    program, *command = line.partition(" --")[0].split()
    with pytest.raises(SystemExit) as stop:
        pkgutil.resolve_name(PROGRAMS[program])([*command, "--help"])
    assert not stop.value.code
    # An option's own line starts at the margin. A flag that a description mentions does not count.
    options = [text.split("  ")[0] for text in re.findall(r"(?m)^[│|]? {1,2}(--\w.*)", capsys.readouterr().out)]
    assert set(re.findall(r"--\S+", line)) <= set(re.findall(r"(?:^|, )(--[\w.-]+)", ", ".join(options)))


@pytest.mark.parametrize("script", ["pretrain.py", "evaluate.py", "paper.sbatch"])
def test_a_released_script_is_still_there(script):
    assert (ROOT / "training" / script).is_file()
